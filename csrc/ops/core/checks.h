// Argument checks, shared by the CPU, CUDA and meta kernels. Their errors show the values.
#pragma once

#include <string>

#include "ops/core/types.h"

namespace ltmatmul::ops {

// Such as "bfloat16 [4, 8] on cuda:0".
std::string describe(const Tensor& tensor);

// An undefined tensor passes both.
void check_same_device(const char* name, const Tensor& tensor, const char* other_name,
                       const Tensor& other);
void check_same_kind(const char* name, const Tensor& tensor, const char* other_name,
                     const Tensor& other);

void check_broadcasts(const char* name, const Tensor& tensor, c10::SymIntArrayRef sizes);
void check_same_sizes(const char* name, const Tensor& tensor, const char* other_name,
                      const Tensor& other);

inline void check_alike(const char* name, const Tensor& tensor, const char* other_name,
                        const Tensor& other) {
  check_same_kind(name, tensor, other_name, other);
  check_same_sizes(name, tensor, other_name, other);
}

void check_bias(const Tensor& bias, const Tensor& weight);
void check_chain(const char* name, const Tensor& weight, const char* next_name, const Tensor& next);
void check_constant(const char* name, const Tensor& scale);

void check_linear(const Tensor& input, const Tensor& weight, const Tensor& bias,
                  const Tensor& residual);

// Whether the tensor is a wrapper of torch.func or of the older vmap.
bool is_transformed(const Tensor& tensor);

// A dense floating-point tensor on the CPU, CUDA or meta device, with no forward-mode tangent and
// outside any torch.func transform. An undefined tensor counts as one.
bool is_native(const Tensor& tensor);

// Whether all are native, with a weight [N, K] and a bias [N].
bool is_ordinary_layer(const Tensor& weight, const Tensor& bias);

}  // namespace ltmatmul::ops
