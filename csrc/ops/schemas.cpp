// The ops that take tensors. Names with an underscore are steps of training, private to the
// package.
#include <torch/library.h>

TORCH_LIBRARY(torch_ltmatmul, m) {
  const auto def = [&](const char* schema) { m.def(schema, {at::Tag::pt2_compliant_tag}); };

  def("lt_linear(Tensor input, Tensor weight, Tensor? bias=None, str activation='none', "
      "Tensor? residual=None) -> Tensor");
  def("lt_mlp(Tensor input, Tensor weight1, Tensor? bias1, Tensor weight2, Tensor? bias2, "
      "str activation='gelu', Tensor? residual=None, *, bool recompute=False) -> Tensor");
  def("lt_gated_mlp(Tensor input, Tensor gate_weight, Tensor up_weight, Tensor down_weight, "
      "str activation='silu', Tensor? residual=None, Tensor? gate_bias=None, Tensor? up_bias=None, "
      "Tensor? down_bias=None, *, bool recompute=False) -> Tensor");
  def("lt_matmul_epilogue(Tensor a, Tensor b, str epilogue='none', Tensor? bias=None, "
      "Tensor? aux=None, Tensor? c=None, *, Scalar alpha=1, Scalar beta=1, "
      "ScalarType? out_dtype=None) -> (Tensor out, Tensor aux, Tensor bias_grad, Tensor amax)");

  // lt_linear, and what its backward needs: the pre-activation, or ReLU's bit mask.
  def("_linear_forward(Tensor input, Tensor weight, Tensor? bias, str activation, "
      "Tensor? residual, bool mask) -> (Tensor out, Tensor saved)");

  // The input's gradient is computed if `weight` is given, and the weight's if `input` is; the
  // others are None. With `next_weight`, grad belongs to the output of the layer after this one.
  // `addend` is added to the input's gradient. `transposed` makes the weight's column-major.
  def("_linear_backward(Tensor grad, Tensor? input, Tensor? weight, Tensor? saved, str activation, "
      "bool bias_grad, ScalarType parameter_dtype, Tensor? next_weight=None, Tensor? addend=None, "
      "bool transposed=False, int policy=0) "
      "-> (Tensor grad_input, Tensor grad_weight, Tensor grad_bias)");

  // activation(pre) * up, and its backward.
  def("_activate(Tensor pre, str activation, Tensor? up=None) -> Tensor");
  def("_gate_backward(Tensor grad, Tensor gate, Tensor up, str activation) "
      "-> (Tensor grad_gate, Tensor grad_up)");
}
