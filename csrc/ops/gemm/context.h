// What one op needs of its GPU: the device made current, the stream, memory and the policy.
#pragma once

#include <c10/cuda/CUDAGuard.h>

#include "kernels/kernels.h"
#include "ops/core/policy.h"
#include "ops/core/types.h"

namespace ltmatmul::ops {

class Context {
 public:
  explicit Context(at::Device device, Policy policy = current_policy());

  [[nodiscard]] at::Device device() const { return device_; }
  [[nodiscard]] const kernels::Queue& queue() const { return queue_; }
  [[nodiscard]] const Policy& policy() const { return policy_; }

  // Whether the rules measured on Hopper apply. Other GPUs get cautious ones.
  [[nodiscard]] bool is_measured() const { return measured_; }

  // These come from PyTorch's caching allocator, for the current stream.
  [[nodiscard]] Tensor empty(at::IntArrayRef sizes, ScalarType dtype) const;
  [[nodiscard]] Tensor empty_strided(at::IntArrayRef sizes, at::IntArrayRef strides,
                                     ScalarType dtype) const;
  [[nodiscard]] c10::DataPtr scratch(size_t bytes) const;

 private:
  void poison(void* data, size_t bytes) const;

  c10::cuda::CUDAGuard guard_;
  at::Device device_;
  kernels::Queue queue_;
  Policy policy_;
  bool measured_;
};

}  // namespace ltmatmul::ops
