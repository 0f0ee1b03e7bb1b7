// Calls to our ops through the dispatcher, so that tracing and fake tensors see them.
#pragma once

#include "ops/core/types.h"

namespace ltmatmul::ops::call {

Tensor linear(const Tensor& input, const Tensor& weight, const MaybeTensor& bias = std::nullopt,
              std::string_view activation = "none", const MaybeTensor& residual = std::nullopt);

Tensor linear_fp8(const Tensor& input, const Tensor& weight, const MaybeTensor& bias,
                  std::string_view activation, const MaybeTensor& residual,
                  const MaybeTensor& weight_scale, const MaybeTensor& input_scale,
                  std::string_view scaling, std::optional<ScalarType> out_dtype,
                  std::optional<ScalarType> grad_dtype, std::optional<bool> fast_accum);

Tensor mlp(const Tensor& input, const Tensor& weight1, const MaybeTensor& bias1,
           const Tensor& weight2, const MaybeTensor& bias2, std::string_view activation,
           const MaybeTensor& residual, bool recompute, std::optional<std::string_view> fp8);

Tensor gated_mlp(const Tensor& input, const Tensor& gate_weight, const Tensor& up_weight,
                 const Tensor& down_weight, std::string_view activation,
                 const MaybeTensor& residual, const MaybeTensor& gate_bias,
                 const MaybeTensor& up_bias, const MaybeTensor& down_bias, bool recompute,
                 std::optional<std::string_view> fp8);

TensorPair linear_forward(const Tensor& input, const Tensor& weight, const MaybeTensor& bias,
                          std::string_view activation, const MaybeTensor& residual, bool mask);

TensorTriple linear_backward(const Tensor& grad, const MaybeTensor& input,
                             const MaybeTensor& weight, const MaybeTensor& saved,
                             std::string_view activation, bool bias_grad,
                             ScalarType parameter_dtype, const MaybeTensor& next_weight,
                             const MaybeTensor& addend, bool transposed, int64_t policy);

Tensor activate(const Tensor& pre, std::string_view activation, const MaybeTensor& up);

TensorPair gate_backward(const Tensor& grad, const Tensor& gate, const Tensor& up,
                         std::string_view activation);

}  // namespace ltmatmul::ops::call
