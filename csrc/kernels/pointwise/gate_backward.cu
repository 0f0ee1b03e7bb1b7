#include "kernels/pointwise/tiling.cuh"

namespace ltmatmul::kernels {
namespace {

// Three operands are read, so half the usual rows keep enough loads in flight.
template <typename T, bool kAligned>
constexpr int kRows = (kUnroll<T, kAligned> + 1) / 2;

template <typename T, typename F, bool kAligned>
__global__ void __launch_bounds__(kThreads) gate_backward_kernel(GateBackward args, Tiling tiling) {
  using C = Chunk<T, kAligned>;
  struct Loaded {
    C grad, gate, up;
  };
  const Place place(args.extent, tiling);
  await_previous_kernel();

  place.for_each_row<kRows<T, kAligned>>(
      [&](int64_t row) {
        Loaded loaded;
        loaded.grad.load(args.grad, row, place);
        loaded.gate.load(args.gate, row, place);
        loaded.up.load(args.up, row, place);
        return loaded;
      },
      [&](int64_t row, const Loaded& loaded) {
        Wide<T> grad_gate[kChunk];
        Wide<T> grad_up[kChunk];
#pragma unroll
        for (int i = 0; i < kChunk; ++i) {
          grad_gate[i] = F::backward(loaded.grad[i] * loaded.up[i], loaded.gate[i]);
          grad_up[i] = loaded.grad[i] * F::value(loaded.gate[i]);
        }
        C::store(grad_gate, args.grad_gate, row, place);
        C::store(grad_up, args.grad_up, row, place);
      });
}

}  // namespace

cudaError_t gate_backward(const GateBackward& args, const Queue& queue) {
  return with_functor(args.extent.dtype, args.activation, [&]<typename T, typename F>() {
    const bool aligned =
        is_aligned<T>(args.extent, {args.grad, args.gate, args.up, args.grad_gate, args.grad_up});
    const Tiling tiling(args.extent, 32, kRows<T, true>);
    return launch(aligned ? gate_backward_kernel<T, F, true> : gate_backward_kernel<T, F, false>,
                  tiling.blocks(), tiling.threads, queue, args, tiling);
  });
}

}  // namespace ltmatmul::kernels
