// The schema of lt_matmul_epilogue, its meaning in plain ATen, and its outputs' shapes.
#include <ATen/OpMathType.h>
#include <ATen/TensorOperators.h>

#include "ops/core/activations.h"
#include "ops/core/dispatch.h"
#include "ops/core/scales.h"
#include "ops/matmul/matmul.h"

namespace ltmatmul::ops {
namespace {

// The real values of a factor, with K last.
Tensor real_rows(const Tensor& rows, const Tensor& scale) {
  return scale.defined() ? stock_dequantize(rows, scale, at::kFloat)
                         : rows.to(at::toOpMathType(rows.scalar_type()));
}

Tensor sums_of(const Tensor& out, const MatmulArgs& args, const CheckedMatmul& checked) {
  if (checked.epilogue.vector == lt::Vector::kSumOfOutput) return out.sum(-2);
  const bool of_a = checked.epilogue.vector == lt::Vector::kSumOfA;
  return (of_a ? real_rows(args.a, checked.a_scale)
               : real_rows(args.b.transpose(-1, -2), checked.b_scale))
      .sum(-1);
}

Tensor single(const Tensor& scale) { return scale.to(at::kFloat).reshape({}); }

MatmulOutputs meta_matmul(const MatmulArgs& args) {
  const CheckedMatmul checked(args);
  const Tensor& a = args.a;
  return {new_empty(a, checked.sizes.out, checked.dtype),
          new_empty(a, checked.sizes.aux, checked.aux_dtype),
          new_empty(a, checked.sizes.sums, checked.extra_dtype),
          new_empty(a, {args.amax ? 1 : 0}, at::kFloat)};
}

}  // namespace

MatmulOutputs call::matmul_epilogue(const MatmulArgs& args) {
  return op_like<matmul_op<matmul_epilogue>>("lt_matmul_epilogue")
      .call(args.a, args.b, args.epilogue, or_nullopt(args.bias), or_nullopt(args.aux),
            or_nullopt(args.c), or_nullopt(args.a_scale), or_nullopt(args.b_scale),
            or_nullopt(args.c_scale), or_nullopt(args.out_scale), args.alpha, args.beta,
            args.out_dtype, args.amax, args.fast_accum);
}

MatmulOutputs finish_matmul(const Tensor& product, const MatmulArgs& args,
                            const CheckedMatmul& checked) {
  const lt::EpilogueInfo& epilogue = checked.epilogue;
  const Activation activation = activation_of(epilogue.function);
  const ScalarType wide = at::toOpMathType(checked.extra_dtype);
  const auto rounded = [&](const Tensor& tensor) {
    return tensor.to(checked.extra_dtype).contiguous();
  };
  const auto absent = [&](ScalarType dtype) {
    return product.new_empty({0}, product.options().dtype(dtype));
  };

  Tensor pre = product.to(wide);
  if (args.c.defined() && !args.beta.equal(0)) {
    const Tensor c = args.c.to(wide);
    pre = pre.add(args.c_scale.defined() ? c * single(args.c_scale) : c, args.beta);
  }
  if (args.bias.defined()) pre = pre + args.bias.to(wide).unsqueeze(-2);

  const Tensor out =
      epilogue.aux == lt::Aux::kRead
          ? apply_derivative(pre, epilogue.has_mask() ? args.aux : args.aux.to(wide), activation)
          : apply_activation(pre, activation);
  auto [result, aux, sums, amax] =
      MatmulOutputs({}, absent(checked.aux_dtype), absent(checked.extra_dtype), absent(at::kFloat));
  if (epilogue.aux == lt::Aux::kWritten) {
    aux = epilogue.has_mask() ? pack_mask(pre.ge(0)) : rounded(pre);  // cuBLASLt's includes zero
  }
  if (epilogue.writes_sum())
    sums = rounded(sums_of(out, args, checked).expand_symint(checked.sizes.sums));
  if (args.amax) amax = largest_of(out.abs().flatten()).to(at::kFloat);
  if (is_fp8(checked.dtype)) {
    const Tensor scale = args.out_scale.defined() ? single(args.out_scale) : out.new_ones({});
    result = saturated(out, scale, checked.dtype).contiguous().to(checked.dtype);
  } else {
    result = rounded(out);
  }
  return {result, aux, sums, amax};
}

MatmulOutputs stock_matmul_epilogue(const MatmulArgs& args) {
  const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
  const CheckedMatmul checked(args);
  const Tensor b = real_rows(args.b.transpose(-1, -2), checked.b_scale).transpose(-1, -2);
  return finish_matmul(real_rows(args.a, checked.a_scale).matmul(b) * args.alpha, args, checked);
}

TORCH_LIBRARY_FRAGMENT(torch_ltmatmul, m) {
  define(m,
         "lt_matmul_epilogue(Tensor a, Tensor b, str epilogue='none', Tensor? bias=None, "
         "Tensor? aux=None, Tensor? c=None, Tensor? a_scale=None, Tensor? b_scale=None, "
         "Tensor? c_scale=None, Tensor? out_scale=None, *, Scalar alpha=1, Scalar beta=1, "
         "ScalarType? out_dtype=None, bool amax=False, bool fast_accum=False) "
         "-> (Tensor out, Tensor aux, Tensor bias_grad, Tensor amax)");
}

TORCH_LIBRARY_IMPL(torch_ltmatmul, Meta, m) {
  m.impl("lt_matmul_epilogue", matmul_op<meta_matmul>);
}

LTMATMUL_IMPL_COMPOSED(m, m.impl("lt_matmul_epilogue", matmul_op<stock_matmul_epilogue>))

}  // namespace ltmatmul::ops
