#include "kernels/pointwise/column_sums.cuh"

namespace ltmatmul::kernels {
namespace {

constexpr int kFinishColumns = 16;
constexpr int kFinishRows = 32;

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
  if (args.sums == nullptr) return;
  sum_over_block<T>({args.sums, args.wide_sums, args.scratch, args.extent.columns}, tiling, place,
                    sums);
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
  if (threadIdx.y == 0 && column < columns) {
    store_sum<T>({args.sums, args.wide_sums}, column, shared[0][threadIdx.x]);
  }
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
