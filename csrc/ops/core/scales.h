// FP8 matrices with their scales in the natural layout: [1], [rows, 1], or one for each block.
// A real value is the stored value times its scale. Everything here is plain ATen, without
// in-place ops and on symbolic sizes, so that it can be traced.
#pragma once

#include "common/fp8_types.h"
#include "common/rounding.h"
#include "ops/core/types.h"

namespace ltmatmul::ops {

struct Quantized {
  Tensor data, scale;
};

inline c10::SymInt blocks_in(const c10::SymInt& size) { return ceil_div(size, kScaleBlock); }

inline float largest_finite(ScalarType fp8) { return fp8 == at::kFloat8_e5m2 ? 57344 : 448; }

at::SymDimVector scale_sizes(Grain grain, const c10::SymInt& rows, const c10::SymInt& columns);

// What a scale of this shape covers in a matrix [rows, columns]; kNone if it fits no layout.
Grain grain_of(const Tensor& scale, const c10::SymInt& rows, const c10::SymInt& columns);

inline Grain grain_of(const Quantized& matrix) {
  return grain_of(matrix.scale, matrix.data.sym_size(0), matrix.data.sym_size(1));
}

// A user's scale for `operand [..., K]`, checked, as float32 with one or two dimensions.
// An undefined scale passes for an operand that is not FP8.
Tensor checked_scale(const char* name, const Tensor& scale, const Tensor& operand);

// The scale of each of the matrix's elements, in a shape that broadcasts to it.
Tensor spread_scale(const Tensor& scale, const Tensor& matrix);

// With zeros after the last row and column, up to multiples of `height` and `width`.
Tensor filled_up(const Tensor& matrix, int64_t height, int64_t width);

// The maximum of each row of magnitudes, as a column. That of an empty row is zero.
Tensor largest_of(const Tensor& magnitudes);

// values / scale in float32, within the range of `fp8`. An infinite quotient becomes NaN, so that
// saturation cannot hide it.
Tensor saturated(const Tensor& values, const Tensor& scale, ScalarType fp8);

Tensor stock_dequantize(const Tensor& data, const Tensor& scale, ScalarType dtype);

}  // namespace ltmatmul::ops
