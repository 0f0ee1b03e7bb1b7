// The checks of a batched GEMM's arguments, which the explicit plan shares.
#include <ATen/ExpandUtils.h>

#include "ops/core/scales.h"
#include "ops/matmul/matmul.h"

namespace ltmatmul::ops {
namespace {

bool batches_broadcast(c10::SymIntArrayRef a, c10::SymIntArrayRef b) {
  for (auto i = a.rbegin(), j = b.rbegin(); i != a.rend() && j != b.rend(); ++i, ++j) {
    if (*i != *j && *i != 1 && *j != 1) return false;
  }
  return true;
}

void check_given_if_read(const char* name, const Tensor& tensor, bool read,
                         const lt::EpilogueInfo& epilogue) {
  TORCH_CHECK_VALUE(tensor.defined() == read, "epilogue '", epilogue.name,
                    read ? "' needs " : "' takes no ", name, ", but got ", describe(tensor));
}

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

}  // namespace

const lt::EpilogueInfo& parse_epilogue(std::string_view name) {
  for (const auto& row : lt::kEpilogues) {
    if (row.name == name) return row;
  }
  std::string names;
  for (const auto& row : lt::kEpilogues) names.append(row.name).append(", ");
  C10_THROW_ERROR(ValueError, c10::str("epilogue must be one of ", names, "but got '", name, "'"));
}

MatmulSizes check_matmul_sizes(const MatmulOperands& operands, const lt::EpilogueInfo& epilogue) {
  const auto& [a, b, bias, aux, c] = operands;
  const auto batch_of = [](const Tensor& matrix) {
    return matrix.sym_sizes().slice(0, matrix.dim() - 2);
  };
  TORCH_CHECK(a.dim() >= 2 && b.dim() >= 2 && a.sym_size(-1) == b.sym_size(-2) &&
                  batches_broadcast(batch_of(a), batch_of(b)),
              "a [..., M, K] and b [..., K, N] do not match: got ", describe(a), " and ",
              describe(b));
  const at::SymDimVector batch = at::infer_size_symdimvector(batch_of(a), batch_of(b));
  const auto batched = [&](std::initializer_list<c10::SymInt> last) {
    at::SymDimVector sizes = batch;
    sizes.append(last);
    return sizes;
  };
  const c10::SymInt m = a.sym_size(-2);
  const c10::SymInt n = b.sym_size(-1);

  MatmulSizes sizes{batched({m, n})};
  if (epilogue.aux != lt::Aux::kUnused) {
    sizes.aux = batched({m, epilogue.has_mask() ? lt::mask_bytes(n) : n});
  }
  if (epilogue.writes_sum()) sizes.sums = batched({epilogue.vector == lt::Vector::kSumOfA ? m : n});

  check_given_if_read("bias", bias, epilogue.adds_bias(), epilogue);
  check_given_if_read("aux", aux, epilogue.aux == lt::Aux::kRead, epilogue);
  TORCH_CHECK(!bias.defined() || (bias.dim() >= 1 && bias.sym_size(-1) == n),
              "bias [..., N] and b [..., K, N] do not match: got ", describe(bias), " and ",
              describe(b));
  check_broadcasts("bias", bias, batched({n}));
  check_broadcasts("c", c, sizes.out);
  TORCH_CHECK(!aux.defined() || (aux.sym_sizes() == c10::SymIntArrayRef(sizes.aux) &&
                                 (aux.scalar_type() == at::kByte) == epilogue.has_mask()),
              "epilogue '", epilogue.name, "' needs aux to be ",
              epilogue.has_mask() ? "a uint8 mask " : "the pre-activation ",
              c10::SymIntArrayRef(sizes.aux), ", but got ", describe(aux));
  return sizes;
}

ScalarType checked_out_dtype(const Tensor& a, std::optional<ScalarType> out_dtype) {
  if (a.itemsize() == 1 && a.is_floating_point()) {
    const ScalarType dtype = out_dtype.value_or(at::kBFloat16);
    TORCH_CHECK(is_16_bit(dtype) || dtype == at::kFloat || is_fp8(dtype),
                "out_dtype must be FP8, bfloat16, float16 or float32, but got ", name_of(dtype),
                " for ", describe(a));
    return dtype;
  }
  const ScalarType dtype = out_dtype.value_or(a.scalar_type());
  TORCH_CHECK(dtype == a.scalar_type() || (dtype == at::kFloat && is_16_bit(a.scalar_type())),
              "out_dtype must be the inputs' dtype, or float32 for 16-bit inputs, but got ",
              name_of(dtype), " for ", describe(a));
  return dtype;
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

}  // namespace ltmatmul::ops
