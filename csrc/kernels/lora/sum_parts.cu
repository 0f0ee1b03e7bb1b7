#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include "kernels/launch.cuh"
#include "kernels/lora/lora_kernels.h"

namespace ltmatmul::kernels {
namespace {

constexpr int64_t kWidth = 4;  // a thread's elements

// Threads that share the parts of an element, so that many parts do not make a long wait.
__host__ __device__ int sharers_of(const PartSum& sum) { return sum.count >= 16 ? 8 : 1; }

__host__ __device__ int64_t blocks_of(const PartSum& sum) {
  return ceil_div(sum.extent.rows * sum.extent.columns * sharers_of(sum), kWidth * kThreads);
}

__device__ float4 load(const float* source, int64_t count) {
  if (count >= kWidth && reinterpret_cast<uintptr_t>(source) % sizeof(float4) == 0) {
    return __ldcg(reinterpret_cast<const float4*>(source));
  }
  return {count > 0 ? source[0] : 0, count > 1 ? source[1] : 0, count > 2 ? source[2] : 0,
          count > 3 ? source[3] : 0};
}

__device__ void add(float4& total, const float4& part) {
  total = {total.x + part.x, total.y + part.y, total.z + part.z, total.w + part.w};
}

__device__ float4 sum_of_share(const PartSum& sum, int64_t first, int64_t share) {
  constexpr int kAtOnce = 8;
  const int64_t size = sum.extent.rows * sum.extent.columns;
  const int64_t sharers = sharers_of(sum);
  float4 total{};
  for (int64_t part = share; part < sum.count; part += kAtOnce * sharers) {
    float4 loaded[kAtOnce] = {};
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      const int64_t next = part + i * sharers;
      if (next < sum.count) loaded[i] = load(sum.parts + next * size + first, size - first);
    }
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) add(total, loaded[i]);
  }
  return total;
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
  const unsigned across = kThreads / sharers_of(sum);
  const int64_t first = (block * across + threadIdx.x % across) * kWidth;
  await_previous_kernel();

  __shared__ float4 shares[kThreads];
  float4 total = sum_of_share(sum, first, threadIdx.x / across);
  if (across < kThreads) {
    shares[threadIdx.x] = total;
    __syncthreads();
    if (threadIdx.x >= across) return;
    for (unsigned i = threadIdx.x + across; i < kThreads; i += across) add(total, shares[i]);
  }
  const float values[kWidth] = {total.x, total.y, total.z, total.w};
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
