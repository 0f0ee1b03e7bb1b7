// The ops that take tensors. Names with an underscore are steps of training, private to the
// package.
#include <torch/library.h>

TORCH_LIBRARY(torch_ltmatmul, m) {
  const auto def = [&](const char* schema) { m.def(schema, {at::Tag::pt2_compliant_tag}); };

  def("lt_linear(Tensor input, Tensor weight, Tensor? bias=None, str activation='none', "
      "Tensor? residual=None) -> Tensor");
  def("lt_linear_fp8(Tensor input, Tensor weight, Tensor? bias=None, str activation='none', "
      "Tensor? residual=None, Tensor? weight_scale=None, Tensor? input_scale=None, *, "
      "str scaling='row', ScalarType? out_dtype=None, ScalarType? grad_dtype=None, "
      "bool? fast_accum=None) -> Tensor");
  def("lt_mlp(Tensor input, Tensor weight1, Tensor? bias1, Tensor weight2, Tensor? bias2, "
      "str activation='gelu', Tensor? residual=None, *, bool recompute=False, str? fp8=None) -> "
      "Tensor");
  def("lt_gated_mlp(Tensor input, Tensor gate_weight, Tensor up_weight, Tensor down_weight, "
      "str activation='silu', Tensor? residual=None, Tensor? gate_bias=None, Tensor? up_bias=None, "
      "Tensor? down_bias=None, *, bool recompute=False, str? fp8=None) -> Tensor");
  def("lt_matmul_epilogue(Tensor a, Tensor b, str epilogue='none', Tensor? bias=None, "
      "Tensor? aux=None, Tensor? c=None, Tensor? a_scale=None, Tensor? b_scale=None, "
      "Tensor? c_scale=None, Tensor? out_scale=None, *, Scalar alpha=1, Scalar beta=1, "
      "ScalarType? out_dtype=None, bool amax=False, bool fast_accum=False) "
      "-> (Tensor out, Tensor aux, Tensor bias_grad, Tensor amax)");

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

  // The steps of FP8 layers; fp8/cast.h and fp8/steps.h explain them. Integers stand for enums.
  def("_cast_fp8(Tensor[] operands, int producer, int activation, ScalarType dtype, int straight, "
      "int transposed, bool transposed_data, Tensor? straight_scale, Tensor? transposed_scale, "
      "ScalarType? sums) -> Tensor[]");
  def("_gemm_fp8(Tensor a, Tensor a_scale, Tensor b, Tensor b_scale, SymInt[] sizes, "
      "ScalarType dtype, int role, bool fast_accum, int policy, Tensor? bias, Tensor? residual, "
      "int activation, bool keep_pre) -> (Tensor out, Tensor pre)");
  def("_dequantize_rows(Tensor data, Tensor scale, ScalarType dtype) -> Tensor");
  def("_weight_only_linear(Tensor input, Tensor weight, Tensor scale, Tensor? bias) -> Tensor");

  def("_quantize(Tensor tensor, int grain, ScalarType dtype) -> (Tensor data, Tensor scale)");
  def("_dequantize(Tensor data, Tensor scale, ScalarType dtype) -> Tensor");
}
