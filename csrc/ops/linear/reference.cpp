// The meaning of each op, in plain ATen. lt_matmul_epilogue and the blocks have none of their own.
#include <ATen/TensorOperators.h>
#include <ATen/ops/_unsafe_view.h>
#include <ATen/ops/addmm.h>
#include <torch/library.h>

#include "ops/blocks/composed.h"
#include "ops/core/activations.h"
#include "ops/core/checks.h"

namespace ltmatmul::ops {
namespace {

// input @ weight.T + bias, whatever autocast says: the op's own dtypes are already settled.
Tensor product(const Tensor& input, const Tensor& weight, const Tensor& bias = {}) {
  const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
  const Tensor rows = as_rows(input);
  const Tensor out = bias.defined() ? at::addmm(bias, rows, weight.t()) : rows.mm(weight.t());
  return at::_unsafe_view_symint(out.contiguous(), with_last_size(input, weight.size(0)));
}

// The output and the pre-activation.
TensorPair forward(const Tensor& input, const Tensor& weight, const Tensor& bias,
                   std::string_view activation, const Tensor& residual) {
  const Activation function = parse_activation(activation);
  check_linear(input, weight, bias, residual);
  const Tensor pre = product(input, weight, bias);
  const Tensor out = apply_activation(pre, function);
  return {residual.defined() ? (out + residual).contiguous() : out, pre};
}

Tensor linear(const Tensor& input, const Tensor& weight, const MaybeTensor& bias,
              std::string_view activation, const MaybeTensor& residual) {
  if (Tensor out = linear_detour(input, weight, bias, activation, residual); out.defined()) {
    return out;
  }
  return std::get<0>(
      forward(input, weight, or_undefined(bias), activation, or_undefined(residual)));
}

TensorPair linear_forward(const Tensor& input, const Tensor& weight, const MaybeTensor& bias,
                          std::string_view activation, const MaybeTensor& residual, bool mask) {
  const auto [out, pre] =
      forward(input, weight, or_undefined(bias), activation, or_undefined(residual));
  return {out, mask ? pack_mask(pre.le(0).logical_not()) : pre};
}

TensorTriple linear_backward(const Tensor& grad, const MaybeTensor& input,
                             const MaybeTensor& weight, const MaybeTensor& saved,
                             std::string_view activation, bool bias_grad,
                             ScalarType parameter_dtype, const MaybeTensor& next_weight,
                             const MaybeTensor& addend, bool transposed, int64_t /*policy*/) {
  const Tensor grad_pre = apply_derivative(next_weight ? product(grad, next_weight->t()) : grad,
                                           or_undefined(saved), parse_activation(activation));
  const Tensor rows = as_rows(grad_pre);
  Tensor grad_input;
  Tensor grad_weight;
  Tensor grad_bias;
  if (weight) {
    grad_input = product(grad_pre, weight->t());
    if (addend) grad_input.add_(*addend);
  }
  if (input) {
    const Tensor columns = as_rows(*input).t();
    grad_weight = transposed ? product(columns, rows.t()).to(parameter_dtype).t()
                             : product(rows.t(), columns).to(parameter_dtype);
  }
  if (bias_grad) grad_bias = rows.sum(0, false, parameter_dtype);
  return {grad_input, grad_weight, grad_bias};
}

Tensor activate(const Tensor& pre, std::string_view activation, const MaybeTensor& up) {
  const Tensor out = apply_activation(pre, parse_activation(activation));
  return (up ? out * *up : out).contiguous();
}

TensorPair gate_backward(const Tensor& grad, const Tensor& gate, const Tensor& up,
                         std::string_view activation) {
  const auto [grad_gate, grad_up] = gate_derivatives(grad, gate, up, parse_activation(activation));
  return {grad_gate.contiguous(), grad_up.contiguous()};
}

}  // namespace

TORCH_LIBRARY_IMPL(torch_ltmatmul, CPU, m) {
  m.impl("lt_linear", linear);
  m.impl("_linear_forward", linear_forward);
  m.impl("_linear_backward", linear_backward);
  m.impl("_activate", activate);
  m.impl("_gate_backward", gate_backward);
}

}  // namespace ltmatmul::ops
