// The CUDA kernels of the private ops around the products.
#include "ops/experts/cuda.h"

#include <torch/library.h>

#include "lt/error.h"
#include "ops/core/checks.h"
#include "ops/experts/experts.h"
#include "ops/gemm/matrix.h"

namespace ltmatmul::ops::experts {
namespace {

// Of a contiguous matrix.
kernels::Rows rows_in(const Tensor& matrix) {
  return {data_of(matrix), matrix.defined() ? matrix.size(1) : 0};
}

kernels::Extent extent_of(const Tensor& matrix) {
  return {matrix.size(0), matrix.size(1), dtype_of(matrix)};
}

SortedTensors sort_slots(const Tensor& given, int64_t experts) {
  const Context context(given.device());
  const Tensor index = given.contiguous();
  const SortedTensors sorted{
      context.empty({experts}, at::kInt), context.empty({index.numel()}, at::kInt),
      context.empty({index.numel()}, at::kInt), context.empty(index.sizes(), at::kInt)};
  const auto& [offsets, tokens, slots, places] = sorted;
  lt::require(kernels::sort_slots({.index = data_of(index),
                                   .wide_index = index.scalar_type() == at::kLong,
                                   .count = c10::checked_convert<int>(index.numel(), "slots"),
                                   .top = static_cast<int>(index.size(1)),
                                   .experts = static_cast<int>(experts),
                                   .ends = offsets.mutable_data_ptr<int32_t>(),
                                   .tokens = tokens.mutable_data_ptr<int32_t>(),
                                   .slots = slots.mutable_data_ptr<int32_t>(),
                                   .places = places.mutable_data_ptr<int32_t>()},
                                  context.queue()),
              "the sort by expert");
  return sorted;
}

Tensor combine_rows(const Tensor& given, const Tensor& /*sources*/, const Tensor& places,
                    const MaybeTensor& given_weights) {
  const Context context(given.device());
  const Matrix rows = matrix_of(given, Order::kRowMajor);
  const Tensor numbers = places.contiguous();
  const Tensor& weights = or_undefined(given_weights);
  const bool wide = weights.defined() && weights.scalar_type() != given.scalar_type();
  const Tensor factors = dense(wide ? weights.to(summed_in(given)) : weights);
  Tensor out = context.empty({numbers.size(0), rows.columns}, given.scalar_type());
  lt::require(kernels::combine_rows({.extent = extent_of(out),
                                     .input = rows.as_rows(),
                                     .input_rows = rows.rows,
                                     .places = numbers.const_data_ptr<int32_t>(),
                                     .top = static_cast<int>(numbers.size(1)),
                                     .weights = data_of(factors),
                                     .wide_weights = wide,
                                     .out = rows_in(out)},
                                    context.queue()),
              "the combination of rows");
  return out;
}

Tensor group_sums(const Tensor& given, const Tensor& offsets, const MaybeTensor& factors) {
  const Context context(given.device());
  const Tensor rows = given.contiguous();
  const Tensor ends = offsets.contiguous();
  const Tensor weights = dense(or_undefined(factors));
  Tensor out = context.empty({ends.size(0), rows.size(1)}, rows.scalar_type());
  lt::require(kernels::group_sums({groups_of(ends, rows.size(0)), extent_of(rows), rows_in(rows),
                                   data_of(weights), rows_in(out)},
                                  context.queue()),
              "the sums of groups");
  return out;
}

Tensor gate(const Tensor& given, const ExpertGate& gate) {
  const Context context(given.device());
  const Tensor pre = given.contiguous();
  Tensor hidden = context.empty({pre.size(0), pre.size(1) / gate.parts()}, pre.scalar_type());
  lt::require(kernels::expert_gate({extent_of(hidden), gate, rows_in(pre), rows_in(hidden)},
                                   context.queue()),
              "the experts' gate");
  return hidden;
}

TensorTriple gate_backward(const Tensor& given_grad, const Tensor& given_pre,
                           const Tensor& given_factors, bool keep_hidden, const ExpertGate& gate) {
  const Context context(given_pre.device());
  const Tensor grad = given_grad.contiguous();
  const Tensor pre = given_pre.contiguous();
  const Tensor factors = given_factors.contiguous();
  const auto like = [&](const Tensor& t) { return context.empty(t.sizes(), t.scalar_type()); };
  const TensorTriple results{like(pre), keep_hidden ? like(grad) : Tensor(), like(factors)};
  const auto& [grad_pre, hidden, grad_factors] = results;
  lt::require(kernels::expert_gate_backward(
                  {extent_of(grad), gate, rows_in(pre), rows_in(hidden), rows_in(grad),
                   rows_in(grad_pre), data_of(factors), data_of(grad_factors)},
                  context.queue()),
              "the gradient of the experts' gate");
  return results;
}

// Only here do offsets come from the caller.
Tensor grouped_linear(const GroupedArguments& given) {
  const auto [input, offsets, layer] = checked(given);
  const Context context(input.device());
  const Tensor ends = offsets.contiguous();
  lt::require(kernels::check_groups(groups_of(ends, input.size(0)), context.queue()),
              "the check of offsets");
  return cuda_product({input, layer.weight, ends, layer.bias, layer.scale});
}

}  // namespace

bool is_aligned(const Tensor& tensor) {
  return reinterpret_cast<uintptr_t>(data_of(tensor)) % 16 == 0;
}

Tensor dense(const Tensor& tensor) {
  if (!tensor.defined()) return tensor;
  return is_aligned(tensor) ? tensor.contiguous() : tensor.clone(at::MemoryFormat::Contiguous);
}

void* data_of(const Tensor& tensor) {
  return tensor.defined() ? const_cast<void*>(tensor.const_data_ptr()) : nullptr;
}

kernels::Dtype dtype_of(const Tensor& tensor) { return Matrix{tensor}.extent().dtype; }

kernels::Groups groups_of(const Tensor& offsets, int64_t rows) {
  return {offsets.const_data_ptr<int32_t>(), static_cast<int>(offsets.size(0)),
          c10::checked_convert<int>(rows, "rows")};
}

Tensor cuda_gather_rows(const Tensor& input, const Tensor& sources, const Tensor& places) {
  TORCH_CHECK(places.size(0) == input.size(0) && places.numel() == sources.numel(),
              "input [M, K], sources [M * top] and places [M, top] do not match: got ",
              describe(input), ", ", describe(sources), " and ", describe(places));
  const Context context(input.device());
  const Matrix tokens = matrix_of(input, Order::kRowMajor);
  const Tensor from = sources.contiguous();
  const Tensor to = places.contiguous();
  Tensor out = context.empty({from.numel(), tokens.columns}, input.scalar_type());
  lt::require(kernels::gather_rows(
                  {tokens.extent(), tokens.as_rows(), from.const_data_ptr<int32_t>(),
                   to.const_data_ptr<int32_t>(), static_cast<int>(to.size(1)), rows_in(out)},
                  context.queue()),
              "the gather of rows");
  return out;
}

TORCH_LIBRARY_IMPL(torch_ltmatmul, CUDA, m) {
  m.impl("lt_grouped_linear", grouped_linear_op<grouped_linear>);
  m.impl("_sort_slots", sort_slots);
  m.impl("_gather_rows", cuda_gather_rows);
  m.impl("_combine_rows", combine_rows);
  m.impl("_grouped_product", product_op<cuda_product>);
  m.impl("_grouped_outer_products", outer_op<cuda_outer_products>);
  m.impl("_group_sums", group_sums);
  m.impl("_expert_gate", gate_op<gate>);
  m.impl("_expert_gate_backward", gate_backward_op<gate_backward>);
}

}  // namespace ltmatmul::ops::experts
