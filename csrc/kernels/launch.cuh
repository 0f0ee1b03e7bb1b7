// Launches a kernel so that, on Hopper, its start overlaps the end of the kernel before it.
#pragma once

#include <cuda_runtime.h>

#include <algorithm>
#include <cstdint>
#include <limits>

#include "common/rounding.h"
#include "kernels/kernels.h"

namespace ltmatmul::kernels {

inline constexpr int kThreads = 256;
inline constexpr int kWarp = 32;
inline constexpr int kWarps = kThreads / kWarp;

__device__ inline void prefetch_to_l2(const void* address) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}

// Every kernel that goes through `launch` calls this before it writes global memory or reads
// what the previous kernel wrote. On later GPUs, a GEMM that started early could read a stale alpha
// or beta (CUB-10409).
__device__ inline void await_previous_kernel() {
#if __CUDA_ARCH__ == 900
  cudaGridDependencySynchronize();
  cudaTriggerProgrammaticLaunchCompletion();
#endif
}

// Code compiled for an older GPU also runs on Hopper, but it does not wait.
constexpr bool built_for_hopper() {
  return std::ranges::count(std::initializer_list<int>{__CUDA_ARCH_LIST__}, 900) > 0;
}

template <size_t kSharedBytes = 0, typename... Args>
cudaError_t launch(void (*kernel)(Args...), int64_t blocks, dim3 threads, const Queue& queue,
                   Args... args) {
  if (blocks == 0) return cudaSuccess;
  if (blocks > std::numeric_limits<int32_t>::max()) return cudaErrorInvalidConfiguration;
  cudaLaunchAttribute overlap{};
  overlap.id = cudaLaunchAttributeProgrammaticStreamSerialization;
  overlap.val.programmaticStreamSerializationAllowed = 1;
  cudaLaunchConfig_t config{};
  config.gridDim = dim3(static_cast<unsigned>(blocks));
  config.blockDim = threads;
  config.dynamicSmemBytes = kSharedBytes;
  config.stream = queue.stream;
  config.attrs = &overlap;
  config.numAttrs = built_for_hopper() && queue.compute_capability == 90 ? 1 : 0;
  return cudaLaunchKernelEx(&config, kernel, args...);
}

}  // namespace ltmatmul::kernels
