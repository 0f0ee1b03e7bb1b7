#include "kernels/pointwise/tiling.cuh"

namespace ltmatmul::kernels {
namespace {

template <typename W, typename Function>
__device__ void update(W (&values)[kChunk], Function function) {
#pragma unroll
  for (int i = 0; i < kChunk; ++i) values[i] = function(values[i], i);
}

template <typename W>
__device__ uint8_t passing_bits(const W (&values)[kChunk]) {
  unsigned bits = 0;
#pragma unroll
  for (int i = 0; i < kChunk; ++i) bits |= (values[i] <= 0 ? 0U : 1U) << i;
  return bits;
}

template <typename T, typename F, bool kAligned>
__global__ void __launch_bounds__(kThreads) activate_kernel(Activate args, Tiling tiling) {
  using C = Chunk<T, kAligned>;
  using W = Wide<T>;
  struct Loaded {
    C input, other;
  };
  const Place place(args.extent, tiling);
  await_previous_kernel();
  if (place.first_row >= place.end_row) return;

  C bias{};
  if (args.bias != nullptr) bias.load({args.bias}, 0, place);
  place.for_each_row<kUnroll<T, kAligned>>(
      [&](int64_t row) {
        Loaded loaded{};
        loaded.input.load(args.input, row, place);
        if (args.other.data != nullptr) loaded.other.load(args.other, row, place);
        return loaded;
      },
      [&](int64_t row, const Loaded& loaded) {
        W values[kChunk] = {};
        update(values, [&](W /*zero*/, int i) { return loaded.input[i]; });
        if (args.bias != nullptr) update(values, [&](W x, int i) { return x + bias[i]; });
        if (args.pre.data != nullptr) C::store(values, args.pre, row, place);
        if (std::is_same_v<F, Relu<T>> && args.mask.data != nullptr) {
          place.mask_byte(args.mask, row) = passing_bits(values);
        }
        update(values, [](W x, int /*i*/) { return F::value(x); });
        if (args.gated) {
          update(values, [&](W x, int i) { return x * loaded.other[i]; });
        } else if (args.other.data != nullptr) {
          update(values, [&](W x, int i) { return x + loaded.other[i]; });
        }
        if (args.out.data != nullptr) C::store(values, args.out, row, place);
      });
}

}  // namespace

cudaError_t activate(const Activate& args, const Queue& queue) {
  return with_functor(args.extent.dtype, args.activation, [&]<typename T, typename F>() {
    const bool aligned =
        is_aligned<T>(args.extent, {args.input, {args.bias}, args.other, args.out, args.pre});
    const Tiling tiling(args.extent, 32, kUnroll<T, true>);
    return launch(aligned ? activate_kernel<T, F, true> : activate_kernel<T, F, false>,
                  tiling.blocks(), tiling.threads, queue, args, tiling);
  });
}

}  // namespace ltmatmul::kernels
