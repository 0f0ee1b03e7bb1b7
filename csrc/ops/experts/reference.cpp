// The schemas of lt_grouped_linear and lt_experts, their checks, and their forward passes.
#include <ATen/TensorOperators.h>
#include <ATen/ops/_unsafe_view.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <limits>

#include "ops/core/activations.h"
#include "ops/core/checks.h"
#include "ops/core/dispatch.h"
#include "ops/core/scales.h"
#include "ops/experts/experts.h"

namespace ltmatmul::ops::experts {
namespace {

// In the order of the enum.
constexpr std::array<std::string_view, 3> kLayoutNames{"halves", "interleaved", "none"};

// Rows are numbered in int32, and a kernel's tile may reach past the last.
constexpr int64_t kMostRows = int64_t{1} << 30;

void check_row_count(const c10::SymInt& rows) {
  TORCH_CHECK(rows.maybe_as_int().value_or(0) <= kMostRows, "experts take at most ", kMostRows,
              " rows in a call, but got ", rows);
}

void check_input(const Tensor& input) {
  TORCH_CHECK(is_served(input.scalar_type()) && input.dim() >= 1,
              "input must be bfloat16, float16, float32 or float64 [..., K], but got ",
              describe(input));
}

struct Names {
  const char *weight, *bias, *scale;
};

Tensor checked_scale(const Names& names, const Stack& layer) {
  const auto& [weight, bias, scale] = layer;
  TORCH_CHECK((weight.scalar_type() == at::kFloat8_e4m3fn) == scale.defined(), names.scale,
              " must be given if and only if ", names.weight, " is float8_e4m3fn, but got ",
              describe(scale), " for ", describe(weight));
  if (!scale.defined()) return scale;
  check_same_device(names.scale, scale, names.weight, weight);
  check_constant(names.scale, scale);
  TORCH_CHECK(!(at::GradMode::is_enabled() && weight.requires_grad()),
              "FP8 experts are frozen, but ", names.weight, ", ", describe(weight),
              ", requires a gradient");
  const auto fits = [&](int64_t dim) {
    const c10::SymInt size = scale.sym_size(dim);
    return size == 1 || size == weight.sym_size(dim) || size == blocks_in(weight.sym_size(dim));
  };
  TORCH_CHECK(is_served(scale.scalar_type()) && scale.dim() == 3 &&
                  scale.sym_size(0) == weight.sym_size(0) && fits(1) && fits(2),
              names.scale, " for ", describe(weight), " must be floating point [",
              weight.sym_size(0), ", 1 or ", blocks_in(weight.sym_size(1)), " or ",
              weight.sym_size(1), ", 1 or ", blocks_in(weight.sym_size(2)), " or ",
              weight.sym_size(2), "], but got ", describe(scale));
  return scale.to(at::kFloat);
}

Stack checked_stack(const Names& names, const Stack& layer, const Tensor& input) {
  const auto& [weight, bias, scale] = layer;
  TORCH_CHECK(weight.dim() == 3 && weight.sym_size(0) > 0, names.weight,
              " must be [E, N, K] with at least one expert, but got ", describe(weight));
  Stack result{weight, bias, checked_scale(names, layer)};
  (scale.defined() ? check_same_device : check_same_kind)(names.weight, weight, "input", input);
  check_same_kind(names.bias, bias, "input", input);
  TORCH_CHECK(!bias.defined() || bias.sym_sizes() == weight.sym_sizes().slice(0, 2), names.bias,
              " [E, N] and ", names.weight, " [E, N, K] do not match: got ", describe(bias),
              " and ", describe(weight));
  return result;
}

Tensor grouped_linear(const GroupedArguments& given) {
  const auto [input, offsets, layer] = checked(given);
  return call::product({input, layer.weight, offsets, layer.bias, layer.scale});
}

Tensor mixture(const Arguments& args) { return shaped_like(args.input, forward(checked(args))); }

}  // namespace

GateArguments parse_gate(std::string_view activation, std::string_view layout,
                         std::optional<double> limit, double up_offset) {
  const auto* const found = std::ranges::find(kLayoutNames, layout);
  TORCH_CHECK_VALUE(found != kLayoutNames.end(),
                    "gate must be one of halves, interleaved, none, but got '", layout, "'");
  TORCH_CHECK_VALUE(limit.value_or(1) > 0, "limit must be positive, but got ", limit.value_or(1));
  TORCH_CHECK_VALUE(std::isfinite(up_offset), "up_offset must be finite, but got ", up_offset);
  TORCH_CHECK_VALUE(layout != "none" || (!limit && up_offset == 0),
                    "limit and up_offset need a gate, but got gate='none' with limit=",
                    limit ? c10::str(*limit) : "None", " and up_offset=", up_offset);
  return {static_cast<int64_t>(parse_activation(activation)), found - kLayoutNames.begin(), limit,
          up_offset};
}

GroupedArguments checked(const GroupedArguments& args) {
  const auto& [input, offsets, layer] = args;
  check_input(input);
  GroupedArguments result{input, offsets,
                          checked_stack({"weight", "bias", "weight_scale"}, layer, input)};
  TORCH_CHECK(input.dim() == 2 && input.sym_size(1) == layer.weight.sym_size(2),
              "input [M, K] and weight [E, N, K] do not match: got ", describe(input), " and ",
              describe(layer.weight));
  TORCH_CHECK(offsets.scalar_type() == at::kInt && offsets.dim() == 1 &&
                  offsets.sym_size(0) == layer.weight.sym_size(0),
              "offsets must be int32 [E] for weight [E, N, K], but got ", describe(offsets),
              " and ", describe(layer.weight));
  check_same_device("offsets", offsets, "input", input);
  check_row_count(input.sym_size(0));
  return result;
}

Arguments checked(const Arguments& args) {
  const auto& [input, index, routing_weights, first, down, gate] = args;
  check_input(input);
  Arguments result = args;
  result.first = checked_stack({"gate_up_weight", "gate_up_bias", "gate_up_scale"}, first, input);
  result.down = checked_stack({"down_weight", "down_bias", "down_scale"}, down, input);
  const int64_t parts = gate.parsed().parts();
  const char* const first_sizes = parts == 2 ? "[E, 2H, K]" : "[E, H, K]";
  TORCH_CHECK(input.sym_size(-1) == first.weight.sym_size(2), "input [..., K] and gate_up_weight ",
              first_sizes, " do not match: got ", describe(input), " and ", describe(first.weight));
  TORCH_CHECK(first.weight.sym_size(0) == down.weight.sym_size(0) &&
                  first.weight.sym_size(1) == parts * down.weight.sym_size(2),
              "gate_up_weight ", first_sizes, " and down_weight [E, N, H] do not match: got ",
              describe(first.weight), " and ", describe(down.weight));
  TORCH_CHECK((index.scalar_type() == at::kLong || index.scalar_type() == at::kInt) &&
                  index.dim() == input.dim() &&
                  index.sym_sizes().equals(with_last_size(input, index.sym_size(-1))),
              "index must be int64 or int32 [..., top] for input [..., K], but got ",
              describe(index), " and ", describe(input));
  TORCH_CHECK(is_served(routing_weights.scalar_type()),
              "routing_weights must be floating point, but got ", describe(routing_weights));
  check_same_sizes("routing_weights", routing_weights, "index", index);
  check_same_device("index", index, "input", input);
  check_same_device("routing_weights", routing_weights, "input", input);
  check_row_count(index.sym_numel());
  if (input.dim() == 2) return result;
  for (Tensor* rows : {&result.input, &result.index, &result.routing_weights})
    *rows = as_rows(*rows);
  return result;
}

Tensor shaped_like(const Tensor& input, const Tensor& rows) {
  if (input.dim() == 2) return rows;
  return at::_unsafe_view_symint(rows, with_last_size(input, rows.sym_size(1)));
}

Tensor forward(const Arguments& args, Kept* kept) {
  const auto& [input, index, routing_weights, first, down, gate] = args;
  const Sorted sorted = call::sort_slots(index, first.weight.sym_size(0));
  Tensor rows = call::product(
      {input, first.weight, sorted.offsets, first.bias, first.scale, sorted.tokens, sorted.places});
  if (kept != nullptr) *kept = {sorted, rows};
  rows = call::gate(rows, gate);
  rows = call::product({rows, down.weight, sorted.offsets, down.bias, down.scale});
  return call::combine_rows(rows, sorted.tokens, sorted.places, routing_weights);
}

Tensor composed_forward(const Arguments& args) {
  const auto& [input, index, routing_weights, first, down, gate] = args;
  const auto [offsets, tokens, slots, places] = call::sort_slots(index, first.weight.sym_size(0));
  const Tensor pre = call::run({call::gather_rows(input, tokens, places), offsets, first});
  const Tensor rows = call::run({stock::gate(pre, gate.parsed()), offsets, down});
  return stock::combine_rows(rows, tokens, places, routing_weights);
}

Tensor call::run(const GroupedArguments& args) {
  return op_like<grouped_linear_op<grouped_linear>>("lt_grouped_linear")
      .call(args.input, args.layer.weight, args.offsets, or_nullopt(args.layer.bias),
            or_nullopt(args.layer.scale));
}

Tensor call::run(const Arguments& args) {
  const auto& [input, index, routing_weights, first, down, gate] = args;
  return op_like<experts_op<mixture>>("lt_experts")
      .call(input, index, routing_weights, first.weight, down.weight,
            name_of(gate.parsed().activation), or_nullopt(first.bias), or_nullopt(down.bias),
            kLayoutNames.at(gate.layout), gate.limit, gate.up_offset, or_nullopt(first.scale),
            or_nullopt(down.scale));
}

TORCH_LIBRARY_FRAGMENT(torch_ltmatmul, m) {
  define(m,
         "lt_grouped_linear(Tensor input, Tensor weight, Tensor offsets, Tensor? bias=None, "
         "Tensor? weight_scale=None) -> Tensor");
  define(m,
         "lt_experts(Tensor input, Tensor index, Tensor routing_weights, Tensor gate_up_weight, "
         "Tensor down_weight, str activation='silu', Tensor? gate_up_bias=None, "
         "Tensor? down_bias=None, str gate='halves', float? limit=None, float up_offset=0.0, "
         "Tensor? gate_up_scale=None, Tensor? down_scale=None) -> Tensor");
}

TORCH_LIBRARY_IMPL(torch_ltmatmul, CompositeExplicitAutograd, m) {
  m.impl("lt_grouped_linear", grouped_linear_op<grouped_linear>);
  m.impl("lt_experts", experts_op<mixture>);
}

}  // namespace ltmatmul::ops::experts
