#include "ops/core/dispatch.h"

#include "ops/core/find_op.h"

namespace ltmatmul::ops::call {
namespace {

// The handle of the op that `kCaller` stands for, which has the same signature.
template <auto* kCaller>
const auto& handle(const char* name) {
  static const auto typed = find_op<std::remove_pointer_t<decltype(kCaller)>>(name);
  return typed;
}

}  // namespace

Tensor linear(const Tensor& input, const Tensor& weight, const MaybeTensor& bias,
              std::string_view activation, const MaybeTensor& residual) {
  return handle<linear>("lt_linear").call(input, weight, bias, activation, residual);
}

Tensor linear_fp8(const Tensor& input, const Tensor& weight, const MaybeTensor& bias,
                  std::string_view activation, const MaybeTensor& residual,
                  const MaybeTensor& weight_scale, const MaybeTensor& input_scale,
                  std::string_view scaling, std::optional<ScalarType> out_dtype,
                  std::optional<ScalarType> grad_dtype, std::optional<bool> fast_accum) {
  return handle<linear_fp8>("lt_linear_fp8")
      .call(input, weight, bias, activation, residual, weight_scale, input_scale, scaling,
            out_dtype, grad_dtype, fast_accum);
}

Tensor mlp(const Tensor& input, const Tensor& weight1, const MaybeTensor& bias1,
           const Tensor& weight2, const MaybeTensor& bias2, std::string_view activation,
           const MaybeTensor& residual, bool recompute, std::optional<std::string_view> fp8) {
  return handle<mlp>("lt_mlp").call(input, weight1, bias1, weight2, bias2, activation, residual,
                                    recompute, fp8);
}

Tensor gated_mlp(const Tensor& input, const Tensor& gate_weight, const Tensor& up_weight,
                 const Tensor& down_weight, std::string_view activation,
                 const MaybeTensor& residual, const MaybeTensor& gate_bias,
                 const MaybeTensor& up_bias, const MaybeTensor& down_bias, bool recompute,
                 std::optional<std::string_view> fp8) {
  return handle<gated_mlp>("lt_gated_mlp")
      .call(input, gate_weight, up_weight, down_weight, activation, residual, gate_bias, up_bias,
            down_bias, recompute, fp8);
}

TensorPair linear_forward(const Tensor& input, const Tensor& weight, const MaybeTensor& bias,
                          std::string_view activation, const MaybeTensor& residual, bool mask) {
  return handle<linear_forward>("_linear_forward")
      .call(input, weight, bias, activation, residual, mask);
}

TensorTriple linear_backward(const Tensor& grad, const MaybeTensor& input,
                             const MaybeTensor& weight, const MaybeTensor& saved,
                             std::string_view activation, bool bias_grad,
                             ScalarType parameter_dtype, const MaybeTensor& next_weight,
                             const MaybeTensor& addend, bool transposed, int64_t policy) {
  return handle<linear_backward>("_linear_backward")
      .call(grad, input, weight, saved, activation, bias_grad, parameter_dtype, next_weight, addend,
            transposed, policy);
}

Tensor activate(const Tensor& pre, std::string_view activation, const MaybeTensor& up) {
  return handle<activate>("_activate").call(pre, activation, up);
}

TensorPair gate_backward(const Tensor& grad, const Tensor& gate, const Tensor& up,
                         std::string_view activation) {
  return handle<gate_backward>("_gate_backward").call(grad, gate, up, activation);
}

}  // namespace ltmatmul::ops::call
