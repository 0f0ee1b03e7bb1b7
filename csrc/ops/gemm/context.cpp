#include "ops/gemm/context.h"

#include <ATen/cuda/CUDAContextLight.h>
#include <ATen/cuda/EmptyTensor.h>
#include <c10/cuda/CUDACachingAllocator.h>
#include <c10/cuda/CUDAGraphsC10Utils.h>

#include <array>
#include <atomic>

#include "kernels/built.h"
#include "lt/contexts.h"

namespace ltmatmul::ops {
namespace {

// A device guard does nothing for the device that is already selected, so a new thread may still
// have no CUDA context, which the driver's functions need.
void bind_context_once(c10::DeviceIndex device) {
  thread_local bool bound = false;
  if (!bound) lt::current_context(device);
  bound = true;
}

void require_kernels_once(c10::DeviceIndex device, const cudaDeviceProp& gpu) {
  static std::array<std::atomic<bool>, C10_COMPILE_TIME_MAX_GPUS> found{};
  if (found.at(device).load(std::memory_order_relaxed)) return;
  if (c10::cuda::currentStreamCaptureStatusMayInitCtx() != c10::cuda::CaptureStatus::None) return;
  if (!kernels::is_built_for_current_device()) {
    TORCH_CHECK(gpu.major >= 8,
                "torch_ltmatmul needs a GPU of compute capability 8.0 or newer, but ", gpu.name,
                " has ", gpu.major, ".", gpu.minor, ". Use the stock layers on it.");
    TORCH_CHECK(false, "this build of torch_ltmatmul has no kernels for ", gpu.name,
                ". Build it again with TORCH_CUDA_ARCH_LIST=", gpu.major, ".", gpu.minor, ".");
  }
  found.at(device).store(true, std::memory_order_relaxed);
}

}  // namespace

Context::Context(at::Device device, Policy policy)
    : guard_(device), device_(guard_.current_device()), policy_(policy) {
  bind_context_once(device_.index());
  const cudaDeviceProp* properties = at::cuda::getDeviceProperties(device_.index());
  require_kernels_once(device_.index(), *properties);
  queue_ = {c10::cuda::getCurrentCUDAStream(device_.index()).stream(),
            properties->multiProcessorCount, 10 * properties->major + properties->minor};
  measured_ = queue_.compute_capability == 90 && !is_on(Switch::kUnmeasuredGpu);
}

Tensor Context::empty(at::IntArrayRef sizes, ScalarType dtype) const {
  Tensor tensor(at::detail::empty_cuda(sizes, dtype, device_, std::nullopt));
  poison(tensor.mutable_data_ptr(), tensor.nbytes());
  return tensor;
}

Tensor Context::empty_strided(at::IntArrayRef sizes, at::IntArrayRef strides,
                              ScalarType dtype) const {
  Tensor tensor(at::detail::empty_strided_cuda(sizes, strides, dtype, device_));
  poison(tensor.mutable_data_ptr(), tensor.storage().nbytes());
  return tensor;
}

c10::DataPtr Context::scratch(size_t bytes) const {
  if (bytes == 0) return {};
  c10::DataPtr memory = c10::cuda::CUDACachingAllocator::get()->allocate(bytes);
  poison(memory.get(), bytes);
  return memory;
}

void Context::poison(void* data, size_t bytes) const {
  if (!is_on(Switch::kPoison) || bytes == 0) return;
  C10_CUDA_CHECK(cudaMemsetAsync(data, 0xFF, bytes, queue_.stream));  // NaN in every float type
}

}  // namespace ltmatmul::ops
