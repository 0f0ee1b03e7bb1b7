// Tensors as the batches of matrices that cuBLASLt and our kernels can read. Unlike a tensor's
// view, a Matrix is made and transposed without going through the dispatcher.
#pragma once

#include "kernels/fp8/fp8_kernels.h"
#include "ops/core/scales.h"
#include "ops/gemm/context.h"

namespace ltmatmul::ops {

struct Matrix {
  Tensor owner;  // starts at the first element; undefined for an absent operand
  int64_t rows = 0, columns = 0;
  int64_t ld = 0;  // between lines: rows, or columns if column_major
  bool column_major = false;
  int64_t batch = 1, batch_stride = 0;
  int64_t zeros = 0;        // elements after the end of each line that are known to be zero
  int64_t spare_lines = 0;  // after the last, with room for a result to be written

  explicit operator bool() const { return owner.defined(); }

  [[nodiscard]] ScalarType dtype() const { return owner.scalar_type(); }
  [[nodiscard]] int64_t line_length() const { return column_major ? rows : columns; }
  [[nodiscard]] int64_t lines() const { return column_major ? columns : rows; }
  [[nodiscard]] void* data() const;
  [[nodiscard]] uintptr_t address() const;  // for a meta tensor, its offset in bytes
  [[nodiscard]] Matrix t() const;

  // The largest power of two, up to 16, that divides each line's address and length in bytes.
  [[nodiscard]] int64_t alignment() const;

  // For our kernels, of a row-major matrix.
  [[nodiscard]] kernels::Rows as_rows() const { return {data(), ld}; }
  [[nodiscard]] kernels::Extent extent() const;
};

enum class Order : uint8_t { kAny, kRowMajor };

// [..., C] as one matrix with the leading dimensions for rows. It is copied only if it must be.
// An undefined tensor gives an absent matrix, here and below.
Matrix matrix_of(const Tensor& tensor, Order order = Order::kAny);

// [..., R, C] as matrices whose batch is broadcast to `batch_sizes`, if that needs no copy.
std::optional<Matrix> view_batch(const Tensor& tensor, at::IntArrayRef batch_sizes, Order order);

// The same, with a copy if one is needed.
Matrix as_batch(const Tensor& tensor, at::IntArrayRef batch_sizes, Order order);

// A contiguous matrix with the dtype, order and batch of `like`.
Matrix empty_like(const Context& context, const Matrix& like, int64_t rows, int64_t columns);

// A row-major result whose storage has room for `padded_rows`, so that padding them costs no copy.
Matrix empty_with_spare_rows(const Context& context, int64_t rows, int64_t padded_rows,
                             int64_t columns, ScalarType dtype);

// Fills a contiguous target of the source's order, cropping the source or padding it with zeros.
void copy_into(const Context& context, const Matrix& target, const Matrix& source);

// Whether `resized` would copy.
bool needs_copy(const Matrix& matrix, int64_t rows, int64_t columns);

// The matrix with an aligned start and other sizes, filled up with zeros.
Matrix resized(const Context& context, const Matrix& matrix, int64_t rows, int64_t columns);

kernels::Scales scales_of(const Tensor& scale, Grain grain);

// A row-major FP8 matrix times its scale, contiguous.
Matrix dequantized(const Context& context, const Matrix& data, const Tensor& scale,
                   ScalarType dtype);

}  // namespace ltmatmul::ops
