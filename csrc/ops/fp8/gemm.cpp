// The schemas, references and shapes of gemm.h's ops. The reference multiplies in fp32.
#include "ops/fp8/gemm.h"

#include <ATen/TensorOperators.h>

#include "ops/core/activations.h"
#include "ops/core/dispatch.h"
#include "ops/linear/linear.h"

namespace ltmatmul::ops {
namespace {

TensorPair stock_gemm(const Fp8Gemm& gemm) {
  const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
  const c10::SymInt k = gemm.a.data.sym_size(1).min(gemm.b.data.sym_size(1));
  const auto real = [&](const Quantized& operand) {
    return stock_dequantize(operand.data, operand.scale, at::kFloat).slice_symint(1, 0, k);
  };
  Tensor pre = real(gemm.a).mm(real(gemm.b).t()).reshape_symint(gemm.sizes);
  if (gemm.bias.defined()) pre = pre + gemm.bias;
  Tensor out = apply_activation(pre, gemm.activation);
  if (gemm.residual.defined()) out = out + gemm.residual;
  return {out.to(gemm.dtype).contiguous(), gemm.keep_pre ? pre.to(gemm.dtype) : Tensor()};
}

TensorPair meta_gemm(const Fp8Gemm& gemm) {
  const Tensor out = new_empty(gemm.a.data, gemm.sizes, gemm.dtype);
  return {out, gemm.keep_pre ? new_empty(out, gemm.sizes, gemm.dtype) : Tensor()};
}

Tensor meta_dequantize(const Tensor& data, const Tensor& /*scale*/, ScalarType dtype) {
  return new_empty(data, data.sym_sizes(), dtype);
}

}  // namespace

Tensor dequantizing_linear(const Tensor& input, const Tensor& weight, const Tensor& scale,
                           const MaybeTensor& bias) {
  return call::linear(input, call::dequantize(weight, scale, input.scalar_type()), bias);
}

Tensor dequantizing_backward(const Tensor& grad, const Tensor& weight, const Tensor& scale,
                             const MaybeTensor& addend, int64_t policy) {
  const ScalarType dtype = grad.scalar_type();
  return std::get<0>(call::linear_backward(grad, {}, call::dequantize(weight, scale, dtype), {},
                                           "none", /*bias_grad=*/false, dtype, {}, addend,
                                           /*transposed=*/false, policy));
}

namespace call {

TensorPair gemm_fp8(const Fp8Gemm& gemm) {
  return op_like<gemm_fp8_op<gemm_fp8>>("_gemm_fp8")
      .call(gemm.a.data, gemm.a.scale, gemm.b.data, gemm.b.scale, gemm.sizes, gemm.dtype,
            static_cast<int64_t>(gemm.role), gemm.fast_accum, gemm.policy, or_nullopt(gemm.bias),
            or_nullopt(gemm.residual), static_cast<int64_t>(gemm.activation), gemm.keep_pre,
            gemm.depth, gemm.dequantized_dtype);
}

Tensor dequantize(const Tensor& data, const Tensor& scale, ScalarType dtype) {
  return op_like<dequantize>("_dequantize_rows").call(data, scale, dtype);
}

Tensor weight_only_linear(const Tensor& input, const Tensor& weight, const Tensor& scale,
                          const MaybeTensor& bias) {
  return op_like<weight_only_linear>("_weight_only_linear").call(input, weight, scale, bias);
}

Tensor weight_only_backward(const Tensor& grad, const Tensor& weight, const Tensor& scale,
                            const MaybeTensor& addend, int64_t policy) {
  return op_like<weight_only_backward>("_weight_only_backward")
      .call(grad, weight, scale, addend, policy);
}

}  // namespace call

TORCH_LIBRARY_FRAGMENT(torch_ltmatmul, m) {
  define(m,
         "_gemm_fp8(Tensor a, Tensor a_scale, Tensor b, Tensor b_scale, SymInt[] sizes, "
         "ScalarType dtype, int role, bool fast_accum, int policy, Tensor? bias, Tensor? residual, "
         "int activation, bool keep_pre, SymInt depth=0, ScalarType? dequantized_dtype=None) "
         "-> (Tensor out, Tensor pre)");
  define(m, "_dequantize_rows(Tensor data, Tensor scale, ScalarType dtype) -> Tensor");
  define(m,
         "_weight_only_linear(Tensor input, Tensor weight, Tensor scale, Tensor? bias) -> Tensor");
  define(m,
         "_weight_only_backward(Tensor grad, Tensor weight, Tensor scale, Tensor? addend, "
         "int policy) -> Tensor");
}

TORCH_LIBRARY_IMPL(torch_ltmatmul, CPU, m) {
  m.impl("_gemm_fp8", gemm_fp8_op<stock_gemm>);
  m.impl("_dequantize_rows", stock_dequantize);
}

TORCH_LIBRARY_IMPL(torch_ltmatmul, Meta, m) {
  m.impl("_gemm_fp8", gemm_fp8_op<meta_gemm>);
  m.impl("_dequantize_rows", meta_dequantize);
}

TORCH_LIBRARY_IMPL(torch_ltmatmul, CompositeExplicitAutograd, m) {
  m.impl("_weight_only_linear", dequantizing_linear);
  m.impl("_weight_only_backward", dequantizing_backward);
}

}  // namespace ltmatmul::ops
