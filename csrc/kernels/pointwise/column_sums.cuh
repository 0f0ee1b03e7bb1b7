// Column sums take two steps, so that their order is fixed without atomics: each block sums its
// slab of rows, and a second kernel sums the slabs. Short matrices are one slab and one kernel.
#pragma once

#include "kernels/pointwise/tiling.cuh"

namespace ltmatmul::kernels {

inline Tiling summing_tiling(const Extent& extent, const Queue& queue) {
  constexpr int64_t kShortRows = 512;
  constexpr int64_t kMostSlabs = 512;
  if (extent.rows <= kShortRows) return {extent, extent.rows <= 32 ? 32 : 4, kShortRows};
  // Long slabs mean few partial sums, but the GPU needs several blocks on each multiprocessor.
  int64_t rows_per_thread = 4;
  for (;; rows_per_thread *= 2) {
    const Tiling tiling(extent, 32, rows_per_thread);
    const bool could_be_longer =
        rows_per_thread < 16 && tiling.blocks() >= int64_t{8} * queue.multiprocessors;
    if (tiling.slabs <= kMostSlabs && !could_be_longer) return tiling;
  }
}

// Where a block's sums go: into one of several rows, in `sums` or in its slab of `scratch`.
struct SumTarget {
  void* sums = nullptr;
  bool wide = false;
  void* scratch = nullptr;
  int64_t columns = 0, rows = 1, row = 0;
};

template <typename T>
__device__ void store_sum(const SumTarget& target, int64_t index, Wide<T> sum) {
  if (target.wide) {
    static_cast<Wide<T>*>(target.sums)[index] = sum;
  } else {
    static_cast<T*>(target.sums)[index] = static_cast<T>(sum);
  }
}

template <typename T>
__device__ void sum_over_block(const SumTarget& target, const Tiling& tiling, const Place& place,
                               const Wide<T> (&sums)[kChunk]) {
  __shared__ Wide<T> shared[kThreads * kChunk];
  const unsigned width = blockDim.x * kChunk;
  const unsigned thread = threadIdx.y * blockDim.x + threadIdx.x;
#pragma unroll
  for (int i = 0; i < kChunk; ++i) shared[thread * kChunk + i] = sums[i];
  __syncthreads();

  // The width divides the block's size, so all of these values belong to one column.
  Wide<T> sum = 0;
#pragma unroll
  for (int i = 0; i < kChunk; ++i) sum += shared[i * kThreads + thread];
  shared[thread] = sum;
  for (unsigned half = kThreads / 2; half >= width; half /= 2) {
    __syncthreads();
    if (thread < half) shared[thread] += shared[thread + half];
  }

  const int64_t column = place.column - int64_t{threadIdx.x} * kChunk + thread;
  if (thread >= width || column >= target.columns) return;
  const int64_t index = (place.slab * target.rows + target.row) * target.columns + column;
  if (tiling.slabs == 1) {
    store_sum<T>(target, index, shared[thread]);
  } else {
    static_cast<Wide<T>*>(target.scratch)[index] = shared[thread];
  }
}

}  // namespace ltmatmul::kernels
