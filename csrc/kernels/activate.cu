#include "kernels/tiling.cuh"

namespace ltmatmul::kernels {
namespace {

template <typename T, typename F, bool kAligned>
__global__ void __launch_bounds__(kThreads) activate_kernel(Activate args, Tiling tiling) {
  using C = Chunk<T, kAligned>;
  struct Loaded {
    C input, other;
  };
  const Place place(args.extent, tiling);
  if (place.first_row >= place.end_row) return;
  await_previous_kernel();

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
        Wide<T> values[kChunk];
#pragma unroll
        for (int i = 0; i < kChunk; ++i) values[i] = loaded.input[i];
        if (args.bias != nullptr) {
#pragma unroll
          for (int i = 0; i < kChunk; ++i) values[i] += bias[i];
        }
        if (args.pre.data != nullptr) C::store(values, args.pre, row, place);
        if (std::is_same_v<F, Relu<T>> && args.mask.data != nullptr) {
          unsigned bits = 0;
#pragma unroll
          for (int i = 0; i < kChunk; ++i) bits |= (values[i] <= 0 ? 0U : 1U) << i;
          place.mask_byte(args.mask, row) = bits;
        }
#pragma unroll
        for (int i = 0; i < kChunk; ++i) values[i] = F::value(values[i]);
        if (args.gated) {
#pragma unroll
          for (int i = 0; i < kChunk; ++i) values[i] *= loaded.other[i];
        } else if (args.other.data != nullptr) {
#pragma unroll
          for (int i = 0; i < kChunk; ++i) values[i] += loaded.other[i];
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
