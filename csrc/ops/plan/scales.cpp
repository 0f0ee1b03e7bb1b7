#include "ops/plan/scales.h"

#include "common/rounding.h"

namespace ltmatmul::ops {
namespace {

struct PackedLayout {
  Grain grain;
  ScalarType dtype;
  std::array<int64_t, 2> sizes;
};

std::array<PackedLayout, 6> packed_layouts(int64_t rows, int64_t k) {
  const auto tiled = [&](int64_t block) {
    return std::array{round_up(rows, 128), round_up(ceil_div(k, block), 4)};
  };
  return {{{Grain::kTensor, at::kFloat, {1, 1}},
           {Grain::kRow, at::kFloat, {rows, 1}},
           {Grain::k1x128, at::kFloat, {ceil_div(k, 128), rows}},
           {Grain::k128x128, at::kFloat, {ceil_div(rows, 128), round_up(ceil_div(k, 128), 4)}},
           {Grain::kMxfp8, at::kFloat8_e8m0fnu, tiled(32)},
           {Grain::kNvfp4, at::kFloat8_e4m3fn, tiled(16)}}};
}

Scale described(const PlanLayouts& layouts, PlanOperand operand, int64_t rows, int64_t k) {
  const Tensor& scale = layouts[operand];
  if (!scale.defined()) return {};
  if (scale.numel() == 1 && scale.scalar_type() == at::kFloat) return {scale, Grain::kTensor};
  const Tensor& out = layouts[kOut];
  const bool batched = scale.dim() == 3 && out.dim() == 3 && scale.size(0) == out.size(0);
  std::string expected;
  for (const auto& [grain, dtype, sizes] : packed_layouts(rows, k)) {
    const Tensor one = batched ? scale.select(0, 0) : scale;
    if (scale.scalar_type() == dtype && one.sizes() == at::IntArrayRef(sizes) &&
        one.is_contiguous())
      return {scale, grain};
    expected += c10::str(name_of(dtype), " ", at::IntArrayRef(sizes), ", ");
  }
  C10_THROW_ERROR(
      Error, c10::str(kPlanOperandNames[operand], " must come from pack_scales: one of ", expected,
                      "contiguous and perhaps with one batch dimension, but got ",
                      name_of(scale.scalar_type()), " ", scale.sizes(), " with strides ",
                      scale.strides()));
}

void check_single(const PlanLayouts& layouts, PlanOperand operand, bool applies, const char* what) {
  const Tensor& tensor = layouts[operand];
  TORCH_CHECK(
      !tensor.defined() || (applies && tensor.numel() == 1 && tensor.scalar_type() == at::kFloat),
      kPlanOperandNames[operand], " must be one float32 element and needs ", what, ", but got ",
      name_of(tensor.scalar_type()), " ", tensor.sizes());
}

}  // namespace

void describe_scales(const PlanLayouts& layouts, Gemm& gemm) {
  const Tensor& a = layouts[kA];
  const bool narrow = a.itemsize() == 1;
  for (const PlanOperand operand : {kAScale, kBScale}) {
    TORCH_CHECK(layouts[operand].defined() == narrow, kPlanOperandNames[operand],
                " must be given for FP8 and FP4 operands and for no others, but a is ",
                name_of(a.scalar_type()));
  }
  const ScalarType out_dtype = layouts[kOut].scalar_type();
  check_single(layouts, kCScale, layouts[kC].defined(), "a c");
  check_single(layouts, kOutScale, is_narrow(out_dtype), "an FP8 or FP4 output");
  check_single(layouts, kAmax, true, "nothing else");

  const int64_t m = a.size(-2);
  const int64_t n = layouts[kB].size(-1);
  const int64_t k = a.size(-1) * values_per_element(a.scalar_type());
  gemm.a_scale = described(layouts, kAScale, m, k);
  gemm.b_scale = described(layouts, kBScale, n, k);
  // The scale of a lone row looks like a tensor's, but both operands must have the row mode.
  if (m == 1 && gemm.a_scale.grain == Grain::kTensor && gemm.b_scale.grain == Grain::kRow) {
    gemm.a_scale.grain = Grain::kRow;
  }
  gemm.out_block_scale = described(layouts, kOutBlockScale, m, n);
  const Tensor& computed = layouts[kOutBlockScale];
  const Grain grain = is_fp4(out_dtype) ? Grain::kNvfp4 : Grain::kMxfp8;
  TORCH_CHECK(computed.defined() ? is_narrow(out_dtype) && gemm.out_block_scale.grain == grain &&
                                       computed.dim() == layouts[kOut].dim()
                                 : !is_fp4(out_dtype),
              "out_block_scale must have the output's batches, and the mxfp8 layout for an FP8 "
              "output or the nvfp4 layout for an FP4 one, but got ",
              describe(computed), " for ", name_of(out_dtype), " ", layouts[kOut].sizes());
  gemm.out_multiplier = layouts[kOutScale];
  gemm.amax = layouts[kAmax];
}

std::string mode_refusal(const Gemm& gemm) {
  const Grain grain = gemm.a_scale.grain;
  if ((grain == Grain::k1x128 || grain == Grain::k128x128) && (gemm.m() | gemm.n()) % 4 != 0) {
    return c10::str("scales for blocks of 128 need M and N in multiples of 4, but got M = ",
                    gemm.m(), " and N = ", gemm.n());
  }
  if (gemm.out_multiplier.defined() && gemm.out_block_scale.grain == Grain::kMxfp8) {
    return "an output with mxfp8 block scales takes no out_scale";
  }
  return "";
}

bool runs_by_batch(const Gemm& gemm) {
  const auto is_shared = [](const Scale& scale) {
    return !scale.values.defined() || scale.values.numel() == 1;
  };
  return gemm.out.batch > 1 && !(is_shared(gemm.a_scale) && is_shared(gemm.b_scale));
}

Gemm batch_of(const Gemm& gemm, int64_t index) {
  Gemm one = gemm;
  for (Matrix* matrix : {&one.a, &one.b, &one.c, &one.out, &one.vector, &one.aux}) {
    if (!*matrix) continue;
    matrix->owner =
        matrix->owner.as_strided({matrix->lines(), matrix->line_length()}, {matrix->ld, 1},
                                 matrix->owner.storage_offset() + index * matrix->batch_stride);
    matrix->batch = 1;
    matrix->batch_stride = 0;
  }
  for (Scale* scale : {&one.a_scale, &one.b_scale, &one.out_block_scale}) {
    if (scale->values.dim() == 3 && scale->values.numel() > 1)
      scale->values = scale->values.select(0, index);
  }
  return one;
}

}  // namespace ltmatmul::ops
