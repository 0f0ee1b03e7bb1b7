#include "kernels/fp8/bytes.cuh"
#include "kernels/fp8/fp8.cuh"

namespace ltmatmul::kernels {
namespace {

constexpr int kRows = 8;

template <typename T, bool kAligned>
__global__ void __launch_bounds__(kThreads) dequantize_kernel(Dequantize args, Tiling tiling) {
  struct Loaded {
    uint2 bytes;
    float scale;
  };
  const Place place(args.extent, tiling);
  await_previous_kernel();

  place.for_each_row<kRows>(
      [&](int64_t row) {
        return Loaded{load_bytes<kAligned>(args.data, row, place),
                      scale_at(args.scales, row, place.column)};
      },
      [&](int64_t row, const Loaded& loaded) {
        Wide<T> values[kChunk];
#pragma unroll
        for (int i = 0; i < kChunk; i += 2) {
          const unsigned word = i < 4 ? loaded.bytes.x : loaded.bytes.y;
          const float2 pair = __half22float2(pair_from_fp8(word >> i % 4 * 8, args.e5m2));
          values[i] = Wide<T>{pair.x} * loaded.scale;
          values[i + 1] = Wide<T>{pair.y} * loaded.scale;
        }
        Chunk<T, kAligned>::store(values, args.out, row, place);
      });
}

}  // namespace

cudaError_t dequantize(const Dequantize& args, const Queue& queue) {
  return with_type(args.extent.dtype, [&]<typename T>() {
    const bool aligned = is_aligned<T>(args.extent, {args.out}) &&
                         (reinterpret_cast<uintptr_t>(args.data.data) | args.data.ld) % kChunk == 0;
    const Tiling tiling(args.extent, 32, kRows);
    return launch(aligned ? dequantize_kernel<T, true> : dequantize_kernel<T, false>,
                  tiling.blocks(), tiling.threads, queue, args, tiling);
  });
}

}  // namespace ltmatmul::kernels
