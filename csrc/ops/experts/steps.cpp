// The schemas of the private ops, their meaning in plain ATen, and their shapes.
#include "ops/experts/steps.h"

#include <ATen/TensorOperators.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/constant_pad_nd.h>
#include <ATen/ops/linear.h>
#include <ATen/ops/ones_like.h>
#include <ATen/ops/stack.h>
#include <ATen/ops/where.h>
#include <c10/core/impl/TorchDispatchModeTLS.h>

#include <cmath>

#include "ops/core/activations.h"
#include "ops/core/checks.h"
#include "ops/core/dispatch.h"
#include "ops/core/scales.h"

namespace ltmatmul::ops::experts {
namespace {

bool can_read(const Tensor& offsets) {
  constexpr c10::DispatchKeySet kTraced(
      {c10::DispatchKey::Python, c10::DispatchKey::Functionalize});
  return (offsets.is_cpu() || offsets.is_cuda()) && !offsets.key_set().has_any(kTraced) &&
         !is_transformed(offsets) && c10::impl::TorchDispatchModeTLS::stack_len() == 0;
}

// A group is a slice of the rows. A trace cannot read where it lies, so there it is all the rows,
// with zeros for those of other groups.
class Groups {
 public:
  Groups(const Tensor& offsets, const Tensor& rows) : count_(offsets.size(0)) {
    if (!can_read(offsets)) {
      const Tensor numbers = at::arange(rows.sym_size(0), offsets.options());
      of_rows_ = numbers.unsqueeze(1).ge(offsets).sum(1, true);
      return;
    }
    const Tensor ends = offsets.cpu();
    edges_.push_back(0);
    for (int64_t i = 0; i < count_; ++i) {
      const auto end = ends[i].item<int64_t>();  // torch.func's wrappers have no pointer
      TORCH_CHECK_INDEX(edges_.back() <= end && end <= rows.size(0),
                        "offsets must not fall, and must lie within the ", rows.size(0),
                        " rows, but offsets[", i, "] is ", end, " after ", edges_.back());
      edges_.push_back(end);
    }
  }

  [[nodiscard]] Tensor take(const Tensor& rows, int64_t group) const {
    if (of_rows_.defined()) return rows.masked_fill(of_rows_.ne(group), 0);
    return rows.slice(0, edges_[group], edges_[group + 1]);
  }

  template <typename Function>
  [[nodiscard]] Tensor stacked(Function of_group) const {
    std::vector<Tensor> results(count_);
    for (int64_t i = 0; i < count_; ++i) results[i] = of_group(i);
    return at::stack(results).contiguous();
  }

  // Each group's result in the place of its rows in `zeros`.
  template <typename Function>
  [[nodiscard]] Tensor joined(Tensor zeros, Function of_group) const {
    if (of_rows_.defined()) {
      for (int64_t i = 0; i < count_; ++i) zeros = at::where(of_rows_.eq(i), of_group(i), zeros);
      return zeros.contiguous();
    }
    std::vector<Tensor> results;
    for (int64_t i = 0; i < count_; ++i) {
      if (i == 0 || edges_[i] < edges_[i + 1]) results.push_back(of_group(i));
    }
    results.push_back(zeros.slice(0, edges_.back()));
    return at::cat(results).contiguous();
  }

 private:
  int64_t count_;
  std::vector<int64_t> edges_;
  Tensor of_rows_;
};

Tensor real_weight(const Product& args, int64_t group) {
  Tensor data = args.weight.select(0, group);
  if (!args.scale.defined()) return data;
  Tensor scale = args.scale.select(0, group);
  for (const int64_t dim : {0, 1}) {
    if (scale.sym_size(dim) == 1 || scale.sym_size(dim) == data.sym_size(dim)) continue;
    const Tensor numbers = at::arange(data.sym_size(dim), data.options().dtype(at::kLong));
    scale = scale.index_select(dim, numbers.div(kScaleBlock, "floor"));
  }
  const ScalarType wide = summed_in(args.input);
  return (data.to(wide) * scale.to(wide)).to(args.input.scalar_type());
}

SortedTensors sort_slots(const Tensor& index, c10::SymInt experts) {
  const Tensor given = index.flatten().to(at::kLong);
  const Tensor absent = given.lt(0).logical_or(given.ge(experts));
  const Tensor keys = given.masked_fill(absent, experts);
  const Tensor counts =
      keys.new_zeros_symint({experts + 1}).scatter_add(0, keys, at::ones_like(keys));
  const Tensor numbers = at::arange(keys.sym_size(0), keys.options());
  // With each slot's number in its key, any sort is stable.
  const Tensor slots = (keys * keys.sym_size(0) + numbers).argsort();
  const Tensor in_tail = absent.index_select(0, slots);
  const auto marked = [](const Tensor& values, const Tensor& mask) {
    return values.masked_fill(mask, -1).to(at::kInt);
  };
  return {counts.slice_symint(0, 0, experts).cumsum(0).to(at::kInt),
          marked(slots.div(index.sym_size(1).max(1), "floor"), in_tail), marked(slots, in_tail),
          marked(keys.scatter(0, slots, numbers), absent).view_symint(index.sym_sizes())};
}

Tensor picked(const Tensor& rows, const Tensor& numbers) {
  return at::constant_pad_nd(rows, {0, 0, 1, 0}).index_select(0, numbers.to(at::kLong) + 1);
}

TensorPair halves_of(const Tensor& pre, GateLayout layout) {
  const c10::SymInt width = pre.sym_size(1);
  if (layout == GateLayout::kHalves) {
    return {pre.slice_symint(1, 0, width / 2), pre.slice_symint(1, width / 2, width)};
  }
  return {pre.slice_symint(1, 0, width, 2), pre.slice_symint(1, 1, width, 2)};
}

// The activation's argument, and its factor.
TensorPair limited(const TensorPair& halves, const ExpertGate& gate) {
  auto [first, up] = halves;
  if (std::isfinite(gate.limit)) {
    first = first.clamp(std::nullopt, gate.limit);
    up = up.clamp(-gate.limit, gate.limit);
  }
  return {first, gate.up_offset == 0 ? up : up + gate.up_offset};
}

Tensor gate_gradient(const Tensor& grad, const Tensor& pre, const ExpertGate& gate) {
  if (gate.layout == GateLayout::kNone) return apply_derivative(grad, pre, gate.activation);
  const TensorPair halves = halves_of(pre, gate.layout);
  const auto [first, up] = limited(halves, gate);
  auto [of_first, of_up] = gate_derivatives(grad, first, up, gate.activation, true);
  if (std::isfinite(gate.limit)) {
    of_first = of_first.masked_fill(std::get<0>(halves).gt(gate.limit), 0);
    of_up = of_up.masked_fill(std::get<1>(halves).abs().gt(gate.limit), 0);
  }
  return at::stack({of_first, of_up}, gate.layout == GateLayout::kHalves ? 1 : 2).flatten(1);
}

TensorTriple gate_backward(const Tensor& grad, const Tensor& pre, const Tensor& factors,
                           bool keep_hidden, const ExpertGate& gate) {
  const ScalarType wide = summed_in(pre);
  const Tensor hidden = stock::gate(pre.to(wide), gate);
  const auto rounded = [&](const Tensor& t) { return t.to(pre.scalar_type()).contiguous(); };
  return {rounded(gate_gradient(grad.to(wide) * factors, pre.to(wide), gate)),
          keep_hidden ? rounded(hidden * factors) : Tensor(),
          (grad.to(wide) * hidden).sum(1, true)};
}

Tensor empty_as(const Tensor& like, c10::SymIntArrayRef sizes) {
  return new_empty(like, sizes, like.scalar_type());
}

SortedTensors meta_sort_slots(const Tensor& index, c10::SymInt experts) {
  const auto integers = [&](c10::SymIntArrayRef sizes) {
    return new_empty(index, sizes, at::kInt);
  };
  return {integers({std::move(experts)}), integers({index.sym_numel()}),
          integers({index.sym_numel()}), integers(index.sym_sizes())};
}

Tensor meta_gather_rows(const Tensor& input, const Tensor& sources, const Tensor& /*places*/) {
  return empty_as(input, {sources.sym_size(0), input.sym_size(1)});
}

Tensor meta_combine_rows(const Tensor& rows, const Tensor& /*sources*/, const Tensor& places,
                         const MaybeTensor& /*weights*/) {
  return empty_as(rows, {places.sym_size(0), rows.sym_size(1)});
}

Tensor meta_product(const Product& args) {
  const Tensor& rows = args.sources.defined() ? args.sources : args.input;
  return empty_as(args.input, {rows.sym_size(0), args.weight.sym_size(1)});
}

Tensor meta_outer_products(const Outer& args) {
  return empty_as(args.left,
                  {args.offsets.sym_size(0), args.left.sym_size(1), args.right.sym_size(1)});
}

Tensor meta_group_sums(const Tensor& rows, const Tensor& offsets, const MaybeTensor& /*factors*/) {
  return empty_as(rows, {offsets.sym_size(0), rows.sym_size(1)});
}

Tensor meta_gate(const Tensor& pre, const ExpertGate& gate) {
  return empty_rows(pre, pre.sym_size(1) / gate.parts());
}

TensorTriple meta_gate_backward(const Tensor& grad, const Tensor& pre, const Tensor& factors,
                                bool keep_hidden, const ExpertGate& /*gate*/) {
  return {empty_as(pre, pre.sym_sizes()), keep_hidden ? empty_as(grad, grad.sym_sizes()) : Tensor(),
          empty_as(factors, factors.sym_sizes())};
}

void register_references(torch::Library& m) {
  m.impl("_sort_slots", sort_slots);
  m.impl("_gather_rows", stock::gather_rows);
  m.impl("_combine_rows", stock::combine_rows);
  m.impl("_grouped_product", product_op<stock::product>);
  m.impl("_grouped_outer_products", outer_op<stock::outer_products>);
  m.impl("_group_sums", stock::group_sums);
  m.impl("_expert_gate", gate_op<stock::gate>);
  m.impl("_expert_gate_backward", gate_backward_op<gate_backward>);
}

}  // namespace

ExpertGate GateArguments::parsed() const {
  return {static_cast<Activation>(activation), static_cast<GateLayout>(layout),
          limit.value_or(ExpertGate().limit), up_offset};
}

namespace stock {

Tensor gather_rows(const Tensor& input, const Tensor& sources, const Tensor& /*places*/) {
  return picked(input, sources).contiguous();
}

Tensor combine_rows(const Tensor& rows, const Tensor& /*sources*/, const Tensor& places,
                    const MaybeTensor& weights) {
  const ScalarType wide = summed_in(rows);
  Tensor terms = picked(rows, places.flatten())
                     .reshape_symint({places.sym_size(0), places.sym_size(1), rows.sym_size(1)})
                     .to(wide);
  if (or_undefined(weights).defined()) {
    terms = terms * or_undefined(weights).to(wide).masked_fill(places.lt(0), 0).unsqueeze(2);
  }
  return terms.sum(1).to(rows.scalar_type()).contiguous();
}

Tensor product(const Product& args) {
  const Tensor rows = args.sources.defined() ? picked(args.input, args.sources) : args.input;
  const Groups groups(args.offsets, rows);
  const Tensor zeros = rows.new_zeros_symint({rows.sym_size(0), args.weight.sym_size(1)});
  return groups.joined(zeros, [&](int64_t i) {
    return at::linear(groups.take(rows, i), real_weight(args, i),
                      args.bias.defined() ? MaybeTensor(args.bias.select(0, i)) : std::nullopt);
  });
}

Tensor outer_products(const Outer& args) {
  Tensor left = args.left;
  Tensor right = args.right;
  Tensor& gathered = args.gathers_left ? left : right;
  if (args.sources.defined()) gathered = picked(gathered, args.sources);
  const Groups groups(args.offsets, left);
  return groups.stacked(
      [&](int64_t i) { return groups.take(left, i).t().mm(groups.take(right, i)); });
}

Tensor group_sums(const Tensor& rows, const Tensor& offsets, const MaybeTensor& factors) {
  const Groups groups(offsets, rows);
  const Tensor terms = or_undefined(factors).defined() ? rows * or_undefined(factors) : rows;
  return groups.stacked([&](int64_t i) { return groups.take(terms, i).sum(0); })
      .to(rows.scalar_type());
}

Tensor gate(const Tensor& pre, const ExpertGate& gate) {
  const Tensor wide = pre.to(summed_in(pre));
  if (gate.layout == GateLayout::kNone) {
    return apply_activation(wide, gate.activation)
        .to(pre.scalar_type(), false, /*copy=*/true, at::MemoryFormat::Contiguous);
  }
  const auto [first, up] = limited(halves_of(wide, gate.layout), gate);
  return (apply_activation(first, gate.activation) * up).to(pre.scalar_type()).contiguous();
}

}  // namespace stock

namespace call {

Sorted sort_slots(const Tensor& index, const c10::SymInt& experts) {
  auto [offsets, tokens, slots, places] =
      op_like<experts::sort_slots>("_sort_slots").call(index, experts);
  return {std::move(offsets), std::move(tokens), std::move(slots), std::move(places)};
}

Tensor gather_rows(const Tensor& input, const Tensor& sources, const Tensor& places) {
  return op_like<gather_rows>("_gather_rows").call(input, sources, places);
}

Tensor combine_rows(const Tensor& rows, const Tensor& sources, const Tensor& places,
                    const MaybeTensor& weights) {
  return op_like<combine_rows>("_combine_rows").call(rows, sources, places, weights);
}

Tensor product(const Product& args) {
  return op_like<product_op<product>>("_grouped_product")
      .call(args.input, args.weight, args.offsets, or_nullopt(args.bias), or_nullopt(args.scale),
            or_nullopt(args.sources), or_nullopt(args.places), args.policy);
}

Tensor outer_products(const Outer& args) {
  return op_like<outer_op<outer_products>>("_grouped_outer_products")
      .call(args.left, args.right, args.offsets, args.policy, or_nullopt(args.sources),
            or_nullopt(args.places), args.gathers_left);
}

Tensor group_sums(const Tensor& rows, const Tensor& offsets, const MaybeTensor& factors) {
  return op_like<group_sums>("_group_sums").call(rows, offsets, factors);
}

Tensor gate(const Tensor& pre, const GateArguments& gate) {
  return op_like<gate_op<stock::gate>>("_expert_gate")
      .call(pre, gate.activation, gate.layout, gate.limit, gate.up_offset);
}

TensorTriple gate_backward(const Tensor& grad, const Tensor& pre, const Tensor& factors,
                           bool keep_hidden, const GateArguments& gate) {
  return op_like<gate_backward_op<experts::gate_backward>>("_expert_gate_backward")
      .call(grad, pre, factors, keep_hidden, gate.activation, gate.layout, gate.limit,
            gate.up_offset);
}

}  // namespace call

TORCH_LIBRARY_FRAGMENT(torch_ltmatmul, m) {
  define(m,
         "_sort_slots(Tensor index, SymInt experts) "
         "-> (Tensor offsets, Tensor tokens, Tensor slots, Tensor places)");
  define(m, "_gather_rows(Tensor input, Tensor sources, Tensor places) -> Tensor");
  define(m,
         "_combine_rows(Tensor rows, Tensor sources, Tensor places, Tensor? weights=None) "
         "-> Tensor");
  define(m,
         "_grouped_product(Tensor input, Tensor weight, Tensor offsets, Tensor? bias, "
         "Tensor? scale, Tensor? sources, Tensor? places, int? policy) -> Tensor");
  define(m,
         "_grouped_outer_products(Tensor left, Tensor right, Tensor offsets, int policy, "
         "Tensor? sources=None, Tensor? places=None, bool gathers_left=False) -> Tensor");
  define(m, "_group_sums(Tensor rows, Tensor offsets, Tensor? factors) -> Tensor");
  define(m,
         "_expert_gate(Tensor pre, int activation, int layout, float? limit, float up_offset) "
         "-> Tensor");
  define(m,
         "_expert_gate_backward(Tensor grad, Tensor pre, Tensor factors, bool keep_hidden, "
         "int activation, int layout, float? limit, float up_offset) "
         "-> (Tensor grad_pre, Tensor weighted_hidden, Tensor grad_factors)");
}

TORCH_LIBRARY_IMPL(torch_ltmatmul, CPU, m) { register_references(m); }

TORCH_LIBRARY_IMPL(torch_ltmatmul, Meta, m) {
  m.impl("_sort_slots", meta_sort_slots);
  m.impl("_gather_rows", meta_gather_rows);
  m.impl("_combine_rows", meta_combine_rows);
  m.impl("_grouped_product", product_op<meta_product>);
  m.impl("_grouped_outer_products", outer_op<meta_outer_products>);
  m.impl("_group_sums", meta_group_sums);
  m.impl("_expert_gate", gate_op<meta_gate>);
  m.impl("_expert_gate_backward", gate_backward_op<meta_gate_backward>);
}

LTMATMUL_IMPL_COMPOSED(m, register_references(m))

}  // namespace ltmatmul::ops::experts
