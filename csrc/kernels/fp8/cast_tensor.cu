// With one scale, the maximum needs no tiles, and a value can become its byte as soon as it is
// loaded. So both kernels hold little, and keep more loads in flight than the general ones.
#include "kernels/fp8/cast_tensor.h"

#include "kernels/fp8/cast_tile.cuh"

namespace ltmatmul::kernels {
namespace {

constexpr int kMaximumThreads = 512;

template <typename T, Producer kProducer>
__global__ void __launch_bounds__(kMaximumThreads, 2)
    maximum_kernel(const __grid_constant__ Cast args,
                   const __grid_constant__ TensorScratch scratch) {
  using In = Operands<T, true, kProducer>;
  constexpr int kInFlight = In::kReadsY ? 2 : kUnroll<T, true>;
  __shared__ unsigned of_warps[In::kOutputs][kMaximumThreads / 32];
  // From the end: the kernel before left that in L2, and the cast starts where this one stops.
  const int64_t step = int64_t{gridDim.x} * kMaximumThreads * kChunk;
  int64_t element = args.extent.rows * args.extent.columns -
                    (int64_t{blockIdx.x} * kMaximumThreads + threadIdx.x + 1) * kChunk;
#pragma unroll
  for (int i = 0; i < kInFlight; ++i) {
    if (element >= i * step) In::prefetch(args, 0, {element - i * step, kChunk});
  }
  await_previous_kernel();

  unsigned largest[In::kOutputs] = {};
  In::with_functor(args, [&]<typename F>() {
    for (; element >= 0; element -= kInFlight * step) {
      In operands[kInFlight] = {};
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        if (element >= i * step) operands[i].load(args, 0, {element - i * step, kChunk});
      }
#pragma unroll
      for (int i = 0; i < kInFlight * kChunk; ++i) {
#pragma unroll
        for (int o = 0; o < In::kOutputs; ++o) {
          const float value = operands[i / kChunk].template value<F>(o, i % kChunk);
          largest[o] = max(largest[o], magnitude(value));
        }
      }
    }
  });
#pragma unroll
  for (int o = 0; o < In::kOutputs; ++o) {
    const unsigned of_warp = __reduce_max_sync(~0U, largest[o]);
    if (threadIdx.x % warpSize == 0) of_warps[o][threadIdx.x / warpSize] = of_warp;
  }
  __syncthreads();
  if (threadIdx.x >= In::kOutputs) return;
  unsigned of_block = 0;
#pragma unroll
  for (int i = 0; i < kMaximumThreads / 32; ++i) of_block = max(of_block, of_warps[threadIdx.x][i]);
  // Rounding keeps the order, so the maximum alone is rounded as the values will be.
  scratch.maxima[threadIdx.x][blockIdx.x] = magnitude(static_cast<T>(__uint_as_float(of_block)));
}

__host__ __device__ const Fp8Target& scaled_target(const CastOutput& output) {
  return output.straight.grain == Grain::kNone ? output.transposed : output.straight;
}

// Each warp reduces the few maxima for itself, which spares the block a barrier.
__device__ Divisor divisor_of(const CastOutput& output, const unsigned* maxima, int count,
                              bool e5m2) {
  float* const stored = scaled_target(output).scales.data;
  if (maxima == nullptr) return {*stored, 1 / *stored};
  unsigned largest = 0;
#pragma unroll 8
  for (int i = static_cast<int>(threadIdx.x % warpSize); i < count; i += 32) {
    largest = max(largest, maxima[i]);
  }
  const float scale = scale_for(__reduce_max_sync(~0U, largest), e5m2);
  if (blockIdx.x == 0 && threadIdx.x == 0) *stored = scale;
  return {scale, 1 / scale};
}

// The words hold four rows of four bytes, and then their columns.
__device__ void transpose_bytes(unsigned& a, unsigned& b, unsigned& c, unsigned& d) {
  const unsigned ab_low = __byte_perm(a, b, 0x5140);
  const unsigned ab_high = __byte_perm(a, b, 0x7362);
  const unsigned cd_low = __byte_perm(c, d, 0x5140);
  const unsigned cd_high = __byte_perm(c, d, 0x7362);
  a = __byte_perm(ab_low, cd_low, 0x5410);
  b = __byte_perm(ab_low, cd_low, 0x7632);
  c = __byte_perm(ab_high, cd_high, 0x5410);
  d = __byte_perm(ab_high, cd_high, 0x7632);
}

__device__ void transpose_bytes(uint2 (&bytes)[kChunk]) {
#pragma unroll
  for (int i = 0; i < kChunk; i += 4) {
    transpose_bytes(bytes[i].x, bytes[i + 1].x, bytes[i + 2].x, bytes[i + 3].x);
    transpose_bytes(bytes[i].y, bytes[i + 1].y, bytes[i + 2].y, bytes[i + 3].y);
  }
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const unsigned upper_right = bytes[i].y;
    bytes[i].y = bytes[i + 4].x;
    bytes[i + 4].x = upper_right;
  }
}

// A thread's part of one output.
struct Part {
  Divisor divisor;
  uint2 bytes[kChunk];
  float sums[kChunk] = {};

  template <typename C>
  __device__ __forceinline__ void add_row(const C& values, int i, const Cast& args,
                                          const Rows& straight, const TilePlace& place) {
    float scaled[kChunk];
#pragma unroll
    for (int j = 0; j < kChunk; ++j) {
      sums[j] += values[j];
      scaled[j] = divisor.divide(values[j]);
    }
    bytes[i] = eight_to_fp8(scaled, args.e5m2);
    if (straight.data != nullptr && place.row(i) < args.extent.rows) {
      store_eight(bytes[i], straight, place.row(i), place.column);
    }
  }

  __device__ __forceinline__ void write_columns(const Extent& extent, const Rows& transposed,
                                                float* partials, const TilePlace& place,
                                                TileExchange& exchange) {
    if (transposed.data != nullptr) {
      transpose_bytes(bytes);
      exchange.write_transposed([&](int j) { return bytes[j]; }, extent, transposed, place);
    }
    if (partials != nullptr) {
      exchange.write_sums([&](int j) { return sums[j]; }, extent, partials, place);
    }
  }
};

template <typename In, int kRows>
__device__ __forceinline__ void load_rows(In (&operands)[kRows], int first, const Cast& args,
                                          const TilePlace& place, bool once) {
#pragma unroll
  for (int i = 0; i < kRows; ++i) {
    if (!place.holds(first + i, args.extent)) continue;
    if (once) {
      operands[i].x.load_once(args.x, place.row(first + i), place);
    } else {
      operands[i].load(args, place.row(first + i), place);
    }
  }
}

// A thread has `kInFlight` rows on their way at a time, and `kBlocks` blocks share a
// multiprocessor.
template <typename T, Producer kProducer, int kInFlight, int kBlocks>
__global__ void __launch_bounds__(kThreads, kBlocks)
    tensor_cast_kernel(const __grid_constant__ Cast args,
                       const __grid_constant__ TensorScratch scratch, int maxima) {
  using In = Operands<T, true, kProducer>;
  constexpr int kOutputs = In::kOutputs;
  __shared__ TileExchange exchange[kOutputs];
  const TilePlace place(args.extent, blockIdx.x);
  // The kernel for the maximum has waited for the operands, so they can be loaded while it
  // finishes. Not through L1, which may be stale until this kernel has waited too.
  const bool loads_early = scratch.maxima[0] != nullptr && In::C::kBypassesL1;
  if (!loads_early) await_previous_kernel();

  Part parts[kOutputs];
#pragma unroll
  for (int first = 0; first < kChunk; first += kInFlight) {
    In operands[kInFlight] = {};
    load_rows(operands, first, args, place, /*once=*/kProducer == Producer::kCopy);
    if (first == 0 && loads_early) await_previous_kernel();
#pragma unroll
    for (int o = 0; first == 0 && o < kOutputs; ++o) {
      parts[o].divisor = divisor_of(args.output(o), scratch.maxima[o], maxima, args.e5m2);
    }
    // Whatever is inside is compiled once for each activation.
    typename In::C values[kInFlight * kOutputs];
    In::with_functor(args, [&]<typename F>() {
#pragma unroll
      for (int i = 0; i < kInFlight * kOutputs; ++i) {
        values[i] = operands[i / kOutputs].template produce<F>(i % kOutputs);
      }
    });
#pragma unroll
    for (int i = 0; i < kInFlight * kOutputs; ++i) {
      const int o = i % kOutputs;
      parts[o].add_row(values[i], first + i / kOutputs, args, args.output(o).straight.rows, place);
    }
  }
#pragma unroll
  for (int o = 0; o < kOutputs; ++o) {
    parts[o].write_columns(args.extent, args.output(o).transposed.rows, scratch.sums[o], place,
                           exchange[o]);
  }
}

// Measured on an H100. Many light blocks stream best, but one wave of tiles wants all loads at
// once.
template <typename T, Producer kProducer>
auto cast_kernel_for(bool one_wave) {
  if constexpr (kProducer == Producer::kGateBackward) {
    return tensor_cast_kernel<T, kProducer, 4, 2>;
  } else if constexpr (kProducer != Producer::kCopy || sizeof(T) == 4) {
    return tensor_cast_kernel<T, kProducer, 2, 4>;
  } else {
    return one_wave ? tensor_cast_kernel<T, kProducer, kChunk, 3>
                    : tensor_cast_kernel<T, kProducer, 4, 5>;
  }
}

template <typename T, Producer kProducer>
cudaError_t run(const Cast& args, const TensorScratch& scratch, const Queue& queue) {
  const int64_t tiles = ceil_div(args.extent.rows, kTile) * ceil_div(args.extent.columns, kTile);
  const int64_t multiprocessors = queue.multiprocessors;
  const int64_t resident = (kProducer == Producer::kCopy ? 4 : 2) * multiprocessors;
  const auto maxima = static_cast<int>(std::min(tiles, resident));
  if (scratch.maxima[0] != nullptr) {
    const cudaError_t status =
        launch(maximum_kernel<T, kProducer>, maxima, dim3(kMaximumThreads), queue, args, scratch);
    if (status != cudaSuccess) return status;
  }
  return launch(cast_kernel_for<T, kProducer>(tiles <= 3 * multiprocessors), tiles, dim3(kThreads),
                queue, args, scratch, maxima);
}

}  // namespace

bool has_one_scale(const Cast& args) {
  const Extent& extent = args.extent;
  const auto is_dense = [&](const Rows& rows) {
    return rows.data == nullptr ||
           (rows.ld == extent.columns && reinterpret_cast<uintptr_t>(rows.data) % 16 == 0);
  };
  const Fp8Target& target = scaled_target(args.first);
  const Fp8Target& transposed = args.first.transposed;
  return extent.rows > 0 && extent.columns > 0 && extent.columns % kChunk == 0 &&
         is_dense(args.x) && is_dense(args.y) && is_dense(args.z) &&
         target.grain == Grain::kTensor &&
         (transposed.grain == Grain::kNone ||
          (transposed.grain == Grain::kTensor && transposed.scales.data == target.scales.data));
}

cudaError_t cast_with_one_scale(const Cast& args, const TensorScratch& scratch,
                                const Queue& queue) {
  return with_producer(args, [&]<typename T, Producer kProducer>() {
    return run<T, kProducer>(args, scratch, queue);
  });
}

}  // namespace ltmatmul::kernels
