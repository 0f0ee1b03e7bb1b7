#include "ops/core/scales.h"

#include <ATen/OpMathType.h>
#include <ATen/TensorOperators.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/constant_pad_nd.h>

#include <limits>

#include "ops/core/checks.h"

namespace ltmatmul::ops {

at::SymDimVector scale_sizes(Grain grain, const c10::SymInt& rows, const c10::SymInt& columns) {
  if (grain == Grain::kTensor) return {1};
  if (grain == Grain::kRow) return {rows, 1};
  return {grain == Grain::k1x128 ? rows : blocks_in(rows), blocks_in(columns)};
}

Grain grain_of(const Tensor& scale, const c10::SymInt& rows, const c10::SymInt& columns) {
  if (scale.dim() < 2) return scale.sym_numel() == 1 ? Grain::kTensor : Grain::kNone;
  const c10::SymIntArrayRef sizes = scale.sym_sizes().slice(scale.dim() - 2);
  // Where two layouts have one shape they also have one meaning.
  for (const Grain grain : {Grain::kRow, Grain::k1x128, Grain::k128x128}) {
    if (sizes == c10::SymIntArrayRef(scale_sizes(grain, rows, columns))) return grain;
  }
  return sizes[0] == 1 && sizes[1] == 1 ? Grain::kTensor : Grain::kNone;
}

Tensor checked_scale(const char* name, const Tensor& scale, const Tensor& operand) {
  if (!scale.defined()) {
    TORCH_CHECK(!is_fp8(operand.scalar_type()), "an FP8 operand needs its ", name,
                ", but got None for ", describe(operand));
    return scale;
  }
  check_same_device(name, scale, "its operand", operand);
  TORCH_CHECK(is_served(scale.scalar_type()), name, " must be floating point, but got ",
              describe(scale));
  const c10::SymInt rows = rows_of(operand);
  const c10::SymInt columns = operand.sym_size(-1);
  Tensor natural = scale.scalar_type() == at::kFloat ? scale : scale.to(at::kFloat);
  if (natural.dim() == 0) natural = natural.unsqueeze(0);
  if (natural.dim() > 2) natural = as_rows(natural);
  if (natural.dim() == 1 && natural.sym_size(0) != 1)
    natural = natural.unsqueeze(operand.dim() == 1 ? 0 : 1);
  TORCH_CHECK(grain_of(natural, rows, columns) != Grain::kNone, name, " for ", describe(operand),
              " must have one element or be [", rows, ", 1], [", rows, ", ", blocks_in(columns),
              "] or [", blocks_in(rows), ", ", blocks_in(columns), "], but got ", describe(scale));
  return natural;
}

Tensor spread_scale(const Tensor& scale, const Tensor& matrix) {
  if (scale.dim() < 2) return scale;
  const auto repeated = [&](const Tensor& blocks, int64_t dim) {
    const Tensor index = at::arange(matrix.sym_size(dim), matrix.options().dtype(at::kLong));
    return blocks.index_select(blocks.dim() + dim, index.div(kScaleBlock, "floor"));
  };
  // Repeating a lone block is harmless, so a trace need not ask whether there is only one.
  const auto known = [](const c10::SymInt& a, const c10::SymInt& b) {
    return TORCH_STATICALLY_KNOWN_TRUE(a.sym_eq(b));
  };
  const c10::SymInt given = scale.sym_size(-2);
  const c10::SymInt rows = matrix.sym_size(-2);
  const bool by_blocks = !known(given, 1) && (known(given, blocks_in(rows)) || given != rows);
  const Tensor of_rows = by_blocks ? repeated(scale, -2) : scale;
  return known(scale.sym_size(-1), 1) ? of_rows : repeated(of_rows, -1);
}

Tensor filled_up(const Tensor& matrix, int64_t height, int64_t width) {
  const c10::SymInt rows = matrix.sym_size(0);
  const c10::SymInt columns = matrix.sym_size(1);
  return at::constant_pad_nd_symint(
      matrix, {0, round_up(columns, width) - columns, 0, round_up(rows, height) - rows});
}

Tensor largest_of(const Tensor& magnitudes) {
  const bool has_elements = magnitudes.sym_size(-1).maybe_as_int().value_or(0) > 0;
  return (has_elements ? magnitudes : at::constant_pad_nd(magnitudes, {0, 1})).amax(-1, true);
}

Tensor saturated(const Tensor& values, const Tensor& scale, ScalarType fp8) {
  const Tensor scaled = values.to(at::kFloat) / scale;
  return scaled.clamp(-largest_finite(fp8), largest_finite(fp8))
      .masked_fill(scaled.isinf(), std::numeric_limits<float>::quiet_NaN());
}

Tensor stock_dequantize(const Tensor& data, const Tensor& scale, ScalarType dtype) {
  const ScalarType wide = at::toOpMathType(dtype);
  return (data.to(wide) * spread_scale(scale, data).to(wide)).to(dtype).contiguous();
}

}  // namespace ltmatmul::ops
