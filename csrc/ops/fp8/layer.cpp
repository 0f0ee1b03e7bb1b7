#include "ops/fp8/layer.h"

#include <algorithm>
#include <bit>

#include "ops/core/activations.h"
#include "ops/core/checks.h"
#include "ops/core/policy.h"

namespace ltmatmul::ops {
namespace {

struct Scaling {
  std::string_view name;
  Grain input, weight;
};

constexpr std::array<Scaling, 4> kScalings{{
    {"tensor", Grain::kTensor, Grain::kTensor},
    {"row", Grain::kRow, Grain::kRow},
    {"block", Grain::k1x128, Grain::k128x128},
    {"weight_only", Grain::kNone, Grain::kRow},
}};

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

// The tensors of a KeptLayer, in the order in which they are saved.
std::array<Tensor*, 5> tensors_of(KeptLayer& kept) {
  return {&kept.weight, &kept.input_t.data, &kept.input_t.scale, &kept.weight_t_scale, &kept.pre};
}

}  // namespace

Fp8Settings settings_for(const Tensor& input, std::string_view scaling,
                         std::string_view activation) {
  const auto* const found = std::ranges::find(kScalings, scaling, &Scaling::name);
  TORCH_CHECK_VALUE(found != kScalings.end(),
                    "scaling must be one of tensor, row, block, weight_only, but got '", scaling,
                    "'");
  const ScalarType dtype = is_fp8(input.scalar_type()) ? at::kBFloat16 : input.scalar_type();
  return {found->input, found->weight,      dtype,
          dtype,        at::kFloat8_e4m3fn, parse_activation(activation)};
}

void check_fp8_input(const Tensor& input, bool may_be_fp8) {
  check_operand("input", input, may_be_fp8);
  TORCH_CHECK(input.dim() >= 1, "input must be [..., K], but got ", describe(input));
}

// A float32 parameter is a master copy, which serves any input.
void check_fp8_layer(const Tensor& input, const Layer& layer, const c10::SymInt& k,
                     const Fp8Settings& settings, bool may_be_fp8) {
  const Tensor& weight = layer.weight;
  const Tensor& bias = or_undefined(layer.bias);
  check_operand("weight", weight, may_be_fp8);
  TORCH_CHECK(weight.dim() == 2 && weight.sym_size(1) == k, "weight [N, K] must have K = ", k,
              ", but got ", describe(weight), " for the input ", describe(input));
  check_bias(bias, weight);
  for (const auto& [name, tensor] : {std::pair{"weight", &weight}, std::pair{"bias", &bias}}) {
    if (!tensor->defined()) continue;
    const ScalarType dtype = tensor->scalar_type();
    const bool fits = dtype == at::kFloat || dtype == settings.out_dtype ||
                      (tensor == &weight && is_fp8(dtype)) ||
                      (is_fp8(input.scalar_type()) && is_16_bit(dtype));
    (fits ? check_same_device : check_same_kind)(name, *tensor, "input", input);
  }
}

void check_fp8_output(const Tensor& input, const Layer& last, const Tensor& residual,
                      const Fp8Settings& settings, bool has_input_scale) {
  check_same_device("residual", residual, "input", input);
  check_broadcasts("residual", residual, with_last_size(input, last.weight.sym_size(0)));
  TORCH_CHECK(!residual.defined() || residual.scalar_type() == settings.out_dtype,
              "residual must have the output's dtype, ", name_of(settings.out_dtype), ", but got ",
              describe(residual));
  TORCH_CHECK(
      !is_on(Switch::kBatchInvariant) || settings.input != Grain::kTensor || has_input_scale,
      "inside batch_invariant, scaling 'tensor' needs an input_scale: a scale computed from ",
      describe(input), " would make each row depend on the others");
}

void check_fp8_trainable(const Tensor& input, const Layers& layers, const MaybeTensor& residual) {
  const auto check = [](const Tensor& tensor) {
    if (!tensor.defined()) return;
    TORCH_CHECK(!tensor._fw_grad(0).defined(), "FP8 layers have no forward-mode derivative, but ",
                describe(tensor), " has a tangent");
    TORCH_CHECK(!is_fp8(tensor.scalar_type()) || !needs_tracking(tensor),
                "an FP8 operand cannot be trained, but ", describe(tensor), " requires grad");
  };
  check(input);
  for (const Layer* layer : layers) {
    if (layer == nullptr) continue;
    check(layer->trained_weight);
    check(or_undefined(layer->trained_bias));
  }
  check(or_undefined(residual));
}

Grain given_or(Grain dynamic, const Tensor& scale, const Tensor& operand) {
  return scale.defined() ? grain_of(scale, rows_of(operand), operand.sym_size(-1)) : dynamic;
}

CastResult cast_weight(const Tensor& weight, const Tensor& scale, const Fp8Settings& settings,
                       bool for_backward) {
  if (is_fp8(weight.scalar_type())) return {.straight = {weight, scale}};
  const Grain grain = given_or(settings.weight, scale, weight);
  const bool keeps_scale = for_backward && grain <= Grain::kRow;
  return call::cast_fp8(weight, {.straight = grain,
                                 .transposed = keeps_scale ? grain : Grain::kNone,
                                 .transposed_data = false,
                                 .straight_scale = scale})[0];
}

Quantized stored_weight(const Tensor& weight, const Tensor& scale, const Fp8Settings& settings) {
  Quantized stored = cast_weight(weight, scale, settings).straight;
  const c10::SymInt k = weight.sym_size(1);
  if (stored.data.sym_size(1) != k) stored.data = stored.data.narrow_symint(1, 0, k);
  return stored;
}

Fp8Gemm forward_gemm(const Tensor& like, const CastResult& input, const Layer& layer,
                     const Tensor& weight_scale, const Fp8Settings& settings, KeptLayer* kept,
                     bool passes_back) {
  CastResult weight = cast_weight(layer.weight, weight_scale, settings, passes_back);
  if (kept != nullptr) {
    kept->weight = only_if(passes_back, layer.weight);
    kept->weight_t_scale = std::move(weight.transposed.scale);
    if (layer.trained_weight.requires_grad()) kept->input_t = input.transposed;
  }
  return {.a = input.straight,
          .b = std::move(weight.straight),
          .sizes = with_last_size(like, layer.weight.sym_size(0)),
          .depth = layer.weight.sym_size(1),
          .dtype = settings.out_dtype,
          .fast_accum = settings.fast_accum,
          .bias = as_dtype(or_undefined(layer.bias), settings.out_dtype)};
}

void save_for_fp8_backward(AutogradContext* ctx, const Fp8Settings& settings,
                           std::span<KeptLayer> kept) {
  variable_list saved;
  saved.reserve(kept.size() * tensors_of(kept[0]).size());
  for (KeptLayer& layer : kept) {
    for (Tensor* tensor : tensors_of(layer)) saved.push_back(std::move(*tensor));
  }
  ctx->saved_data["settings"] = std::bit_cast<int64_t>(settings);
  ctx->save_for_backward(std::move(saved));
}

Fp8Backward::Fp8Backward(AutogradContext* ctx, const Tensor& grad_output)
    : memo(ctx),
      settings(std::bit_cast<Fp8Settings>(ctx->saved_data["settings"].toInt())),
      grad_output_(grad_output) {
  TORCH_CHECK(!at::GradMode::is_enabled() && is_native(grad_output),
              "an FP8 layer has no double backward (create_graph=True), and takes no batched or "
              "dual gradients");
  variable_list saved = ctx->get_saved_variables();
  auto next = saved.begin();
  for (KeptLayer& layer : kept) {
    if (next == saved.end()) break;
    for (Tensor* tensor : tensors_of(layer)) *tensor = std::move(*next++);
  }
}

CastResults Fp8Backward::cast(at::TensorList operands, Producer producer, LayerSlot slot,
                              bool to_input) const {
  const LayerSlot second = producer == Producer::kGateBackward ? kUp : slot;
  const bool transposed = memo.wants_weight(slot) || memo.wants_weight(second);
  CastRequest request{producer, settings.activation, settings.grad_dtype,
                      to_input ? settings.input : Grain::kNone,
                      transposed ? settings.input : Grain::kNone};
  if (memo.wants_bias(slot) || memo.wants_bias(second)) {
    request.sums = memo.parameter_dtype() == settings.out_dtype ? settings.out_dtype : at::kFloat;
  }
  return call::cast_fp8(operands, request);
}

CastResult Fp8Backward::cast_derivative(const Tensor& grad) const {
  const bool to_input = memo.wants_input();
  return std::move(
      settings.activation == Activation::kNone
          ? cast({grad}, Producer::kCopy, kFirst, to_input)[0]
          : cast({grad, kept[kFirst].pre}, Producer::kDerivative, kFirst, to_input)[0]);
}

LayerGradients Fp8Backward::through(LayerSlot slot, const CastResult& grad, bool to_input,
                                    const Tensor& addend) const {
  const KeptLayer& layer = kept[slot];
  LayerGradients result{.bias = only_if(memo.wants_bias(slot), grad.sums)};
  if (memo.wants_weight(slot)) {
    result.weight = std::get<0>(
        call::gemm_fp8({.a = grad.transposed,
                        .b = layer.input_t,
                        .sizes = {grad.transposed.data.sym_size(0), layer.input_t.data.sym_size(0)},
                        .depth = rows_of(grad_output_),
                        .dtype = memo.parameter_dtype(),
                        .role = Role::kGradWeight,
                        .policy = memo.policy(),
                        .dequantized_dtype = settings.out_dtype}));
  }
  if (!to_input) return result;
  const c10::SymInt n = layer.weight.sym_size(0);
  const c10::SymInt k = layer.weight.sym_size(1);
  const Tensor& scale = layer.weight_t_scale;
  const Grain grain = scale.defined() ? grain_of(scale, k, n) : settings.weight;
  result.input = std::get<0>(call::gemm_fp8(
      {.a = grad.straight,
       .b = call::cast_fp8(layer.weight, {.transposed = grain, .transposed_scale = scale})[0]
                .transposed,
       .sizes = with_last_size(grad_output_, k),
       .depth = n,
       .dtype = slot == kLast ? settings.out_dtype : settings.input_dtype,
       .role = Role::kGradInput,
       .policy = memo.policy(),
       .residual = addend}));
  return result;
}

}  // namespace ltmatmul::ops
