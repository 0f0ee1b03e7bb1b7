// Column sums take two steps, so that their order is fixed without atomics: each block sums its
// slab of rows, and a second kernel sums the slabs. Short matrices are one slab and one kernel.
#include "kernels/pointwise/tiling.cuh"

namespace ltmatmul::kernels {
namespace {

constexpr int kFinishColumns = 16;
constexpr int kFinishRows = 32;

Tiling summing_tiling(const Extent& extent, const Queue& queue) {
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

template <typename T, typename Args>
__device__ void store_sum(const Args& args, int64_t column, Wide<T> sum) {
  if (args.wide_sums) {
    static_cast<Wide<T>*>(args.sums)[column] = sum;
  } else {
    static_cast<T*>(args.sums)[column] = static_cast<T>(sum);
  }
}

template <typename T>
__device__ void sum_over_block(const ActivationBackward& args, const Tiling& tiling,
                               const Place& place, const Wide<T> (&sums)[kChunk]) {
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
  if (thread >= width || column >= args.extent.columns) return;
  if (tiling.slabs == 1) {
    store_sum<T>(args, column, shared[thread]);
  } else {
    static_cast<Wide<T>*>(args.scratch)[place.slab * args.extent.columns + column] = shared[thread];
  }
}

template <typename T, typename F, bool kAligned>
__global__ void __launch_bounds__(kThreads, 3)
    activation_backward_kernel(ActivationBackward args, Tiling tiling) {
  constexpr bool kOnlySums = std::is_same_v<F, Identity<T>>;
  using C = Chunk<T, kAligned>;
  struct Loaded {
    C grad, saved;
    unsigned bits;
  };
  const bool masked = std::is_same_v<F, Relu<T>> && args.saved_is_mask;
  const Place place(args.extent, tiling);
  await_previous_kernel();

  Wide<T> sums[kChunk] = {};
  place.for_each_row<kUnroll<T, kAligned>>(
      [&](int64_t row) {
        Loaded loaded{};
        loaded.grad.load(args.grad, row, place);
        if (masked) {
          loaded.bits = place.mask_byte(args.saved, row);
        } else if (!kOnlySums) {
          loaded.saved.load(args.saved, row, place);
        }
        return loaded;
      },
      [&](int64_t row, const Loaded& loaded) {
        Wide<T> values[kChunk];
#pragma unroll
        for (int i = 0; i < kChunk; ++i) {
          const Wide<T> passed = (loaded.bits & (1U << i)) != 0 ? loaded.grad[i] : 0;
          values[i] = masked ? passed : F::backward(loaded.grad[i], loaded.saved[i]);
          sums[i] += values[i];
        }
        if (!kOnlySums) C::store(values, args.out, row, place);
      });
  if (args.sums != nullptr) sum_over_block<T>(args, tiling, place, sums);
}

template <typename T>
__global__ void __launch_bounds__(kFinishColumns* kFinishRows) sum_slabs_kernel(SlabSums args) {
  __shared__ Wide<T> shared[kFinishRows][kFinishColumns];
  const int64_t columns = args.extent.columns;
  const int64_t column = int64_t{blockIdx.x} * kFinishColumns + threadIdx.x;
  await_previous_kernel();

  Wide<T> sum = 0;
  if (column < columns) {
#pragma unroll 4
    for (int64_t slab = threadIdx.y; slab < args.extent.rows; slab += kFinishRows) {
      sum += static_cast<const Wide<T>*>(args.partials)[slab * columns + column];
    }
  }
  shared[threadIdx.y][threadIdx.x] = sum;
  for (unsigned half = kFinishRows / 2; half > 0; half /= 2) {
    __syncthreads();
    if (threadIdx.y < half) {
      shared[threadIdx.y][threadIdx.x] += shared[threadIdx.y + half][threadIdx.x];
    }
  }
  if (threadIdx.y == 0 && column < columns) store_sum<T>(args, column, shared[0][threadIdx.x]);
}

}  // namespace

cudaError_t sum_slabs(const SlabSums& args, const Queue& queue) {
  return with_type(args.extent.dtype, [&]<typename T>() {
    return launch(sum_slabs_kernel<T>, ceil_div(args.extent.columns, kFinishColumns),
                  dim3(kFinishColumns, kFinishRows), queue, args);
  });
}

size_t column_sum_scratch_bytes(const Extent& extent, const Queue& queue) {
  const int64_t slabs = summing_tiling(extent, queue).slabs;
  const size_t bytes = extent.dtype == Dtype::kDouble ? sizeof(double) : sizeof(float);
  return slabs == 1 ? 0 : slabs * extent.columns * bytes;
}

cudaError_t activation_backward(const ActivationBackward& args, const Queue& queue) {
  return with_functor(args.extent.dtype, args.activation, [&]<typename T, typename F>() {
    const bool sums = args.sums != nullptr;
    const bool aligned =
        is_aligned<T>(args.extent, {args.grad, args.saved_is_mask ? Rows{} : args.saved, args.out});
    const Tiling tiling =
        sums ? summing_tiling(args.extent, queue) : Tiling(args.extent, 32, kUnroll<T, true>);
    const cudaError_t status = launch(
        aligned ? activation_backward_kernel<T, F, true> : activation_backward_kernel<T, F, false>,
        tiling.blocks(), tiling.threads, queue, args, tiling);
    if (status != cudaSuccess || !sums || tiling.slabs == 1) return status;
    return sum_slabs({{tiling.slabs, args.extent.columns, args.extent.dtype},
                      args.scratch,
                      args.sums,
                      args.wide_sums},
                     queue);
  });
}

}  // namespace ltmatmul::kernels
