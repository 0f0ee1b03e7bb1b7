// Each op is one allocation and one launch, unless an operand has to be copied first. The weight's
// gradient adds a second launch.
#include <torch/library.h>

#include <algorithm>

#include "kernels/pointwise/norm.h"
#include "lt/error.h"
#include "ops/core/checks.h"
#include "ops/gemm/matrix.h"
#include "ops/norm/norm.h"

namespace ltmatmul::ops {
namespace {

kernels::Dtype dtype_of(const Tensor& tensor) { return Matrix{tensor}.extent().dtype; }

// Mutable access would copy a copy-on-write input. Outputs are never such tensors.
void* data_of(const Tensor& tensor) {
  return tensor.defined() ? const_cast<void*>(tensor.const_data_ptr()) : nullptr;
}

bool has_too_many_rows(const Tensor& tensor) {
  return tensor.numel() / std::max<int64_t>(1, tensor.size(-1)) > kernels::kMostGridRows;
}

Tensor empty_in_order(const Context& context, at::IntArrayRef sizes, at::IntArrayRef order,
                      ScalarType dtype) {
  at::DimVector strides(sizes);
  int64_t stride = 1;
  for (size_t i = order.size(); i-- > 0;) {
    strides[order[i]] = stride;
    stride *= std::max<int64_t>(1, sizes[order[i]]);
  }
  return context.empty_strided(sizes, strides, dtype);
}

// Whether each row is dense and, if that is asked for, starts at a multiple of 16 bytes.
bool is_readable(const Tensor& tensor, bool aligned) {
  const at::IntArrayRef sizes = tensor.sizes();
  const at::IntArrayRef strides = tensor.strides();
  if (sizes.back() > 1 && strides.back() != 1) return false;
  if (!aligned) return true;
  auto bits = reinterpret_cast<uintptr_t>(data_of(tensor));
  for (size_t i = 0; i + 1 < sizes.size(); ++i) {
    if (sizes[i] > 1) bits |= strides[i] * tensor.itemsize();
  }
  return bits % 16 == 0;
}

// The rows of operands that broadcast against the first, as a grid that is walked in `order`.
// It owns the copies of those that the kernels cannot read as they are.
template <size_t kCount>
class Walk {
 public:
  Walk(const Context& context, std::array<Tensor, kCount> operands, at::IntArrayRef order,
       bool aligned)
      : operands_(std::move(operands)) {
    const auto make_dense = [&](Tensor& operand) {
      at::DimVector sizes(operands_[0].sizes());
      sizes.back() = operand.size(-1);
      operand = empty_in_order(context, sizes, order, operand.scalar_type()).copy_(operand);
    };
    for (Tensor& operand : operands_) {
      if (is_readable(operand, aligned)) continue;
      if (operand.sizes() == operands_[0].sizes()) {
        make_dense(operand);
      } else {
        operand = operand.clone(at::MemoryFormat::Contiguous);
      }
    }
    for (size_t i = 0; !merge_levels(order); ++i) make_dense(operands_.at(i));
  }

  [[nodiscard]] const kernels::RowGrid& grid() const { return grid_; }
  [[nodiscard]] const kernels::GridRows& operator[](size_t i) const { return rows_[i]; }

  // A result that is dense in the walk's order.
  [[nodiscard]] kernels::GridRows dense(const Tensor& out) const {
    const int64_t line = grid_.sizes[2] * grid_.columns;
    return {data_of(out), {grid_.sizes[1] * line, line, grid_.columns}};
  }

 private:
  // Joins the dimensions that one stride walks through in every operand. False if too many remain.
  bool merge_levels(at::IntArrayRef order) {
    const Tensor& first = operands_[0];
    grid_ = {.columns = first.size(-1), .dtype = dtype_of(first)};
    for (size_t i = 0; i < kCount; ++i) rows_[i] = {data_of(operands_[i])};
    if (first.numel() == 0) {
      grid_.sizes[0] = 0;
      return true;
    }
    int level = kernels::kLevels;
    for (size_t place = order.size() - 1; place-- > 0;) {
      const int64_t size = first.size(order[place]);
      if (size == 1) continue;
      std::array<int64_t, kCount> strides{};
      bool continues = level < kernels::kLevels;
      for (size_t i = 0; i < kCount; ++i) {
        const int64_t dim = order[place] - (first.dim() - operands_[i].dim());
        strides[i] = dim >= 0 && operands_[i].size(dim) > 1 ? operands_[i].stride(dim) : 0;
        continues = continues && strides[i] == grid_.sizes[level] * rows_[i].strides[level];
      }
      if (!continues) {
        if (--level < 0) return false;
        for (size_t i = 0; i < kCount; ++i) rows_[i].strides[level] = strides[i];
      }
      grid_.sizes[level] *= size;
    }
    return true;
  }

  std::array<Tensor, kCount> operands_;
  kernels::RowGrid grid_;
  std::array<kernels::GridRows, kCount> rows_;
};

// The kernels read factors of the input's dtype, or of the one that they compute in.
Tensor readable_weight(const Tensor& weight, const Tensor& input) {
  if (!weight.defined()) return {};
  const ScalarType dtype = weight.scalar_type();
  if (dtype != input.scalar_type() && dtype != computed_in(input)) {
    return weight.to(computed_in(input));
  }
  return is_readable(weight, true) ? weight : weight.clone(at::MemoryFormat::Contiguous);
}

bool needs_alignment(const Tensor& input) {
  return kernels::rms_norm_needs_alignment(input.size(-1), dtype_of(input));
}

template <size_t kCount>
kernels::RmsNorm norm_of(const Walk<kCount>& walk, const Tensor& weight, double eps, double offset,
                         const Tensor& out) {
  return {.grid = walk.grid(),
          .input = walk[0],
          .weight = data_of(weight),
          .float_weight = weight.defined() && weight.scalar_type() == at::kFloat,
          .eps = eps,
          .offset = offset,
          .out = data_of(out)};
}

Tensor rms_norm(const Tensor& input, const MaybeTensor& weight, double eps, double offset) {
  check_rms_norm(input, or_undefined(weight), eps);
  const at::DimVector order = memory_order(input);
  if (has_too_many_rows(input)) {
    return laid_out(composed::rms_norm(input, weight, eps, offset), order);
  }
  const Context context(input.device());
  const Walk<1> walk(context, {input}, order, needs_alignment(input));
  const Tensor gains = readable_weight(or_undefined(weight), input);
  Tensor out = empty_in_order(context, input.sizes(), order, input.scalar_type());
  lt::require(kernels::rms_norm(norm_of(walk, gains, eps, offset, out), context.queue()),
              "the norm kernel");
  return out;
}

TensorPair rms_norm_backward(const Tensor& grad, const Tensor& input, const MaybeTensor& weight,
                             double eps, double offset, bool input_grad, bool weight_grad) {
  const Tensor& given = or_undefined(weight);
  check_rms_norm(input, given, eps);
  check_alike("grad", grad, "input", input);
  const at::DimVector order = memory_order(input);
  if (has_too_many_rows(input)) {
    const auto [grad_input, grad_weight] =
        composed::rms_norm_backward(grad, input, weight, eps, offset, input_grad, weight_grad);
    return {input_grad ? laid_out(grad_input, order) : Tensor(), grad_weight};
  }
  const Context context(input.device());
  const Walk<2> walk(context, {input, grad}, order, needs_alignment(input));
  const Tensor gains = readable_weight(given, input);
  Tensor grad_input;
  Tensor grad_weight;
  c10::DataPtr scratch;
  if (input_grad) grad_input = empty_in_order(context, input.sizes(), order, input.scalar_type());
  if (weight_grad && given.defined()) {
    grad_weight = context.empty(gains.sizes(), gains.scalar_type());
    scratch = context.scratch(kernels::rms_norm_scratch_bytes(walk.grid(), context.queue()));
  }
  lt::require(kernels::rms_norm_backward({.norm = norm_of(walk, gains, eps, offset, grad_input),
                                          .grad = walk[1],
                                          .grad_weight = data_of(grad_weight),
                                          .scratch = scratch.get()},
                                         context.queue()),
              "the norm's backward kernel");
  if (grad_weight.defined() && grad_weight.scalar_type() != given.scalar_type()) {
    grad_weight = grad_weight.to(given.scalar_type());
  }
  return {std::move(grad_input), std::move(grad_weight)};
}

Tensor run_rotary(const Tensor& input, const Tensor& cos, const Tensor& sin, bool interleaved,
                  at::IntArrayRef order, bool transposed) {
  if (has_too_many_rows(input)) {
    const auto compose = transposed ? composed::rotary_backward : composed::rotary;
    return laid_out(compose(input, cos, sin, interleaved), order);
  }
  const Context context(input.device());
  const bool alike = cos.scalar_type() == input.scalar_type() && sin.dtype() == cos.dtype();
  const ScalarType tables = alike ? input.scalar_type() : computed_in(input);
  const auto cast = [&](const Tensor& table) {
    return table.scalar_type() == tables ? table : table.to(tables);
  };
  const Walk<3> walk(context, {input, cast(cos), cast(sin)}, order, /*aligned=*/false);
  Tensor out = empty_in_order(context, input.sizes(), order, input.scalar_type());
  lt::require(kernels::rotary({.grid = walk.grid(),
                               .input = walk[0],
                               .cos = walk[1],
                               .sin = walk[2],
                               .out = walk.dense(out),
                               .rotated = cos.size(-1),
                               .float_tables = tables == at::kFloat,
                               .interleaved = interleaved,
                               .transposed = transposed},
                              context.queue()),
              "the rotary kernel");
  return out;
}

Tensor rotary(const Tensor& input, const Tensor& cos, const Tensor& sin, bool interleaved) {
  check_rotary(input, cos, sin);
  return run_rotary(input, cos, sin, interleaved, memory_order(input), /*transposed=*/false);
}

Tensor rotary_backward(const Tensor& grad, const Tensor& cos, const Tensor& sin, bool interleaved,
                       at::IntArrayRef order) {
  check_rotary(grad, cos, sin);
  check_order(grad, order);
  return run_rotary(grad, cos, sin, interleaved, order, /*transposed=*/true);
}

}  // namespace

TORCH_LIBRARY_IMPL(torch_ltmatmul, CUDA, m) {
  m.impl("lt_rms_norm", rms_norm);
  m.impl("_rms_norm_backward", rms_norm_backward);
  m.impl("lt_rotary", rotary);
  m.impl("_rotary_backward", rotary_backward);
}

}  // namespace ltmatmul::ops
