// From the FP8 ops' arguments to a checked Network.
#include <algorithm>

#include "ops/blocks/composed.h"
#include "ops/core/activations.h"
#include "ops/core/checks.h"
#include "ops/core/policy.h"
#include "ops/fp8/network.h"

namespace ltmatmul::ops {
namespace {

struct Scaling {
  std::string_view name;
  Grain input, weight;
  ScalarType grad_dtype;
};

constexpr std::array<Scaling, 4> kScalings{{
    {"tensor", Grain::kTensor, Grain::kTensor, at::kFloat8_e4m3fn},
    {"row", Grain::kRow, Grain::kRow, at::kFloat8_e4m3fn},
    {"block", Grain::k1x128, Grain::k128x128, at::kFloat8_e4m3fn},
    {"weight_only", Grain::kNone, Grain::kRow, at::kFloat8_e4m3fn},
}};

bool is_castable(ScalarType dtype) { return is_16_bit(dtype) || dtype == at::kFloat; }

Recipe recipe_for(const Tensor& input, std::string_view scaling, std::string_view activation) {
  const auto* const found = std::ranges::find(kScalings, scaling, &Scaling::name);
  TORCH_CHECK_VALUE(found != kScalings.end(),
                    "scaling must be one of tensor, row, block, weight_only, but got '", scaling,
                    "'");
  const ScalarType dtype = is_fp8(input.scalar_type()) ? at::kBFloat16 : input.scalar_type();
  return {found->input, found->weight,     dtype,
          dtype,        found->grad_dtype, parse_activation(activation)};
}

void check_operand(const char* name, const Tensor& tensor, bool may_be_fp8) {
  const bool known_device = tensor.is_cuda() || tensor.is_cpu() || tensor.is_meta();
  TORCH_CHECK(known_device && !tensor.is_nested() && tensor.layout() == at::kStrided, "for FP8, ",
              name, " must be a dense CPU or CUDA tensor, but got a ",
              tensor.is_nested() ? "nested " : "", tensor.layout(), " one on ", tensor.device());
  TORCH_CHECK(!is_transformed(tensor), "FP8 layers do not run under torch.func or vmap, but ", name,
              ", ", describe(tensor), ", is inside such a transform");
  TORCH_CHECK(is_castable(tensor.scalar_type()) ||
                  (may_be_fp8 && tensor.scalar_type() == at::kFloat8_e4m3fn),
              "for FP8, ", name, " must be bfloat16, float16",
              may_be_fp8 ? ", float32 or float8_e4m3fn" : " or float32", ", but got ",
              describe(tensor));
}

// A float32 parameter is a master copy, which serves any input.
void check_layer(const Network& network, const Layer& layer, const c10::SymInt& k) {
  const Tensor& input = network.input;
  const Tensor& weight = layer.weight;
  const Tensor& bias = or_undefined(layer.bias);
  check_operand("weight", weight, network.layers.size() == 1);
  TORCH_CHECK(weight.dim() == 2 && weight.sym_size(1) == k, "weight [N, K] must have K = ", k,
              ", but got ", describe(weight), " for the input ", describe(input));
  check_bias(bias, weight);
  for (const auto& [name, tensor] : {std::pair{"weight", &weight}, std::pair{"bias", &bias}}) {
    if (!tensor->defined()) continue;
    const ScalarType dtype = tensor->scalar_type();
    const bool fits = dtype == at::kFloat || dtype == network.recipe.out_dtype ||
                      (tensor == &weight && is_fp8(dtype)) ||
                      (is_fp8(input.scalar_type()) && is_16_bit(dtype));
    (fits ? check_same_device : check_same_kind)(name, *tensor, "input", input);
  }
}

void check_network(const Network& network) {
  const Tensor& input = network.input;
  check_operand("input", input, network.layers.size() == 1);
  TORCH_CHECK(input.dim() >= 1, "input must be [..., K], but got ", describe(input));
  for (size_t i = 0; i < network.layers.size(); ++i) {
    check_layer(network, network.layers[i],
                i < network.branches() ? input.sym_size(-1) : network.layers[0].weight.sym_size(0));
  }
  if (network.branches() == 2) {
    check_same_sizes("up_weight", network.layers[1].weight, "gate_weight",
                     network.layers[0].weight);
  }
  const Tensor& residual = network.residual;
  check_same_device("residual", residual, "input", input);
  check_broadcasts("residual", residual,
                   with_last_size(input, network.layers.back().weight.sym_size(0)));
  TORCH_CHECK(!residual.defined() || residual.scalar_type() == network.recipe.out_dtype,
              "residual must have the output's dtype, ", name_of(network.recipe.out_dtype),
              ", but got ", describe(residual));
  TORCH_CHECK(
      !is_on(Switch::kBatchInvariant) || network.recipe.input != Grain::kTensor ||
          network.input_scale.defined(),
      "inside batch_invariant, scaling 'tensor' needs an input_scale: a scale computed from ",
      describe(input), " would make each row depend on the others");
}

}  // namespace

Network linear_network(const Tensor& input, const Layer& layer, const LinearFp8Options& options) {
  Network network{.input = input,
                  .layers = {layer},
                  .residual = or_undefined(options.residual),
                  .input_scale = or_undefined(options.input_scale),
                  .recipe = recipe_for(input, options.scaling, options.activation)};
  Recipe& recipe = network.recipe;
  recipe.out_dtype = options.out_dtype.value_or(recipe.out_dtype);
  recipe.grad_dtype = options.grad_dtype.value_or(recipe.grad_dtype);
  recipe.fast_accum = options.fast_accum.value_or(false);
  TORCH_CHECK_VALUE(!options.out_dtype || is_castable(recipe.out_dtype),
                    "out_dtype must be bfloat16, float16 or float32, but got ",
                    name_of(recipe.out_dtype));
  TORCH_CHECK_VALUE(is_fp8(recipe.grad_dtype),
                    "grad_dtype must be float8_e4m3fn or float8_e5m2, but got ",
                    name_of(recipe.grad_dtype));
  check_network(network);
  network.input_scale = checked_scale("input_scale", network.input_scale, input);
  network.weight_scale =
      checked_scale("weight_scale", or_undefined(options.weight_scale), layer.weight);
  TORCH_CHECK_VALUE(recipe.input != Grain::kNone || !network.input_scale.defined(),
                    "scaling 'weight_only' leaves the input as it is, but got the input_scale ",
                    describe(network.input_scale));
  return network;
}

Network block_network(const Tensor& input, std::initializer_list<Layer> layers,
                      const BlockOptions& options) {
  const std::string_view scaling = options.fp8.value_or("");
  TORCH_CHECK_VALUE(scaling == "tensor" || scaling == "row" || scaling == "block",
                    "fp8 must be None or one of tensor, row, block, but got '", scaling, "'");
  Network network{.input = input,
                  .layers = layers,
                  .residual = or_undefined(options.residual),
                  .recipe = recipe_for(input, scaling, options.activation)};
  network.recipe.recompute = options.recompute;
  check_network(network);
  return network;
}

}  // namespace ltmatmul::ops
