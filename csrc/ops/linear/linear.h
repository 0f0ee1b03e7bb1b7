// lt_linear, and the private ops that train a layer or apply its activation.
#pragma once

#include "ops/core/types.h"

namespace ltmatmul::ops {

// The result of lt_linear where the arguments are not native and ordinary; otherwise undefined.
Tensor linear_detour(const Tensor& input, const Tensor& weight, const MaybeTensor& bias,
                     std::string_view activation, const MaybeTensor& residual);

namespace call {

Tensor linear(const Tensor& input, const Tensor& weight, const MaybeTensor& bias = std::nullopt,
              std::string_view activation = "none", const MaybeTensor& residual = std::nullopt);

// lt_linear, and what its backward needs: the pre-activation, or ReLU's bit mask.
TensorPair linear_forward(const Tensor& input, const Tensor& weight, const MaybeTensor& bias,
                          std::string_view activation, const MaybeTensor& residual, bool mask);

// The input's gradient is computed if `weight` is given, and the weight's if `input` is; the
// others are None. With `next_weight`, grad belongs to the output of the layer after this one.
// `addend` is added to the input's gradient. `transposed` makes the weight's column-major.
TensorTriple linear_backward(const Tensor& grad, const MaybeTensor& input,
                             const MaybeTensor& weight, const MaybeTensor& saved,
                             std::string_view activation, bool bias_grad,
                             ScalarType parameter_dtype, const MaybeTensor& next_weight,
                             const MaybeTensor& addend, bool transposed, int64_t policy);

// activation(pre) * up
Tensor activate(const Tensor& pre, std::string_view activation, const MaybeTensor& up);

// The gradients of that product's gate and up; see gate_derivatives.
TensorPair gate_backward(const Tensor& grad, const Tensor& gate, const MaybeTensor& up,
                         std::string_view activation, bool gate_first = true);

}  // namespace call

}  // namespace ltmatmul::ops
