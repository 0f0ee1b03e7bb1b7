// Output shapes on symbolic sizes. They never depend on the route or on the operands' strides.
#include <torch/library.h>

#include "ops/blocks/composed.h"
#include "ops/core/activations.h"
#include "ops/core/checks.h"
#include "ops/matmul/matmul.h"

namespace ltmatmul::ops {
namespace {

Tensor empty_rows(const Tensor& like, const c10::SymInt& columns) {
  return new_empty(like, with_last_size(like, columns), like.scalar_type());
}

Tensor linear(const Tensor& input, const Tensor& weight, const MaybeTensor& bias,
              std::string_view activation, const MaybeTensor& residual) {
  if (Tensor out = linear_detour(input, weight, bias, activation, residual); out.defined()) {
    return out;
  }
  parse_activation(activation);
  check_linear(input, weight, or_undefined(bias), or_undefined(residual));
  return empty_rows(input, weight.sym_size(0));
}

TensorPair linear_forward(const Tensor& input, const Tensor& weight, const MaybeTensor& bias,
                          std::string_view activation, const MaybeTensor& residual, bool mask) {
  const Tensor out = linear(input, weight, bias, activation, residual);
  const c10::SymInt n = weight.sym_size(0);
  return {out, mask ? new_empty(out, with_last_size(out, lt::mask_bytes(n)), at::kByte)
                    : empty_rows(out, n)};
}

TensorTriple linear_backward(const Tensor& grad, const MaybeTensor& input,
                             const MaybeTensor& weight, const MaybeTensor& /*saved*/,
                             std::string_view /*activation*/, bool bias_grad,
                             ScalarType parameter_dtype, const MaybeTensor& next_weight,
                             const MaybeTensor& /*addend*/, bool transposed, int64_t /*policy*/) {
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

Tensor activate(const Tensor& pre, std::string_view /*activation*/, const MaybeTensor& /*up*/) {
  return empty_rows(pre, pre.sym_size(-1));
}

TensorPair gate_backward(const Tensor& /*grad*/, const Tensor& gate, const Tensor& /*up*/,
                         std::string_view /*activation*/) {
  return {empty_rows(gate, gate.sym_size(-1)), empty_rows(gate, gate.sym_size(-1))};
}

MatmulOutputs empty_matmul(const MatmulArgs& args) {
  const CheckedMatmul checked(args);
  const Tensor& a = args.a;
  return {new_empty(a, checked.sizes.out, checked.dtype),
          new_empty(a, checked.sizes.aux, checked.aux_dtype),
          new_empty(a, checked.sizes.sums, checked.extra_dtype),
          new_empty(a, {args.amax ? 1 : 0}, at::kFloat)};
}

}  // namespace

TORCH_LIBRARY_IMPL(torch_ltmatmul, Meta, m) {
  m.impl("lt_linear", linear);
  m.impl("lt_matmul_epilogue", matmul_op<empty_matmul>);
  m.impl("_linear_forward", linear_forward);
  m.impl("_linear_backward", linear_backward);
  m.impl("_activate", activate);
  m.impl("_gate_backward", gate_backward);
}

}  // namespace ltmatmul::ops
