#include <torch/library.h>

#include "ops/core/activations.h"
#include "ops/core/checks.h"
#include "ops/core/dispatch.h"
#include "ops/fp8/network.h"
#include "ops/fp8/steps.h"

namespace ltmatmul::ops {
namespace {

// Up to here, reading FP8 weights against the unquantised input beats casting it for cuBLASLt.
constexpr int64_t kMostRowsToDecode = 32;

Grain given_or(Grain dynamic, const Tensor& scale, const Tensor& operand) {
  return scale.defined() ? grain_of(scale, rows_of(operand), operand.sym_size(-1)) : dynamic;
}

// The weight gradient reads the transposed input in the place of a weight.
CastResult cast_input(const Network& network, bool transposed) {
  const Tensor& input = network.input;
  const Tensor& scale = network.input_scale;
  if (is_fp8(input.scalar_type())) {
    const Tensor rows = as_rows(input);
    if (!transposed) return {.straight = {rows, scale}};
    const Tensor values = dequantize(rows, scale, at::kFloat);
    return {{rows, scale}, cast_fp8(values, {.transposed = network.recipe.weight})[0].transposed};
  }
  const Grain grain = given_or(network.recipe.input, scale, input);
  const Grain across = scale.defined() && grain == Grain::kTensor ? grain : network.recipe.weight;
  return cast_fp8(input, {.straight = grain,
                          .transposed = transposed ? across : Grain::kNone,
                          .straight_scale = scale})[0];
}

Tensor as_dtype(const Tensor& tensor, ScalarType dtype) {
  return !tensor.defined() || tensor.scalar_type() == dtype ? tensor : tensor.to(dtype);
}

Tensor run_weight_only(const Network& network, Quantized weight) {
  const Recipe& recipe = network.recipe;
  const Tensor& input = network.input;
  if (weight.data.sym_size(1) != input.sym_size(-1)) {
    weight.data = weight.data.narrow_symint(1, 0, input.sym_size(-1));
  }
  const ScalarType wide = c10::promoteTypes(input.scalar_type(), recipe.out_dtype);
  Tensor out = weight_only_linear(as_dtype(input, wide), weight.data, weight.scale,
                                  or_nullopt(as_dtype(or_undefined(network.layers[0].bias), wide)));
  if (recipe.activation != Activation::kNone)
    out = call::activate(out, name_of(recipe.activation), std::nullopt);
  return as_dtype(network.residual.defined() ? out.add_(network.residual) : out, recipe.out_dtype);
}

bool leaves_input_unquantized(const Network& network) {
  const Tensor& weight = network.layers[0].weight;
  return network.recipe.input == Grain::kNone ||
         (is_fp8(weight.scalar_type()) && !network.input_scale.defined() &&
          network.recipe.out_dtype == network.input.scalar_type() &&
          can_decode(network.input, {weight, network.weight_scale}, kMostRowsToDecode));
}

Tensor linear_fp8(const Tensor& input, const Tensor& weight, const MaybeTensor& bias,
                  std::string_view activation, const MaybeTensor& residual,
                  const MaybeTensor& weight_scale, const MaybeTensor& input_scale,
                  std::string_view scaling, std::optional<ScalarType> out_dtype,
                  std::optional<ScalarType> grad_dtype, std::optional<bool> fast_accum) {
  return run_forward(linear_network(input, {weight, bias},
                                    {activation, residual, weight_scale, input_scale, scaling,
                                     out_dtype, grad_dtype, fast_accum}));
}

}  // namespace

CastResult cast_weight(const Tensor& weight, const Tensor& scale, const Recipe& recipe,
                       bool for_backward) {
  if (is_fp8(weight.scalar_type())) return {.straight = {weight, scale}};
  const Grain grain = given_or(recipe.weight, scale, weight);
  const bool keeps_scale = for_backward && grain <= Grain::kRow;
  return cast_fp8(weight, {.straight = grain,
                           .transposed = keeps_scale ? grain : Grain::kNone,
                           .transposed_data = false,
                           .straight_scale = scale})[0];
}

CastResult cast_hidden(const Kept& kept, size_t branches, const Recipe& recipe, Grain straight,
                       Grain transposed) {
  const std::array operands{kept[0].pre, kept[1].pre};
  return cast_fp8({operands.data(), branches},
                  {.producer = branches == 1 ? Producer::kActivation : Producer::kGate,
                   .activation = recipe.activation,
                   .straight = straight,
                   .transposed = transposed})[0];
}

Tensor run_forward(const Network& network, Kept* kept) {
  const Recipe& recipe = network.recipe;
  if (leaves_input_unquantized(network)) {
    return run_weight_only(
        network, cast_weight(network.layers[0].weight, network.weight_scale, recipe).straight);
  }
  Kept dropped;
  Kept& saved = kept != nullptr ? *kept : dropped;
  const size_t branches = network.branches();
  const auto trains_weight = [&](size_t i) {
    return kept != nullptr && network.layers[i].trained_weight.requires_grad();
  };
  const bool tracks_input = kept != nullptr && network.input.requires_grad();
  const bool tracks_hidden =
      tracks_input ||
      (kept != nullptr && (network.layers[0].trains() || network.layers[branches - 1].trains()));

  const auto gemm_of = [&](size_t i, const CastResult& input) {
    const Layer& layer = network.layers[i];
    const CastResult weight = cast_weight(layer.weight, network.weight_scale, recipe,
                                          i < branches ? tracks_input : tracks_hidden);
    saved[i].weight_t_scale = weight.transposed.scale;
    if (trains_weight(i)) saved[i].input_t = input.transposed;
    return Fp8Gemm{.a = input.straight,
                   .b = weight.straight,
                   .sizes = with_last_size(network.input, layer.weight.sym_size(0)),
                   .dtype = recipe.out_dtype,
                   .fast_accum = recipe.fast_accum,
                   .bias = as_dtype(or_undefined(layer.bias), recipe.out_dtype)};
  };

  CastResult input = cast_input(network, trains_weight(0) || trains_weight(branches - 1));
  if (network.layers.size() == 1) {
    Fp8Gemm gemm = gemm_of(0, input);
    gemm.residual = network.residual;
    gemm.activation = recipe.activation;
    gemm.keep_pre = tracks_hidden && recipe.activation != Activation::kNone;
    Tensor out;
    std::tie(out, saved[0].pre) = gemm_fp8(gemm);
    return out;
  }
  for (size_t i = 0; i < branches; ++i) saved[i].pre = std::get<0>(gemm_fp8(gemm_of(i, input)));
  const bool keeps_hidden = trains_weight(branches) && !(recipe.recompute && tracks_hidden);
  input = cast_hidden(saved, branches, recipe, recipe.input,
                      keeps_hidden ? recipe.weight : Grain::kNone);
  if (!tracks_hidden) saved[0].pre = saved[1].pre = Tensor();
  Fp8Gemm gemm = gemm_of(branches, input);
  gemm.residual = network.residual;
  return std::get<0>(gemm_fp8(gemm));
}

TORCH_LIBRARY_IMPL(torch_ltmatmul, CompositeExplicitAutograd, m) {
  m.impl("lt_linear_fp8", linear_fp8);
}

// Here the checks see the transform's wrappers, and refuse them.
TORCH_LIBRARY_IMPL(torch_ltmatmul, FuncTorchDynamicLayerFrontMode, m) {
  m.impl("lt_linear_fp8", linear_fp8);
}

}  // namespace ltmatmul::ops
