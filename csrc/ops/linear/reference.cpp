// The linear ops' schemas, their meaning in plain ATen, and their outputs' shapes.
#include <ATen/TensorOperators.h>
#include <ATen/ops/_unsafe_view.h>
#include <ATen/ops/addmm.h>
#include <ATen/ops/linear.h>

#include "ops/core/activations.h"
#include "ops/core/checks.h"
#include "ops/core/dispatch.h"
#include "ops/linear/linear.h"

namespace ltmatmul::ops {
namespace {

Tensor activate_and_add(const Tensor& pre, std::string_view activation,
                        const MaybeTensor& residual) {
  const Tensor out = apply_activation(pre, parse_activation(activation));
  const Tensor& addend = or_undefined(residual);
  return addend.defined() ? out + addend : out;
}

Tensor stock_linear(const Tensor& input, const Tensor& weight, const MaybeTensor& bias,
                    std::string_view activation, const MaybeTensor& residual) {
  return activate_and_add(at::linear(input, weight, bias), activation, residual);
}

// F.linear also takes a weight [K], and any bias that broadcasts to the output.
Tensor general_linear(const Tensor& input, const Tensor& weight, const Tensor& bias,
                      std::string_view activation, const MaybeTensor& residual) {
  Tensor out = weight.dim() == 1 ? call::linear(input, weight.unsqueeze(0)).squeeze(-1)
                                 : call::linear(input, weight);
  for (const auto& [name, addend] :
       {std::pair{"bias", bias}, std::pair{"residual", or_undefined(residual)}}) {
    check_same_kind(name, addend, "input", input);
    check_broadcasts(name, addend, out.sym_sizes());
  }
  return activate_and_add(bias.defined() ? out + bias : out, activation, residual);
}

// input @ weight.T + bias, whatever autocast says: the op's own dtypes are already settled.
Tensor project(const Tensor& input, const Tensor& weight, const Tensor& bias = {}) {
  const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
  const Tensor rows = as_rows(input);
  const Tensor out = bias.defined() ? at::addmm(bias, rows, weight.t()) : rows.mm(weight.t());
  return at::_unsafe_view_symint(out.contiguous(), with_last_size(input, weight.sym_size(0)));
}

// The output and the pre-activation.
TensorPair forward(const Tensor& input, const Tensor& weight, const Tensor& bias,
                   std::string_view activation, const MaybeTensor& residual) {
  check_linear(input, weight, bias, or_undefined(residual));
  const Tensor pre = project(input, weight, bias);
  return {activate_and_add(pre, activation, residual).contiguous(), pre};
}

Tensor linear(const Tensor& input, const Tensor& weight, const MaybeTensor& bias,
              std::string_view activation, const MaybeTensor& residual) {
  if (Tensor out = linear_detour(input, weight, bias, activation, residual); out.defined()) {
    return out;
  }
  return std::get<0>(forward(input, weight, or_undefined(bias), activation, residual));
}

TensorPair linear_forward(const Tensor& input, const Tensor& weight, const MaybeTensor& bias,
                          std::string_view activation, const MaybeTensor& residual, bool mask) {
  const auto [out, pre] = forward(input, weight, or_undefined(bias), activation, residual);
  return {out, mask ? pack_mask(pre.le(0).logical_not()) : pre};
}

TensorTriple linear_backward(const Tensor& grad, const MaybeTensor& input,
                             const MaybeTensor& weight, const MaybeTensor& saved,
                             std::string_view activation, bool bias_grad,
                             ScalarType parameter_dtype, const MaybeTensor& next_weight,
                             const MaybeTensor& addend, bool transposed, int64_t /*policy*/) {
  const Tensor grad_pre = apply_derivative(next_weight ? project(grad, next_weight->t()) : grad,
                                           or_undefined(saved), parse_activation(activation));
  const Tensor rows = as_rows(grad_pre);
  Tensor grad_input;
  Tensor grad_weight;
  Tensor grad_bias;
  if (weight) {
    grad_input = project(grad_pre, weight->t());
    if (addend) grad_input = grad_input + *addend;
  }
  if (input) {
    const Tensor columns = as_rows(*input).t();
    grad_weight = transposed ? project(columns, rows.t()).to(parameter_dtype).t()
                             : project(rows.t(), columns).to(parameter_dtype);
  }
  if (bias_grad) grad_bias = rows.sum(0, false, parameter_dtype);
  return {grad_input, grad_weight, grad_bias};
}

Tensor activate(const Tensor& pre, std::string_view activation, const MaybeTensor& up) {
  const Tensor out = apply_activation(pre, parse_activation(activation));
  return (up ? out * *up : out).contiguous();
}

TensorPair gate_backward(const Tensor& grad, const Tensor& gate, const MaybeTensor& up,
                         std::string_view activation, bool gate_first) {
  const auto [grad_gate, grad_up] =
      gate_derivatives(grad, gate, or_undefined(up), parse_activation(activation), gate_first);
  return {grad_gate.contiguous(), up ? grad_up.contiguous() : Tensor()};
}

// Shapes never depend on the route or on the operands' strides.
Tensor meta_linear(const Tensor& input, const Tensor& weight, const MaybeTensor& bias,
                   std::string_view activation, const MaybeTensor& residual) {
  if (Tensor out = linear_detour(input, weight, bias, activation, residual); out.defined()) {
    return out;
  }
  parse_activation(activation);
  check_linear(input, weight, or_undefined(bias), or_undefined(residual));
  return empty_rows(input, weight.sym_size(0));
}

TensorPair meta_forward(const Tensor& input, const Tensor& weight, const MaybeTensor& bias,
                        std::string_view activation, const MaybeTensor& residual, bool mask) {
  const Tensor out = meta_linear(input, weight, bias, activation, residual);
  const c10::SymInt n = weight.sym_size(0);
  return {out, mask ? new_empty(out, with_last_size(out, lt::mask_bytes(n)), at::kByte)
                    : empty_rows(out, n)};
}

TensorTriple meta_backward(const Tensor& grad, const MaybeTensor& input, const MaybeTensor& weight,
                           const MaybeTensor& /*saved*/, std::string_view /*activation*/,
                           bool bias_grad, ScalarType parameter_dtype,
                           const MaybeTensor& next_weight, const MaybeTensor& /*addend*/,
                           bool transposed, int64_t /*policy*/) {
  const c10::SymInt n = (next_weight ? *next_weight : grad).sym_size(-1);
  Tensor grad_weight;
  if (input) {
    const c10::SymInt k = input->sym_size(-1);
    grad_weight = transposed ? new_empty(grad, {k, n}, parameter_dtype).t()
                             : new_empty(grad, {n, k}, parameter_dtype);
  }
  return {weight ? empty_rows(grad, weight->sym_size(1)) : Tensor(), grad_weight,
          bias_grad ? new_empty(grad, {n}, parameter_dtype) : Tensor()};
}

Tensor meta_activate(const Tensor& pre, std::string_view /*activation*/,
                     const MaybeTensor& /*up*/) {
  return empty_rows(pre, pre.sym_size(-1));
}

TensorPair meta_gate_backward(const Tensor& /*grad*/, const Tensor& gate, const MaybeTensor& up,
                              std::string_view /*activation*/, bool /*gate_first*/) {
  return {empty_rows(gate, gate.sym_size(-1)), up ? empty_rows(gate, gate.sym_size(-1)) : Tensor()};
}

}  // namespace

Tensor linear_detour(const Tensor& input, const Tensor& weight, const MaybeTensor& bias,
                     std::string_view activation, const MaybeTensor& residual) {
  const Tensor& given_bias = or_undefined(bias);
  const bool native_data = is_native(input) && is_native(or_undefined(residual));
  if (native_data && is_ordinary_layer(weight, given_bias)) return {};
  if (!native_data || !is_native(weight) || !is_native(given_bias)) {
    check_same_kind("weight", weight, "input", input);
    return stock_linear(input, weight, bias, activation, residual);
  }
  TORCH_CHECK(weight.dim() == 1 || weight.dim() == 2, "weight must be [N, K] or [K], but got ",
              describe(weight));
  return general_linear(input, weight, given_bias, activation, residual);
}

namespace call {

Tensor linear(const Tensor& input, const Tensor& weight, const MaybeTensor& bias,
              std::string_view activation, const MaybeTensor& residual) {
  return op_like<linear>("lt_linear").call(input, weight, bias, activation, residual);
}

TensorPair linear_forward(const Tensor& input, const Tensor& weight, const MaybeTensor& bias,
                          std::string_view activation, const MaybeTensor& residual, bool mask) {
  return op_like<linear_forward>("_linear_forward")
      .call(input, weight, bias, activation, residual, mask);
}

TensorTriple linear_backward(const Tensor& grad, const MaybeTensor& input,
                             const MaybeTensor& weight, const MaybeTensor& saved,
                             std::string_view activation, bool bias_grad,
                             ScalarType parameter_dtype, const MaybeTensor& next_weight,
                             const MaybeTensor& addend, bool transposed, int64_t policy) {
  return op_like<linear_backward>("_linear_backward")
      .call(grad, input, weight, saved, activation, bias_grad, parameter_dtype, next_weight, addend,
            transposed, policy);
}

Tensor activate(const Tensor& pre, std::string_view activation, const MaybeTensor& up) {
  return op_like<activate>("_activate").call(pre, activation, up);
}

TensorPair gate_backward(const Tensor& grad, const Tensor& gate, const MaybeTensor& up,
                         std::string_view activation, bool gate_first) {
  return op_like<gate_backward>("_gate_backward").call(grad, gate, up, activation, gate_first);
}

}  // namespace call

TORCH_LIBRARY_FRAGMENT(torch_ltmatmul, m) {
  define(m,
         "lt_linear(Tensor input, Tensor weight, Tensor? bias=None, str activation='none', "
         "Tensor? residual=None) -> Tensor");
  define(m,
         "_linear_forward(Tensor input, Tensor weight, Tensor? bias, str activation, "
         "Tensor? residual, bool mask) -> (Tensor out, Tensor saved)");
  define(
      m,
      "_linear_backward(Tensor grad, Tensor? input, Tensor? weight, Tensor? saved, str activation, "
      "bool bias_grad, ScalarType parameter_dtype, Tensor? next_weight=None, Tensor? addend=None, "
      "bool transposed=False, int policy=0) "
      "-> (Tensor grad_input, Tensor grad_weight, Tensor grad_bias)");
  define(m, "_activate(Tensor pre, str activation, Tensor? up=None) -> Tensor");
  define(m,
         "_gate_backward(Tensor grad, Tensor gate, Tensor? up, str activation, "
         "bool gate_first=True) "
         "-> (Tensor grad_gate, Tensor grad_up)");
}

TORCH_LIBRARY_IMPL(torch_ltmatmul, CPU, m) {
  m.impl("lt_linear", linear);
  m.impl("_linear_forward", linear_forward);
  m.impl("_linear_backward", linear_backward);
  m.impl("_activate", activate);
  m.impl("_gate_backward", gate_backward);
}

TORCH_LIBRARY_IMPL(torch_ltmatmul, Meta, m) {
  m.impl("lt_linear", meta_linear);
  m.impl("_linear_forward", meta_forward);
  m.impl("_linear_backward", meta_backward);
  m.impl("_activate", meta_activate);
  m.impl("_gate_backward", meta_gate_backward);
}

LTMATMUL_IMPL_COMPOSED(m, m.impl("lt_linear", stock_linear))

}  // namespace ltmatmul::ops
