// The kernels that make and read FP8 matrices. A real value is the stored one times its scale.
#pragma once

#include "common/fp8_types.h"
#include "kernels/pointwise/pointwise.h"

namespace ltmatmul::kernels {

// The scale of row r and column c is data[(r >> row_shift) * row_stride + c / 128 * block_stride].
struct Scales {
  float* data = nullptr;
  int64_t row_stride = 0, block_stride = 0;
  int row_shift = 0;
};

// One orientation of a cast's result. Rows are filled up to `rows.ld` with zeros.
struct Fp8Target {
  Grain grain = Grain::kNone;
  bool dynamic = false;  // the scales are computed and written, not read
  Scales scales;
  Rows rows;  // absent if only the scales are wanted
};

struct CastOutput {
  Fp8Target straight, transposed;
  void* sums = nullptr;  // of the columns, before the cast
};

// Reads the operands twice for dynamic tensor and row scales, and otherwise once.
struct Cast {
  Extent extent;  // not double
  Producer producer = Producer::kCopy;
  Activation activation = Activation::kNone;
  Rows x, y, z;
  bool e5m2 = false;
  CastOutput first, second;
  bool wide_sums = false;
  void* scratch = nullptr;  // of cast_scratch_bytes

  [[nodiscard]] constexpr const CastOutput& output(int i) const { return i == 0 ? first : second; }
};
cudaError_t cast_fp8(const Cast& args, const Queue& queue);
size_t cast_scratch_bytes(const Cast& args);

// Producers other than kCopy exist only for aligned 16-bit operands.
bool can_produce(const Cast& args);

struct Dequantize {
  Extent extent;  // with the output's dtype
  Rows data;
  bool e5m2 = false;
  Scales scales;
  Rows out;
};
cudaError_t dequantize(const Dequantize& args, const Queue& queue);

}  // namespace ltmatmul::kernels
