#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <cstring>
#include <type_traits>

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

template <typename T>
__device__ void store(const PartSum& sum, int64_t first, const float4& total) {
  using Word = std::conditional_t<sizeof(T) == 2, uint2, uint4>;
  const int64_t columns = sum.extent.columns;
  const auto address = [&](int64_t index) {
    if (sum.out.ld != columns) index = index / columns * sum.out.ld + index % columns;
    return static_cast<T*>(sum.out.data) + index;
  };
  const T values[kWidth] = {T(sum.alpha * total.x), T(sum.alpha * total.y), T(sum.alpha * total.z),
                            T(sum.alpha * total.w)};
  T* const target = address(first);
  if (columns % kWidth == 0 && reinterpret_cast<uintptr_t>(target) % sizeof(Word) == 0) {
    Word word;
    memcpy(&word, values, sizeof(word));
    __stwb(reinterpret_cast<Word*>(target), word);
    return;
  }
#pragma unroll
  for (int i = 0; i < kWidth; ++i) {
    if (first + i < sum.extent.rows * columns) *address(first + i) = values[i];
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
  if (first >= size) return;
  if (sum.extent.dtype == Dtype::kFloat) {
    store<float>(sum, first, total);
  } else if (sum.extent.dtype == Dtype::kHalf) {
    store<__half>(sum, first, total);
  } else {
    store<__nv_bfloat16>(sum, first, total);
  }
}

}  // namespace

cudaError_t sum_parts(const PartSums& sums, const Queue& queue) {
  int64_t blocks = 0;
  for (int i = 0; i < sums.size; ++i) blocks += blocks_of(sums.at[i]);
  return launch(sum_parts_kernel, blocks, dim3(kThreads), queue, sums);
}

}  // namespace ltmatmul::kernels
