#include "ops/plan/request.h"

#include "ops/plan/scales.h"

#include "lt/since_12_9.h"

namespace ltmatmul::ops {
namespace {

constexpr std::array<ComputeType, 7> kComputeTypes{{
    {"fp32", CUBLAS_COMPUTE_32F, at::kFloat},
    {"tf32", CUBLAS_COMPUTE_32F_FAST_TF32, at::kFloat},
    {"fast_fp16", CUBLAS_COMPUTE_32F_FAST_16F, at::kFloat},
    {"fast_bf16", CUBLAS_COMPUTE_32F_FAST_16BF, at::kFloat},
    {"bf16x9", lt::kComputeBf16x9, at::kFloat},
    {"fp16", CUBLAS_COMPUTE_16F, at::kHalf},
    {"fp64", CUBLAS_COMPUTE_64F, at::kDouble},
}};

void check_scalars(const PlanLayouts& layouts, const ComputeType* compute) {
  for (const PlanOperand operand : {kAlpha, kBeta}) {
    const Tensor& scalar = layouts[operand];
    TORCH_CHECK(!scalar.defined() || (scalar.numel() == 1 && !scalar.is_conj() &&
                                      scalar.scalar_type() == scalar_dtype(layouts, compute)),
                kPlanOperandNames[operand], " must be a number or one ",
                name_of(scalar_dtype(layouts, compute)), " element, but got ",
                name_of(scalar.scalar_type()), " ", scalar.sizes());
  }
  TORCH_CHECK(!layouts[kC].defined() || layouts[kAlpha].defined() == layouts[kBeta].defined(),
              "alpha and beta must both be numbers or both be tensors, but only ",
              layouts[kAlpha].defined() ? "alpha" : "beta", " is a tensor");
}

std::string describe_matrices(const PlanLayouts& layouts, const ComputeType* compute, Gemm& gemm) {
  const ScalarType dtype = layouts[kA].scalar_type();
  if (compute != nullptr && compute->inputs != c10::toRealValueType(dtype) &&
      !(compute->type == CUBLAS_COMPUTE_32F && c10::elementSize(dtype) <= 2)) {
    return c10::str("compute type ", compute->name, " does not take ", name_of(dtype), " inputs");
  }
  const at::IntArrayRef sizes = layouts[kOut].sizes();
  at::DimVector c_sizes(sizes);
  c_sizes.back() = layouts[kB].size(-1);  // an FP4 output has half as many elements
  for (const auto& [operand, member] : kMatrices) {
    const Tensor& layout = layouts[operand];
    if (!layout.defined()) continue;
    const bool factor = operand == kA || operand == kB;
    Tensor shaped = member == &Gemm::vector ? layout.unsqueeze(-2) : layout;
    if (operand == kC) shaped = layout.expand(c_sizes);
    const auto matrix = view_batch(shaped, sizes.slice(0, sizes.size() - 2),
                                   factor ? Order::kAny : Order::kRowMajor);
    const bool read_in_vectors = member == &Gemm::vector || operand == kAux;
    if (!matrix || layout.numel() == 0 || (layout.is_conj() && !matrix->column_major) ||
        (read_in_vectors &&
         (layouts.alignment(operand) | matrix->batch_stride * layout.element_size()) % 16 != 0) ||
        (operand == kAux &&
         (matrix->ld | matrix->batch_stride) % (layout.scalar_type() == at::kByte ? 16 : 8) != 0)) {
      return c10::str("cuBLASLt cannot take ", kPlanOperandNames[operand],
                      " as it is: ", layout.is_conj() ? "conjugated, " : "", "sizes ",
                      layout.sizes(), ", strides ", layout.strides(), ", ",
                      layouts.alignment(operand), "-byte alignment");
    }
    gemm.*member = *matrix;
  }
  return "";
}

std::string scale_refusal(const PlanLayouts& layouts, Gemm& gemm) {
  const bool narrow = layouts[kAScale].defined();
  if (is_narrow(gemm.out.dtype()) && gemm.c && !is_16_bit(gemm.c.dtype())) {
    return c10::str("an FP8 or FP4 output needs a 16-bit c, but got ", name_of(gemm.c.dtype()));
  }
  if (layouts[kCScale].defined()) {
    if (layouts[kC].scalar_type() != layouts[kOut].scalar_type())
      return "a c_scale needs c to have the output's dtype";
    gemm.c = gemm.out;
  }
  if (layouts[kAmax].defined() && (!is_fp8(gemm.out.dtype()) || runs_by_batch(gemm))) {
    return "cuBLASLt gives an amax only for an FP8 output whose batches share their scales";
  }
  for (const PlanOperand operand : {kAScale, kBScale, kOutBlockScale}) {
    const Tensor& scale = layouts[operand];
    if (scale.defined() &&
        (layouts.alignment(operand) |
         (scale.dim() == 3 && scale.size(0) > 1 ? scale.stride(0) * scale.element_size() : 0)) %
                16 !=
            0) {
      return c10::str(kPlanOperandNames[operand],
                      " must start on 16 bytes in each batch, as pack_scales makes it");
    }
  }
  if (narrow && std::min({gemm.a.alignment(), gemm.b.alignment(), gemm.c.alignment(),
                          gemm.out.alignment()}) < 16) {
    return c10::str(
        "FP8 and FP4 operands need rows that start and end on 16 bytes, but got M = ", gemm.m(),
        ", K = ", gemm.k() * values_per_element(gemm.a.dtype()), " and N = ", gemm.n());
  }
  return mode_refusal(gemm);
}

}  // namespace

const ComputeType& parse_compute(std::string_view name) {
  std::string names;
  for (const ComputeType& compute : kComputeTypes) {
    if (compute.name == name) return compute;
    names.append(compute.name).append(", ");
  }
  C10_THROW_ERROR(ValueError, c10::str("compute must be one of ", names, "but got '", name, "'"));
}

ScalarType scalar_dtype(const PlanLayouts& layouts, const ComputeType* compute) {
  const ScalarType dtype = layouts[kA].scalar_type();
  const bool in_half = compute != nullptr && compute->type == CUBLAS_COMPUTE_16F;
  return c10::elementSize(dtype) <= 2 && !in_half ? at::kFloat : dtype;
}

std::string describe_gemm(const PlanLayouts& layouts, const ComputeType* compute, Gemm& gemm) {
  check_scalars(layouts, compute);
  describe_scales(layouts, gemm);
  const std::string refusal = describe_matrices(layouts, compute, gemm);
  return refusal.empty() ? scale_refusal(layouts, gemm) : refusal;
}

}  // namespace ltmatmul::ops
