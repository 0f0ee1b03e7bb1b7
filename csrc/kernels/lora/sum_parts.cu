#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include "kernels/launch.cuh"
#include "kernels/lora/lora_kernels.h"

namespace ltmatmul::kernels {
namespace {

constexpr int64_t kWidth = 4;  // a thread's elements

__host__ __device__ int64_t blocks_of(const PartSum& sum) {
  return ceil_div(sum.extent.rows * sum.extent.columns, kWidth * kThreads);
}

__device__ void add_parts(float (&values)[kWidth], const PartSum& sum, int64_t first,
                          int64_t size) {
  const float* source = sum.parts + first;
  if (size % kWidth == 0 && reinterpret_cast<uintptr_t>(source) % sizeof(float4) == 0) {
#pragma unroll 8
    for (int64_t part = 0; part < sum.count; ++part) {
      const float4 loaded = *reinterpret_cast<const float4*>(source + part * size);
      values[0] += loaded.x;
      values[1] += loaded.y;
      values[2] += loaded.z;
      values[3] += loaded.w;
    }
    return;
  }
  for (int64_t part = 0; part < sum.count; ++part) {
#pragma unroll
    for (int i = 0; i < kWidth; ++i) values[i] += first + i < size ? source[part * size + i] : 0;
  }
}

__device__ void store(const PartSum& sum, int64_t index, float value) {
  const int64_t columns = sum.extent.columns;
  if (sum.out.ld != columns) index = index / columns * sum.out.ld + index % columns;
  if (sum.extent.dtype == Dtype::kFloat) {
    static_cast<float*>(sum.out.data)[index] = value;
  } else if (sum.extent.dtype == Dtype::kHalf) {
    static_cast<__half*>(sum.out.data)[index] = __float2half(value);
  } else {
    static_cast<__nv_bfloat16*>(sum.out.data)[index] = __float2bfloat16(value);
  }
}

// The blocks of each sum follow those of the one before.
__global__ void __launch_bounds__(kThreads) sum_parts_kernel(PartSums sums) {
  PartSum sum = sums.at[0];
  int64_t block = blockIdx.x;
#pragma unroll
  for (int i = 1; i < kMostPartSums; ++i) {
    if (block < blocks_of(sum)) break;
    block -= blocks_of(sum);
    sum = sums.at[i];
  }
  const int64_t size = sum.extent.rows * sum.extent.columns;
  const int64_t first = (block * kThreads + threadIdx.x) * kWidth;
  await_previous_kernel();
  if (first >= size) return;

  float values[kWidth] = {};
  add_parts(values, sum, first, size);
#pragma unroll
  for (int i = 0; i < kWidth; ++i) {
    if (first + i < size) store(sum, first + i, sum.alpha * values[i]);
  }
}

}  // namespace

cudaError_t sum_parts(const PartSums& sums, const Queue& queue) {
  int64_t blocks = 0;
  for (int i = 0; i < sums.size; ++i) blocks += blocks_of(sums.at[i]);
  return launch(sum_parts_kernel, blocks, dim3(kThreads), queue, sums);
}

}  // namespace ltmatmul::kernels
