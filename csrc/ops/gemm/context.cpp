#include "ops/gemm/context.h"

#include <ATen/cuda/CUDAContextLight.h>
#include <ATen/cuda/EmptyTensor.h>
#include <c10/cuda/CUDACachingAllocator.h>

namespace ltmatmul::ops {
namespace {

// A device guard does nothing for the device that is already selected, so a new thread may still
// have no CUDA context, which cuBLASLt needs.
void bind_context_once(c10::DeviceIndex device) {
  thread_local bool bound = false;
  if (bound) return;
  C10_CUDA_CHECK(cudaSetDevice(device));
  bound = true;
}

}  // namespace

Context::Context(at::Device device, Policy policy)
    : guard_(device), device_(guard_.current_device()), policy_(policy) {
  bind_context_once(device_.index());
  const cudaDeviceProp* properties = at::cuda::getDeviceProperties(device_.index());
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
