#include "ops/core/checks.h"

#include <ATen/ExpandUtils.h>
#include <ATen/core/grad_mode.h>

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

}  // namespace

std::string describe(const Tensor& tensor) {
  if (!tensor.defined()) return "None";
  return c10::str(name_of(tensor.scalar_type()), " ", tensor.sym_sizes(), " on ", tensor.device());
}

void check_same_device(const char* name, const Tensor& tensor, const char* other_name,
                       const Tensor& other) {
  TORCH_CHECK(!tensor.defined() || tensor.device() == other.device(), name, " and ", other_name,
              " must be on one device, but got ", describe(tensor), " and ", describe(other));
}

void check_same_kind(const char* name, const Tensor& tensor, const char* other_name,
                     const Tensor& other) {
  check_same_device(name, tensor, other_name, other);
  TORCH_CHECK(!tensor.defined() || tensor.scalar_type() == other.scalar_type(), name, " and ",
              other_name, " must have one dtype, but got ", describe(tensor), " and ",
              describe(other));
}

void check_broadcasts(const char* name, const Tensor& tensor, c10::SymIntArrayRef sizes) {
  TORCH_CHECK(!tensor.defined() || at::is_expandable_to(tensor.sym_sizes(), sizes), name,
              " must broadcast to ", sizes, ", but got ", describe(tensor));
}

void check_same_sizes(const char* name, const Tensor& tensor, const char* other_name,
                      const Tensor& other) {
  TORCH_CHECK(!tensor.defined() || tensor.sym_sizes() == other.sym_sizes(), name, " and ",
              other_name, " must have one shape, but got ", describe(tensor), " and ",
              describe(other));
}

void check_bias(const Tensor& bias, const Tensor& weight) {
  TORCH_CHECK(!bias.defined() || (bias.dim() == 1 && bias.sym_size(0) == weight.sym_size(0)),
              "bias [N] and weight [N, K] do not match: got ", describe(bias), " and ",
              describe(weight));
}

void check_chain(const char* name, const Tensor& weight, const char* next_name,
                 const Tensor& next) {
  TORCH_CHECK(weight.sym_size(0) == next.sym_size(1), name, " [H, K] and ", next_name,
              " [N, H] do not match: got ", describe(weight), " and ", describe(next));
}

void check_constant(const char* name, const Tensor& scale) {
  TORCH_CHECK(!scale.defined() || !(at::GradMode::is_enabled() && scale.requires_grad()),
              "scales get no gradient, but ", name, ", ", describe(scale),
              ", requires one; detach it");
}

void check_linear(const Tensor& input, const Tensor& weight, const Tensor& bias,
                  const Tensor& residual) {
  TORCH_CHECK(input.dim() >= 1 && weight.dim() == 2 && input.sym_size(-1) == weight.sym_size(1),
              "input [..., K] and weight [N, K] do not match: got ", describe(input), " and ",
              describe(weight));
  check_bias(bias, weight);
  check_same_kind("weight", weight, "input", input);
  check_same_kind("bias", bias, "input", input);
  if (!residual.defined()) return;
  check_same_kind("residual", residual, "input", input);
  check_broadcasts("residual", residual, with_last_size(input, weight.sym_size(0)));
}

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

}  // namespace ltmatmul::ops
