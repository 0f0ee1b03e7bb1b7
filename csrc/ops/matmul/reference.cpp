#include "ops/matmul/matmul.h"

#include <ATen/OpMathType.h>
#include <ATen/TensorOperators.h>

#include "ops/core/activations.h"
#include "ops/core/find_op.h"
#include "ops/core/scales.h"

namespace ltmatmul::ops {
namespace {

void check_scale_kind(const char* name, const Tensor& scale, const Tensor& a) {
  check_same_device(name, scale, "a", a);
  TORCH_CHECK(!scale.defined() || is_served(scale.scalar_type()), name,
              " must be floating point, but got ", describe(scale));
}

// The given scale has the orientation of its operand. The result has K last.
Tensor checked_factor_scale(const char* name, const Tensor& scale, const Tensor& operand,
                            bool transposed, const MatmulSizes& sizes) {
  TORCH_CHECK(scale.defined() == is_fp8(operand.scalar_type()), name,
              " must be given for an FP8 operand and for no other, but got ", describe(scale),
              " for ", describe(operand));
  if (!scale.defined()) return {};
  check_scale_kind(name, scale, operand);
  if (scale.sym_numel() == 1) return scale.to(at::kFloat).reshape({1});

  const c10::SymInt rows = operand.sym_size(transposed ? -1 : -2);
  const c10::SymInt k = operand.sym_size(transposed ? -2 : -1);
  Tensor natural = scale.dim() == 1 ? scale.unsqueeze(1) : scale;
  if (transposed && scale.dim() > 1) natural = natural.transpose(-1, -2);
  TORCH_CHECK(grain_of(natural, rows, k) != Grain::kNone, name, " for ", describe(operand),
              " must have one element, one for each of its ", rows,
              transposed ? " columns" : " rows", ", or one for each block of 128 along K, but got ",
              describe(scale));
  at::SymDimVector batched = sizes.out;
  batched[batched.size() - 2] = natural.sym_size(-2);
  batched.back() = natural.sym_size(-1);
  check_broadcasts(name, natural, batched);
  return natural.to(at::kFloat);
}

void check_single_scale(const char* name, const Tensor& scale, const MatmulArgs& args, bool applies,
                        const char* what) {
  check_scale_kind(name, scale, args.a);
  TORCH_CHECK(!scale.defined() || (applies && scale.sym_numel() == 1), name,
              " is one element that scales ", what, ", but got ", describe(scale),
              applies ? "" : " without one");
}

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

}  // namespace

MatmulOutputs matmul_epilogue(const MatmulArgs& args) {
  static const auto op = find_op<decltype(matmul_op<matmul_epilogue>)>("lt_matmul_epilogue");
  return op.call(args.a, args.b, args.epilogue, or_nullopt(args.bias), or_nullopt(args.aux),
                 or_nullopt(args.c), or_nullopt(args.a_scale), or_nullopt(args.b_scale),
                 or_nullopt(args.c_scale), or_nullopt(args.out_scale), args.alpha, args.beta,
                 args.out_dtype, args.amax, args.fast_accum);
}

CheckedMatmul::CheckedMatmul(const MatmulArgs& args)
    : epilogue(parse_epilogue(args.epilogue)),
      sizes(check_matmul_sizes({args.a, args.b, args.bias, args.aux, args.c}, epilogue)),
      dtype(checked_out_dtype(args.a, args.out_dtype)),
      extra_dtype(is_fp8(dtype) ? at::kBFloat16 : dtype),
      aux_dtype(epilogue.has_mask() ? at::kByte : extra_dtype) {
  const Tensor& a = args.a;
  const bool fp8 = is_fp8(a.scalar_type());
  TORCH_CHECK(fp8 || is_served(a.scalar_type()),
              "a must be FP8, bfloat16, float16, float32 or float64, but got ", describe(a));
  TORCH_CHECK_VALUE(!args.alpha.isComplex() && !args.beta.isComplex(),
                    "alpha and beta must be real, but got ", args.alpha, " and ", args.beta);
  (fp8 && is_fp8(args.b.scalar_type()) ? check_same_device : check_same_kind)("b", args.b, "a", a);
  const auto check_extra = [&](const char* name, const Tensor& tensor, ScalarType own_dtype) {
    const bool fits = tensor.defined() && (tensor.scalar_type() == own_dtype ||
                                           (fp8 && is_16_bit(tensor.scalar_type())));
    (fits ? check_same_device : check_same_kind)(name, tensor, "a", a);
  };
  check_extra("bias", args.bias, extra_dtype);
  check_extra("c", args.c, extra_dtype);
  check_extra("aux", args.aux, aux_dtype);
  a_scale = checked_factor_scale("a_scale", args.a_scale, a, false, sizes);
  b_scale = checked_factor_scale("b_scale", args.b_scale, args.b, true, sizes);
  check_single_scale("c_scale", args.c_scale, args, args.c.defined(), "a c");
  check_single_scale("out_scale", args.out_scale, args, is_fp8(dtype), "an FP8 output");
  if (epilogue.aux != lt::Aux::kWritten) sizes.aux = {0};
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
  if (args.amax)
    amax = out.numel() == 0 ? amax.new_zeros({1}) : out.abs().amax().to(at::kFloat).reshape({1});
  if (is_fp8(checked.dtype)) {
    result = stock_to_fp8(out, args.out_scale.defined() ? single(args.out_scale) : out.new_ones({}),
                          checked.dtype)
                 .contiguous();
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

}  // namespace ltmatmul::ops
