// The schemas of the adapted layer and block, their checks, and their meaning in other ops.
#include <ATen/TensorOperators.h>
#include <ATen/ops/dropout.h>
#include <ATen/ops/ones_like.h>
#include <ATen/ops/randint.h>

#include <algorithm>

#include "common/lora.h"
#include "ops/core/activations.h"
#include "ops/core/checks.h"
#include "ops/core/dispatch.h"
#include "ops/fp8/linear.h"
#include "ops/linear/linear.h"
#include "ops/lora/passes.h"

namespace ltmatmul::ops {
namespace {

constexpr int64_t kRowScaling = 2;
static_assert(kBaseScalings[kRowScaling] == "row");

void check_adapter(const Adapter& adapter, const Tensor& weight) {
  const auto& [a, b, alpha, dropout] = adapter;
  TORCH_CHECK_VALUE(dropout >= 0 && dropout <= 1, "dropout must be between 0 and 1, but got ",
                    dropout);
  if (!a.defined() && !b.defined()) return;
  TORCH_CHECK(a.defined() && b.defined() && a.dim() == 2 && b.dim() == 2 &&
                  a.sym_size(0) == b.sym_size(1) && a.sym_size(1) == weight.sym_size(1) &&
                  b.sym_size(0) == weight.sym_size(0),
              "lora_a [r, K], lora_b [N, r] and weight [N, K] do not match: got ", describe(a),
              ", ", describe(b), " and ", describe(weight));
  TORCH_CHECK(is_served(a.scalar_type()),
              "lora_a must be bfloat16, float16, float32 or float64, but got ", describe(a));
  check_same_kind("lora_b", b, "lora_a", a);
  check_same_device("lora_a", a, "weight", weight);
}

// A scale or an FP8 weight puts a base into FP8, by rows unless it has a scaling.
AdaptedLayer checked(AdaptedLayer layer) {
  const Tensor& weight = layer.weight;
  TORCH_CHECK(weight.defined() && weight.dim() == 2, "weight must be [N, K], but got ",
              describe(weight));
  check_bias(or_undefined(layer.bias), weight);
  check_adapter(layer.adapter, weight);
  if (!layer.adapter) layer.adapter.dropout = 0;
  if (!layer.in_fp8() &&
      (or_undefined(layer.weight_scale).defined() || or_undefined(layer.input_scale).defined() ||
       is_fp8(weight.scalar_type())))
    layer.scaling = kRowScaling;
  return layer;
}

void check_input(const Tensor& input) {
  TORCH_CHECK(is_served(input.scalar_type()),
              "input must be bfloat16, float16, float32 or float64, but got ",
              name_of(input.scalar_type()));
}

void check_widths(const LoraCall& call) {
  const Tensor& first = call.layers[kFirst].weight;
  const Tensor& last = call.layers[kLast].weight;
  check_same_sizes("the up weight", call.layers[kUp].weight, "the gate weight", first);
  if (call.kind != LoraKind::kPacked) {
    check_chain("the first weight", first, "the last weight", last);
    return;
  }
  TORCH_CHECK(first.sym_size(0) == last.sym_size(1) * 2,
              "the first weight [2H, K] and the last weight [N, H] do not match: got ",
              describe(first), " and ", describe(last));
}

bool is_native_layer(const AdaptedLayer& layer) {
  const Tensor& weight = layer.weight;
  const bool is_frozen = weight.defined() && is_fp8(weight.scalar_type());
  return (is_frozen ? !is_transformed(weight) : is_native(weight)) &&
         is_native(or_undefined(layer.bias)) && is_native(layer.adapter.a) &&
         is_native(layer.adapter.b);
}

Tensor composed_layer(const LoraCall& call, LayerSlot slot, const Tensor& input) {
  const AdaptedLayer& layer = call.layers[slot];
  const Adapter& adapter = layer.adapter;
  Tensor out = layer.base(input);
  if (!adapter) return out;
  const ScalarType dtype = call.dtype_of(adapter);
  Tensor kept = as_dtype(input, dtype);
  double scale = adapter.alpha;
  if (adapter.dropout > 0 && call.seed.defined()) {
    kept = kept * call::lora_dropout(at::ones_like(kept), call.mask_of(slot));
    scale = adapter.scale();
  } else if (adapter.dropout > 0) {
    kept = at::dropout(kept, adapter.dropout, /*train=*/true);
  }
  const Tensor low = call::linear(kept, as_dtype(adapter.a, dtype)) * scale;
  return as_dtype(out + call::linear(low, as_dtype(adapter.b, dtype)), out.scalar_type());
}

// NOLINTNEXTLINE(performance-unnecessary-value-param): it is a LoraKernel
Tensor stock_lora(LoraCall call) { return composed_lora(call); }

Tensor untracked_lora(LoraCall call) {
  return prepare(call) ? lora_forward(call) : composed_lora(call);
}

}  // namespace

Tensor AdaptedLayer::base(const Tensor& input, const Tensor& addend) const {
  const MaybeTensor residual = or_nullopt(addend);
  if (!in_fp8()) return call::linear(input, weight, bias, "none", residual);
  return call::linear_fp8({input,
                           {weight, bias},
                           "none",
                           residual,
                           weight_scale,
                           input_scale,
                           kBaseScalings.at(scaling)});
}

LoraCall linear_call(const Tensor& input, const Tensor& weight, const MaybeTensor& bias,
                     const Tensor& lora_a, const Tensor& lora_b, double alpha, double dropout,
                     const MaybeTensor& weight_scale, const MaybeTensor& input_scale,
                     std::optional<std::string_view> scaling) {
  const auto* const found = std::ranges::find(kBaseScalings, scaling.value_or(""));
  TORCH_CHECK_VALUE(found != kBaseScalings.end() && scaling != "",
                    "scaling must be None or one of tensor, row, block, weight_only, but got '",
                    scaling.value_or(""), "'");
  check_input(input);
  LoraCall call{.input = input};
  call.layers[kFirst] = checked({weight,
                                 bias,
                                 weight_scale,
                                 input_scale,
                                 found - kBaseScalings.begin(),
                                 {lora_a, lora_b, alpha, dropout}});
  return call;
}

LoraCall block_call(const Tensor& input, at::TensorList tensors, at::IntArrayRef given,
                    at::ArrayRef<double> alphas, at::ArrayRef<double> dropouts,
                    at::IntArrayRef scalings, std::string_view kind, std::string_view activation,
                    const MaybeTensor& residual, bool gate_first) {
  constexpr std::array<std::string_view, 3> kKinds{"mlp", "gated_mlp", "packed_gated_mlp"};
  const auto* const found = std::ranges::find(kKinds, kind);
  TORCH_CHECK_VALUE(found != kKinds.end(),
                    "op must be one of mlp, gated_mlp, packed_gated_mlp, but got '", kind, "'");
  check_input(input);
  LoraCall call{.kind = static_cast<LoraKind>(found - kKinds.begin() + 1),
                .input = input,
                .residual = or_undefined(residual),
                .activation = parse_activation(activation),
                .gate_first = gate_first};
  const size_t count = call.kind == LoraKind::kGated ? 3 : 2;
  TORCH_CHECK_VALUE(given.size() == count, kind, " has ", count, " layers, but got ", given.size());

  size_t next = 0;
  for (size_t i = 0; i < count; ++i) {
    std::array<Tensor, 6> operands;
    for (size_t bit = 0; bit < operands.size(); ++bit) {
      if ((given[i] >> bit & 1) != 0) operands.at(bit) = tensors.at(next++);
    }
    const auto& [weight, bias, a, b, weight_scale, input_scale] = operands;
    call.layers.at(i + 1 == count ? size_t{kLast} : i) =
        checked({weight,
                 or_nullopt(bias),
                 or_nullopt(weight_scale),
                 or_nullopt(input_scale),
                 scalings.at(i),
                 {a, b, alphas.at(i), dropouts.at(i)}});
  }
  check_widths(call);
  return call;
}

bool prepare(LoraCall& call) {
  const Tensor& input = call.input;
  if (!is_native(input) || !is_native(call.residual) ||
      !std::ranges::all_of(call.layers, is_native_layer))
    return false;
  const Tensor& first = call.layers[kFirst].weight;
  TORCH_CHECK(input.dim() >= 1 && input.sym_size(-1) == first.sym_size(1),
              "input [..., K] and weight [N, K] do not match: got ", describe(input), " and ",
              describe(first));
  bool drops = false;
  for (const AdaptedLayer& layer : call.layers) {
    check_same_device("weight", layer.weight, "input", input);
    drops = drops || layer.adapter.dropout > 0;
  }
  if (call.residual.defined()) {
    check_same_kind("residual", call.residual, "input", input);
    const at::SymDimVector sizes = with_last_size(input, call.layers[kLast].weight.sym_size(0));
    check_broadcasts("residual", call.residual, sizes);
  }
  // PyTorch's own op draws it, which checkpoints, CUDA graphs and compilers know how to replay.
  if (drops) call.seed = at::randint(0, kSeedLimit, {1}, input.options().dtype(at::kLong));
  return true;
}

Tensor composed_lora(const LoraCall& call) {
  Tensor first = composed_layer(call, kFirst, call.input);
  if (call.kind == LoraKind::kLinear) return first;
  Tensor up = call.kind == LoraKind::kGated ? composed_layer(call, kUp, call.input) : Tensor();
  if (call.kind == LoraKind::kPacked) std::tie(first, up) = gate_and_up(first, {}, call.gate_first);
  const Tensor hidden = apply_activation(first, call.activation);
  const Tensor out = composed_layer(call, kLast, up.defined() ? hidden * up : hidden);
  return call.residual.defined() ? out + call.residual : out;
}

TORCH_LIBRARY_FRAGMENT(torch_ltmatmul, m) {
  define(m,
         "lt_lora_linear(Tensor input, Tensor weight, Tensor? bias, Tensor lora_a, Tensor lora_b, "
         "float alpha=1.0, float dropout=0.0, Tensor? weight_scale=None, Tensor? input_scale=None, "
         "str? scaling=None) -> Tensor");
  define(m,
         "_lora_block(Tensor input, Tensor[] tensors, int[] given, float[] alphas, "
         "float[] dropouts, int[] scalings, str kind, str activation, Tensor? residual, "
         "bool gate_first) -> Tensor");
}

TORCH_LIBRARY_IMPL(torch_ltmatmul, CompositeExplicitAutograd, m) { impl_lora<untracked_lora>(m); }
TORCH_LIBRARY_IMPL(torch_ltmatmul, CompositeImplicitAutogradNestedTensor, m) {
  impl_lora<stock_lora>(m);
}
TORCH_LIBRARY_IMPL(torch_ltmatmul, FuncTorchDynamicLayerFrontMode, m) { impl_lora<stock_lora>(m); }
TORCH_LIBRARY_IMPL(torch_ltmatmul, Batched, m) { impl_lora<stock_lora>(m); }

}  // namespace ltmatmul::ops
