// Training in FP8: all three GEMMs of each layer. Gradients pass straight through the casts.
#include <ATen/TensorOperators.h>
#include <torch/library.h>

#include <bit>

#include "ops/blocks/composed.h"
#include "ops/core/activations.h"
#include "ops/core/autograd.h"
#include "ops/core/checks.h"
#include "ops/core/dispatch.h"
#include "ops/fp8/network.h"
#include "ops/fp8/steps.h"

namespace ltmatmul::ops {
namespace {

constexpr size_t kSavedPerLayer = 5;

// The tensors that get gradients, in the order that Memo expects.
variable_list differentiable_inputs(const Network& network) {
  variable_list inputs{network.input};
  for (const Layer& layer : network.layers) {
    inputs.push_back(layer.trained_weight);
    if (layer.trained_bias) inputs.push_back(*layer.trained_bias);
  }
  if (network.residual.defined()) inputs.push_back(network.residual);
  return inputs;
}

class Backward {
 public:
  explicit Backward(AutogradContext* ctx)
      : memo_(ctx),
        recipe_(std::bit_cast<Recipe>(ctx->saved_data["recipe"].toInt())),
        features_(ctx->saved_data["features"].toSymIntVector()),
        layers_(features_.size()),
        branches_(std::max<size_t>(1, layers_ - 1)) {
    const variable_list saved = ctx->get_saved_variables();
    for (size_t i = 0; i < layers_; ++i) {
      const Tensor* own = &saved[i * kSavedPerLayer];
      weights_[i] = own[0];
      kept_[i] = {{own[1], own[2]}, own[3], own[4]};
    }
  }

  variable_list run(const Tensor& grad_output) {
    // Not before the saved tensors are unpacked: a checkpoint recomputes them with history.
    const at::AutoDispatchBelowADInplaceOrView below_autograd;
    Tensor grad = copied_in_graph(grad_output);
    if (layers_ > 1) {
      const size_t last = layers_ - 1;
      if (memo_.wants_weight(last) && !kept_[last].input_t.data.defined()) {
        kept_[last].input_t =
            cast_hidden(kept_, branches_, recipe_, Grain::kNone, recipe_.weight).transposed;
      }
      const bool goes_on = memo_.wants_input() || wants_parameters(0) || wants_parameters(last - 1);
      grad = step(last, cast({grad}, Producer::kCopy, last, last, goes_on)[0], grad_output, goes_on,
                  {});
    }
    if (memo_.wants_input() || wants_parameters(0) || wants_parameters(branches_ - 1)) {
      const CastResults casts = cast_branches(grad);
      grad.reset();
      for (size_t i = 0; i < branches_; ++i) {
        grads_[0] = step(i, casts[i], grad_output, memo_.wants_input(), grads_[0]);
      }
    }
    grads_[1 + 2 * layers_] = only_if(memo_.wants_residual(), grad_output);
    return memo_.of_given(grads_);
  }

 private:
  [[nodiscard]] bool wants_parameters(size_t i) const {
    return memo_.wants_weight(i) || memo_.wants_bias(i);
  }

  // For the layers `first` and `last`, which are one or the two branches.
  [[nodiscard]] CastResults cast(at::TensorList operands, Producer producer, size_t first,
                                 size_t last, bool straight) const {
    const bool transposed = memo_.wants_weight(first) || memo_.wants_weight(last);
    CastRequest request{producer, recipe_.activation, recipe_.grad_dtype,
                        straight ? recipe_.input : Grain::kNone,
                        transposed ? recipe_.input : Grain::kNone};
    if (memo_.wants_bias(first) || memo_.wants_bias(last)) {
      request.sums = memo_.parameter_dtype() == recipe_.out_dtype ? recipe_.out_dtype : at::kFloat;
    }
    return cast_fp8(operands, request);
  }

  [[nodiscard]] CastResults cast_branches(const Tensor& grad) const {
    const bool straight = memo_.wants_input();
    if (branches_ == 2)
      return cast({grad, kept_[0].pre, kept_[1].pre}, Producer::kGateBackward, 0, 1, straight);
    if (recipe_.activation == Activation::kNone)
      return cast({grad}, Producer::kCopy, 0, 0, straight);
    return cast({grad, kept_[0].pre}, Producer::kDerivative, 0, 0, straight);
  }

  // Sets the layer's own gradients, and returns that of its input plus the addend.
  Tensor step(size_t i, const CastResult& grad, const Tensor& like, bool to_input,
              const Tensor& addend) {
    const auto gemm = [&](const Quantized& a, const Quantized& b, at::SymDimVector sizes,
                          ScalarType dtype, Role role, const Tensor& residual) {
      return std::get<0>(gemm_fp8({.a = a,
                                   .b = b,
                                   .sizes = std::move(sizes),
                                   .dtype = dtype,
                                   .role = role,
                                   .policy = memo_.policy(),
                                   .residual = residual}));
    };
    const c10::SymInt& k = features_[i];
    grads_[2 + 2 * i] = only_if(memo_.wants_bias(i), grad.sums);
    if (memo_.wants_weight(i)) {
      grads_[1 + 2 * i] =
          gemm(grad.transposed, kept_[i].input_t, {grad.transposed.data.sym_size(0), k},
               memo_.parameter_dtype(), Role::kGradWeight, {});
    }
    if (!to_input) return {};
    const Tensor& scale = kept_[i].weight_t_scale;
    const Grain grain =
        scale.defined() ? grain_of(scale, k, weights_[i].sym_size(0)) : recipe_.weight;
    const Quantized weight_t =
        cast_fp8(weights_[i], {.transposed = grain, .transposed_scale = scale})[0].transposed;
    return gemm(grad.straight, weight_t, with_last_size(like, k),
                i < branches_ ? recipe_.input_dtype : recipe_.out_dtype, Role::kGradInput, addend);
  }

  Memo memo_;
  Recipe recipe_;
  std::vector<c10::SymInt> features_;  // of each layer's input
  size_t layers_, branches_;
  std::array<Tensor, 3> weights_;
  Kept kept_;
  Memo::Gradients grads_;
};

}  // namespace

struct Fp8Function : torch::autograd::Function<Fp8Function> {
  static constexpr bool is_traceable = true;

  static Tensor forward(AutogradContext* ctx, at::TensorList /*inputs*/, const Network& network) {
    const at::AutoDispatchBelowADInplaceOrView below_autograd;
    Kept kept;
    Tensor out = run_forward(network, &kept);

    variable_list saved;
    std::vector<c10::SymInt> features;
    c10::SmallVector<const Layer*, 3> layers;
    for (size_t i = 0; i < network.layers.size(); ++i) {
      const Layer& layer = network.layers[i];
      const bool passes_back =
          i < network.branches() ? network.input.requires_grad() : kept[0].pre.defined();
      saved.insert(saved.end(), {only_if(passes_back, layer.weight), kept[i].input_t.data,
                                 kept[i].input_t.scale, kept[i].weight_t_scale, kept[i].pre});
      features.push_back(layer.weight.sym_size(1));
      layers.push_back(&layer);
    }
    Memo::write(ctx, network.input, layers, or_nullopt(network.residual),
                network.recipe.activation);
    ctx->saved_data["recipe"] = std::bit_cast<int64_t>(network.recipe);
    ctx->saved_data["features"] = features;
    ctx->save_for_backward(std::move(saved));
    return out;
  }

  static variable_list backward(AutogradContext* ctx, const variable_list& grads) {
    TORCH_CHECK(!at::GradMode::is_enabled() && is_native(grads[0]),
                "an FP8 layer has no double backward (create_graph=True), and takes no batched or "
                "dual gradients");
    variable_list result =
        grads[0].defined() ? Backward(ctx).run(grads[0]) : Memo(ctx).of_given({});
    result.emplace_back();  // for the network
    return result;
  }
};

// A layer whose backward is 16-bit, on the dequantised weight: one with a frozen FP8 weight, or
// with an unquantised input. It has no activation and no residual.
struct Fp8WeightFunction : torch::autograd::Function<Fp8WeightFunction> {
  static constexpr bool is_traceable = true;

  static Tensor forward(AutogradContext* ctx, const Tensor& input, const Tensor& weight,
                        const MaybeTensor& /*bias*/, const Network& network,
                        c10::function_ref<Tensor()> untracked) {
    const at::AutoDispatchBelowADInplaceOrView below_autograd;
    Tensor out = untracked();
    Memo::write(ctx, input, {network.layers.data()}, std::nullopt, Activation::kNone);
    ctx->saved_data["recipe"] = std::bit_cast<int64_t>(network.recipe);
    ctx->save_for_backward({only_if(weight.requires_grad(), input),
                            only_if(input.requires_grad(), weight),
                            only_if(input.requires_grad(), network.weight_scale)});
    return out;
  }

  static variable_list backward(AutogradContext* ctx, const variable_list& grads) {
    const Memo memo(ctx);
    const variable_list saved = ctx->get_saved_variables();
    const auto recipe = std::bit_cast<Recipe>(ctx->saved_data["recipe"].toInt());
    TORCH_CHECK(!at::GradMode::is_enabled() || !saved[1].requires_grad(),
                "an FP8 layer that trains its weight has no double backward (create_graph=True)");
    Tensor weight;
    if (memo.wants_input()) {
      const at::AutoDispatchBelowADInplaceOrView below_autograd;
      const auto [data, scale] = cast_weight(saved[1], saved[2], recipe).straight;
      weight = dequantize(data, scale, recipe.out_dtype).narrow_symint(1, 0, saved[1].sym_size(1));
    }
    const bool mixed =
        memo.parameter_dtype() != recipe.out_dtype && memo.parameter_dtype() != at::kFloat;
    auto [grad_input, grad_weight, grad_bias] =
        layer_backward({.grad = grads[0],
                        .input = saved[0].defined() ? saved[0].to(recipe.out_dtype) : Tensor(),
                        .weight = weight},
                       memo, mixed || needs_composition(grads));
    return {grad_input, grad_weight, grad_bias, {}, {}};
  }
};

namespace {

// Whether a gradient is wanted. Raises for the derivatives that FP8 does not have.
bool is_tracked(const Network& network) {
  const bool recording = at::GradMode::is_enabled();
  bool tracked = false;
  for (const Tensor& tensor : differentiable_inputs(network)) {
    TORCH_CHECK(!tensor._fw_grad(0).defined(), "FP8 layers have no forward-mode derivative, but ",
                describe(tensor), " has a tangent");
    const bool wanted = recording && tensor.requires_grad();
    TORCH_CHECK(!wanted || !is_fp8(tensor.scalar_type()), "an FP8 operand cannot be trained, but ",
                describe(tensor), " requires grad");
    tracked = tracked || wanted;
  }
  check_constant("input_scale", network.input_scale);
  check_constant("weight_scale", network.weight_scale);
  return tracked;
}

Tensor call_linear_fp8(const Tensor& input, const Layer& layer, const LinearFp8Options& options) {
  const at::AutoDispatchBelowADInplaceOrView below_autograd;
  return call::linear_fp8(input, layer.weight, layer.bias, options.activation, options.residual,
                          options.weight_scale, options.input_scale, options.scaling,
                          options.out_dtype, options.grad_dtype, options.fast_accum);
}

Tensor linear_fp8(const Tensor& input, const Tensor& weight, const MaybeTensor& bias,
                  std::string_view activation, const MaybeTensor& residual,
                  const MaybeTensor& weight_scale, const MaybeTensor& input_scale,
                  std::string_view scaling, std::optional<ScalarType> out_dtype,
                  std::optional<ScalarType> grad_dtype, std::optional<bool> fast_accum) {
  return tracked_linear_fp8(input, {weight, bias},
                            {activation, residual, weight_scale, input_scale, scaling, out_dtype,
                             grad_dtype, fast_accum});
}

}  // namespace

Tensor tracked_fp8(const Network& network, c10::function_ref<Tensor()> untracked) {
  if (!is_tracked(network)) return untracked();
  return Fp8Function::apply(at::TensorList(differentiable_inputs(network)), network);
}

Tensor tracked_linear_fp8(const Tensor& input, const Layer& layer,
                          const LinearFp8Options& options) {
  const Network network = linear_network(input, layer, options);
  if (!is_tracked(network)) return call_linear_fp8(input, layer, options);

  if (is_fp8(layer.weight.scalar_type()) || network.recipe.input == Grain::kNone) {
    LinearFp8Options bare = options;
    bare.activation = "none";
    bare.residual.reset();
    const auto untracked = [&] { return call_linear_fp8(input, layer, bare); };
    const Tensor out =
        apply_activation(Fp8WeightFunction::apply(input, layer.trained_weight, layer.trained_bias,
                                                  network, c10::function_ref<Tensor()>(untracked)),
                         network.recipe.activation);
    return network.residual.defined() ? out + network.residual : out;
  }
  return Fp8Function::apply(at::TensorList(differentiable_inputs(network)), network);
}

TORCH_LIBRARY_IMPL(torch_ltmatmul, Autograd, m) { m.impl("lt_linear_fp8", linear_fp8); }

}  // namespace ltmatmul::ops
