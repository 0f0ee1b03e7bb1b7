#include "ops/core/scales.h"

#include <ATen/OpMathType.h>
#include <ATen/TensorOperators.h>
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

Tensor spread_scale(const Tensor& scale, int64_t rows, int64_t columns) {
  const Grain grain = grain_of(scale, rows, columns);
  if (grain <= Grain::kRow) return scale;
  const auto repeat = [](const Tensor& blocks, int64_t dim, int64_t size) {
    return blocks.repeat_interleave(kScaleBlock, dim).narrow(dim, 0, size);
  };
  return repeat(grain == Grain::k128x128 ? repeat(scale, -2, rows) : scale, -1, columns);
}

Tensor stock_scale_for(const Tensor& matrix, Grain grain, ScalarType fp8) {
  const int64_t rows = matrix.size(0);
  const int64_t columns = matrix.size(1);
  const at::SymDimVector sizes = scale_sizes(grain, rows, columns);
  const Tensor magnitudes = matrix.abs().to(at::kFloat);
  Tensor largest;
  if (matrix.numel() == 0) {
    largest = magnitudes.new_zeros_symint(sizes);
  } else if (grain <= Grain::kRow) {
    largest = grain == Grain::kRow ? magnitudes.amax(1, true) : magnitudes.amax().unsqueeze(0);
  } else {
    const int64_t height = grain == Grain::k1x128 ? 1 : kScaleBlock;
    largest =
        at::constant_pad_nd(magnitudes, {0, -columns & (kScaleBlock - 1), 0, -rows & (height - 1)})
            .unflatten(1, {-1, kScaleBlock})
            .unflatten(0, {-1, height})
            .amax({1, 3});
  }
  return (largest / largest_finite(fp8)).clamp_min(std::numeric_limits<float>::min());
}

Tensor stock_to_fp8(const Tensor& values, const Tensor& scale, ScalarType fp8) {
  const Tensor scaled = values.to(at::kFloat) / scale;
  return scaled.clamp(-largest_finite(fp8), largest_finite(fp8))
      .masked_fill_(scaled.isinf(), std::numeric_limits<float>::quiet_NaN())
      .to(fp8);
}

Tensor stock_dequantize(const Tensor& data, const Tensor& scale, ScalarType dtype) {
  const ScalarType wide = at::toOpMathType(dtype);
  return (data.to(wide) * spread_scale(scale, data.size(-2), data.size(-1)).to(wide))
      .to(dtype)
      .contiguous();
}

}  // namespace ltmatmul::ops
