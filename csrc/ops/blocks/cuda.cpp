// The pointwise steps of the blocks.
#include <torch/library.h>

#include "lt/error.h"
#include "ops/core/activations.h"
#include "ops/core/checks.h"
#include "ops/gemm/matrix.h"

namespace ltmatmul::ops {
namespace {

Matrix rows_like(const char* name, const Tensor& tensor, const Tensor& gate) {
  check_same_kind(name, tensor, "gate", gate);
  check_same_sizes(name, tensor, "gate", gate);
  return matrix_of(tensor, Order::kRowMajor);
}

Matrix empty_rows_like(const Context& context, const Tensor& gate) {
  return matrix_of(context.empty(gate.sizes(), gate.scalar_type()));
}

Tensor activate(const Tensor& pre, std::string_view activation, const MaybeTensor& up) {
  const Matrix factor = rows_like("up", or_undefined(up), pre);
  const Context context(pre.device());
  const Matrix input = matrix_of(pre, Order::kRowMajor);
  const Matrix out = empty_rows_like(context, pre);
  lt::require(kernels::activate({.extent = input.extent(),
                                 .activation = parse_activation(activation),
                                 .input = input.as_rows(),
                                 .other = factor.as_rows(),
                                 .gated = static_cast<bool>(factor),
                                 .out = out.as_rows()},
                                context.queue()),
              "the activation kernel");
  return out.owner;
}

TensorPair gate_backward(const Tensor& grad, const Tensor& gate, const Tensor& up,
                         std::string_view activation) {
  const Matrix grad_rows = rows_like("grad", grad, gate);
  const Matrix up_rows = rows_like("up", up, gate);
  const Context context(gate.device());
  const Matrix gate_rows = matrix_of(gate, Order::kRowMajor);
  const Matrix grad_gate = empty_rows_like(context, gate);
  const Matrix grad_up = empty_rows_like(context, gate);
  lt::require(kernels::gate_backward(
                  {gate_rows.extent(), parse_activation(activation), grad_rows.as_rows(),
                   gate_rows.as_rows(), up_rows.as_rows(), grad_gate.as_rows(), grad_up.as_rows()},
                  context.queue()),
              "the gate-backward kernel");
  return {grad_gate.owner, grad_up.owner};
}

}  // namespace

TORCH_LIBRARY_IMPL(torch_ltmatmul, CUDA, m) {
  m.impl("_activate", activate);
  m.impl("_gate_backward", gate_backward);
}

}  // namespace ltmatmul::ops
