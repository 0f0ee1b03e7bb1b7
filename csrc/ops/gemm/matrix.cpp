#include "ops/gemm/matrix.h"

#include <ATen/core/DimVector.h>

#include <algorithm>
#include <bit>
#include <limits>
#include <vector>

#include "lt/error.h"

namespace ltmatmul::ops {
namespace {

struct Run {
  int64_t size = 1;
  int64_t stride = 0;
};

// Several dimensions as one, if a single stride walks through them.
std::optional<Run> merge(at::IntArrayRef sizes, at::IntArrayRef strides) {
  Run run;
  bool even = true;
  for (size_t i = sizes.size(); i-- > 0;) {
    if (sizes[i] == 1) continue;
    if (run.size == 1) run.stride = strides[i];
    even = even && strides[i] == run.size * run.stride;
    run.size *= sizes[i];
  }
  return even || run.size == 0 ? std::optional(run) : std::nullopt;
}

// A dimension of size 1 has an arbitrary stride, so its leading dimension is derived.
std::optional<Matrix> lay_out(const Tensor& tensor, Run rows, Run columns, Order order) {
  const auto leading = [&](Run lines, Run along) -> std::optional<int64_t> {
    if (lines.size == 0 || along.size == 0) return along.size;
    if (along.size > 1 && along.stride != 1) return std::nullopt;
    if (lines.size == 1) return along.size;
    // The fast kernels are wrong for lines more than 2 GiB apart, and the others may refuse them.
    const bool far_apart = lines.stride > along.size && lines.stride * tensor.element_size() >
                                                            std::numeric_limits<int32_t>::max();
    return lines.stride >= along.size && !far_apart ? std::optional(lines.stride) : std::nullopt;
  };
  if (const auto ld = leading(rows, columns)) return Matrix{tensor, rows.size, columns.size, *ld};
  if (const auto ld = leading(columns, rows); ld && order == Order::kAny) {
    return Matrix{tensor, rows.size, columns.size, *ld, /*column_major=*/true};
  }
  return std::nullopt;
}

Run dimension(const Tensor& tensor, int64_t index) {
  return {tensor.size(index), tensor.stride(index)};
}

bool starts_aligned(const Matrix& matrix) {
  const auto strides = static_cast<uintptr_t>(matrix.ld | matrix.batch_stride);
  return (reinterpret_cast<uintptr_t>(matrix.data()) | strides * matrix.owner.itemsize()) % 16 == 0;
}

}  // namespace

void* Matrix::data() const {
  // Mutable access would copy a copy-on-write input. Outputs are never such tensors.
  return owner.defined() ? const_cast<void*>(owner.const_data_ptr()) : nullptr;
}

uintptr_t Matrix::address() const {
  return owner.is_meta() ? owner.storage_offset() * owner.itemsize()
                         : reinterpret_cast<uintptr_t>(data());
}

Matrix Matrix::t() const {
  Matrix transposed = *this;
  std::swap(transposed.rows, transposed.columns);
  transposed.column_major = !column_major;
  return transposed;
}

int64_t Matrix::alignment() const {
  if (!owner.defined()) return 16;
  const auto strides = static_cast<uintptr_t>(ld | batch_stride | line_length());
  return int64_t{1} << std::countr_zero(address() | strides * owner.itemsize() | 16U);
}

kernels::Extent Matrix::extent() const {
  switch (dtype()) {
    case at::kHalf:
      return {rows, columns, kernels::Dtype::kHalf};
    case at::kBFloat16:
      return {rows, columns, kernels::Dtype::kBFloat16};
    case at::kFloat:
      return {rows, columns, kernels::Dtype::kFloat};
    case at::kDouble:
      return {rows, columns, kernels::Dtype::kDouble};
    default:
      TORCH_CHECK(false, "our kernels take floating-point tensors, but got ", dtype());
  }
}

Matrix matrix_of(const Tensor& tensor, Order order) {
  if (!tensor.defined()) return {};
  const Run columns = dimension(tensor, -1);
  const size_t leading = tensor.dim() - 1;
  if (const auto rows =
          merge(tensor.sizes().slice(0, leading), tensor.strides().slice(0, leading))) {
    if (auto matrix = lay_out(tensor, *rows, columns, order)) return std::move(*matrix);
  }
  return {tensor.contiguous(), tensor.numel() / std::max<int64_t>(1, columns.size), columns.size,
          columns.size};
}

std::optional<Matrix> view_batch(const Tensor& tensor, at::IntArrayRef batch_sizes, Order order) {
  if (!tensor.defined()) return Matrix();
  std::vector<int64_t> strides(batch_sizes.size(), 0);
  for (int64_t i = 3; i <= tensor.dim(); ++i) {
    if (tensor.size(-i) != 1 && tensor.numel() > 0)
      strides[strides.size() + 2 - i] = tensor.stride(-i);
  }
  const auto batch = merge(batch_sizes, strides);
  auto matrix = lay_out(tensor, dimension(tensor, -2), dimension(tensor, -1), order);
  if (!batch || !matrix) return std::nullopt;
  matrix->batch = batch->size;
  matrix->batch_stride = batch->stride;
  return matrix;
}

Matrix as_batch(const Tensor& tensor, at::IntArrayRef batch_sizes, Order order) {
  if (auto matrix = view_batch(tensor, batch_sizes, order)) return std::move(*matrix);
  at::DimVector sizes(batch_sizes);
  sizes.append({tensor.size(-2), tensor.size(-1)});
  const bool shared = tensor.numel() == tensor.size(-2) * tensor.size(-1);
  auto copy = view_batch((shared ? tensor : tensor.expand(sizes)).contiguous(), batch_sizes, order);
  if (!copy)
    C10_THROW_ERROR(Error,
                    c10::str("cannot lay out ", tensor.sizes(), " in batches of ", batch_sizes));
  return std::move(*copy);
}

Matrix empty_like(const Context& context, const Matrix& like, int64_t rows, int64_t columns) {
  Matrix matrix{{}, rows, columns, 0, like.column_major, like.batch};
  const int64_t stored = like.batch_stride == 0 ? 1 : like.batch;
  matrix.ld = matrix.line_length();
  matrix.batch_stride = stored == 1 ? 0 : rows * columns;
  matrix.owner = context.empty({stored, matrix.lines(), matrix.ld}, like.dtype());
  return matrix;
}

Matrix empty_with_spare_rows(const Context& context, int64_t rows, int64_t padded_rows,
                             int64_t columns, ScalarType dtype) {
  const Tensor tensor = context.empty({padded_rows, columns}, dtype);
  tensor.unsafeGetTensorImpl()->set_sizes_contiguous({rows, columns});
  Matrix matrix = matrix_of(tensor);
  matrix.spare_lines = padded_rows - rows;
  return matrix;
}

void copy_into(const Context& context, const Matrix& target, const Matrix& source) {
  lt::require(kernels::pad_copy({.element_bytes = static_cast<int64_t>(source.owner.itemsize()),
                                 .batch = target.batch_stride == 0 ? 1 : target.batch,
                                 .source = source.as_rows(),
                                 .source_rows = source.lines(),
                                 .source_columns = source.line_length(),
                                 .source_batch_stride = source.batch_stride,
                                 .target = target.data(),
                                 .target_rows = target.lines(),
                                 .target_columns = target.line_length()},
                                context.queue()),
              "the pad-and-copy kernel");
}

bool needs_copy(const Matrix& matrix, int64_t rows, int64_t columns) {
  if (matrix.column_major) std::swap(rows, columns);
  return matrix && (rows < matrix.lines() || rows > matrix.lines() + matrix.spare_lines ||
                    columns > matrix.line_length() + matrix.zeros || !starts_aligned(matrix));
}

Matrix resized(const Context& context, const Matrix& matrix, int64_t rows, int64_t columns) {
  if (!matrix) return matrix;
  if (needs_copy(matrix, rows, columns)) {
    Matrix copy = empty_like(context, matrix, rows, columns);
    copy_into(context, copy, matrix);
    return copy;
  }
  Matrix wider = matrix;
  wider.rows = rows;
  wider.columns = columns;
  wider.zeros = wider.spare_lines = 0;
  return wider;
}

kernels::Scales scales_of(const Tensor& scale, Grain grain) {
  kernels::Scales scales{const_cast<float*>(scale.const_data_ptr<float>())};
  if (grain >= Grain::kRow) scales.row_stride = scale.stride(0);
  if (grain >= Grain::k1x128) scales.block_stride = scale.stride(1);
  if (grain == Grain::k128x128) scales.row_shift = 7;
  return scales;
}

Matrix dequantized(const Context& context, const Matrix& data, const Tensor& scale,
                   ScalarType dtype) {
  Matrix out = matrix_of(context.empty({data.rows, data.columns}, dtype));
  lt::require(kernels::dequantize(
                  {out.extent(), data.as_rows(), data.dtype() == at::kFloat8_e5m2,
                   scales_of(scale, grain_of(scale, data.rows, data.columns)), out.as_rows()},
                  context.queue()),
              "the dequantisation kernel");
  return out;
}

}  // namespace ltmatmul::ops
