// The FP8 steps without a GPU: their shapes on the meta device, and on the CPU the same
// quantisation as the CUDA kernels, with products in fp32.
#include <ATen/TensorOperators.h>
#include <torch/library.h>

#include "ops/core/activations.h"
#include "ops/core/dispatch.h"
#include "ops/fp8/cast.h"
#include "ops/fp8/steps.h"

namespace ltmatmul::ops {
namespace {

CastResults meta_cast(at::TensorList operands, const CastRequest& request) {
  const Tensor& like = operands[0];
  return allocate_results(like, request, [&](auto sizes, auto strides, ScalarType dtype) {
    return like.new_empty_strided_symint(sizes, strides, like.options().dtype(dtype));
  });
}

TensorPair meta_gemm(const Fp8Gemm& gemm) {
  const Tensor out = new_empty(gemm.a.data, gemm.sizes, gemm.dtype);
  return {out, gemm.keep_pre ? new_empty(out, gemm.sizes, gemm.dtype) : Tensor()};
}

Tensor meta_dequantize(const Tensor& data, const Tensor& /*scale*/, ScalarType dtype) {
  return new_empty(data, data.sym_sizes(), dtype);
}

void fill(const Quantized& padded, const Tensor& values, Grain grain, bool dynamic,
          ScalarType fp8) {
  if (grain == Grain::kNone) return;
  if (dynamic) padded.scale.zero_();
  const Quantized target = grain >= Grain::k1x128 ? without_padding(padded) : padded;
  if (dynamic) target.scale.copy_(stock_scale_for(values, grain, fp8));
  if (!target.data.defined()) return;
  const Tensor scale = spread_scale(target.scale, values.size(0), values.size(1));
  target.data.zero_().narrow(1, 0, values.size(1)).copy_(stock_to_fp8(values, scale, fp8));
}

// Values are produced in fp32 and rounded once, as in the kernel.
CastResults cpu_cast(at::TensorList operands, const CastRequest& request) {
  std::vector<Tensor> wide;
  for (const Tensor& operand : operands) wide.push_back(as_rows(operand).to(at::kFloat));
  const std::vector<Tensor> produced = produced_values(wide, request);
  CastResults results = meta_cast(operands, request);
  for (size_t i = 0; i < produced.size(); ++i) {
    const Tensor values = produced[i].to(operands[0].scalar_type());
    const CastResult& result = results[i];
    fill(result.straight, values, request.straight, !request.straight_scale.defined(),
         request.dtype);
    fill(result.transposed, values.t(), request.transposed,
         !request.transposed_scale.defined() && !request.shares_scale(), request.dtype);
    if (request.sums) result.sums.copy_(values.sum(0, false, at::kFloat));
  }
  return results;
}

TensorPair cpu_gemm(const Fp8Gemm& gemm) {
  const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
  const int64_t k = std::min(gemm.a.data.size(1), gemm.b.data.size(1));
  const auto real = [&](const Quantized& operand) {
    return stock_dequantize(operand.data, without_padding(operand).scale, at::kFloat)
        .narrow(1, 0, k);
  };
  Tensor pre = real(gemm.a).mm(real(gemm.b).t()).view_symint(gemm.sizes);
  if (gemm.bias.defined()) pre.add_(gemm.bias);
  Tensor out = apply_activation(pre, gemm.activation);
  if (gemm.residual.defined()) out = out + gemm.residual;
  return {out.to(gemm.dtype).contiguous(), gemm.keep_pre ? pre.to(gemm.dtype) : Tensor()};
}

Tensor dequantizing_linear(const Tensor& input, const Tensor& weight, const Tensor& scale,
                           const MaybeTensor& bias) {
  return call::linear(input, dequantize(weight, scale, input.scalar_type()), bias);
}

}  // namespace

TORCH_LIBRARY_IMPL(torch_ltmatmul, Meta, m) {
  m.impl("_cast_fp8", cast_op<meta_cast>);
  m.impl("_gemm_fp8", gemm_fp8_op<meta_gemm>);
  m.impl("_dequantize_rows", meta_dequantize);
}

TORCH_LIBRARY_IMPL(torch_ltmatmul, CPU, m) {
  m.impl("_cast_fp8", cast_op<cpu_cast>);
  m.impl("_gemm_fp8", gemm_fp8_op<cpu_gemm>);
  m.impl("_dequantize_rows", stock_dequantize);
}

TORCH_LIBRARY_IMPL(torch_ltmatmul, CompositeExplicitAutograd, m) {
  m.impl("_weight_only_linear", dequantizing_linear);
}

}  // namespace ltmatmul::ops
