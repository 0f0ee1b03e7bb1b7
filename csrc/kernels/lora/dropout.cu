#include "kernels/lora/mask.cuh"
#include "kernels/pointwise/tiling.cuh"

namespace ltmatmul::kernels {
namespace {

template <typename T, bool kAligned>
__global__ void __launch_bounds__(kThreads) dropout_kernel(Dropout args, Tiling tiling) {
  using C = Chunk<T, kAligned>;
  struct Loaded {
    C input, addend;
  };
  const Place place(args.extent, tiling);
  await_previous_kernel();
  const MaskBits mask(args.mask, args.extent.columns);

  place.for_each_row<kUnroll<T, kAligned>>(
      [&](int64_t row) {
        Loaded loaded{};
        loaded.input.load(args.input, row, place);
        if (args.addend.data != nullptr) loaded.addend.load(args.addend, row, place);
        return loaded;
      },
      [&](int64_t row, const Loaded& loaded) {
        const Kept kept = mask.at(row, place.column);
        Wide<T> values[kChunk];
#pragma unroll
        for (int i = 0; i < kChunk; ++i) {
          values[i] = loaded.input[i] * (kept[i] ? 1.0F : 0.0F) + loaded.addend[i];
        }
        C::store(values, args.out, row, place);
      });
}

}  // namespace

cudaError_t dropout(const Dropout& args, const Queue& queue) {
  return with_type(args.extent.dtype, [&]<typename T>() {
    const bool aligned = is_aligned<T>(args.extent, {args.input, args.addend, args.out});
    const Tiling tiling(args.extent, 32, kUnroll<T, true>);
    return launch(aligned ? dropout_kernel<T, true> : dropout_kernel<T, false>, tiling.blocks(),
                  tiling.threads, queue, args, tiling);
  });
}

}  // namespace ltmatmul::kernels
