// One node for both layers, so that the activation's derivative can ride in the second layer's
// input-gradient GEMM.
#include <torch/library.h>

#include "ops/blocks/composed.h"
#include "ops/core/activations.h"
#include "ops/core/autograd.h"
#include "ops/core/dispatch.h"
#include "ops/core/policy.h"
#include "ops/fp8/network.h"

namespace ltmatmul::ops {
namespace {

// Only the epilogue routes need a mask. Our kernel reads ReLU's derivative off its output.
bool wants_relu_mask() {
  const Policy policy = current_policy();
  return policy.forward == Route::kFused || policy.relu_gradient == Route::kDrelu ||
         policy.relu_gradient == Route::kDreluBgrad;
}

}  // namespace

struct MlpFunction : torch::autograd::Function<MlpFunction> {
  static constexpr bool is_traceable = true;

  // The second output is the pre-activation. For ReLU the hidden layer stands in for it: it has the
  // same activation and derivative.
  static variable_list forward(AutogradContext* ctx, const Tensor& input, const Tensor& weight1,
                               const MaybeTensor& /*bias1*/, const Tensor& weight2,
                               const MaybeTensor& /*bias2*/, const MaybeTensor& residual,
                               const Layer& first, const Layer& second,
                               const BlockOptions& options) {
    const at::AutoDispatchBelowADInplaceOrView below_autograd;
    const Activation activation = parse_activation(options.activation);
    const bool relu = activation == Activation::kRelu;
    auto [hidden, aux] =
        relu && !wants_relu_mask()
            ? TensorPair(call::linear(input, first.weight, first.bias, options.activation), {})
            : call::linear_forward(input, first.weight, first.bias, options.activation,
                                   std::nullopt, /*mask=*/relu);
    Tensor out = call::linear(hidden, second.weight, second.bias, "none", residual);

    const Tensor& pre = relu ? hidden : aux;
    Memo::write(ctx, input, {&first, &second}, residual, activation);
    ctx->save_for_backward(
        {only_if(weight1.requires_grad(), input), only_if(input.requires_grad(), first.weight),
         second.weight, pre,
         only_if(weight2.requires_grad() && !relu && !options.recompute, hidden)});
    // Not among the saved tensors: a checkpoint that is recomputed outside the block that forced
    // the route must save the same ones.
    if (relu && aux.defined()) ctx->saved_data["mask"] = aux;
    return {out, pre};
  }

  static variable_list backward(AutogradContext* ctx, const variable_list& grads) {
    const Memo memo(ctx);
    const bool composed = needs_composition(grads);
    const Activation activation = memo.activation();
    const variable_list saved = ctx->get_saved_variables();
    const auto& [input, weight1, weight2, pre, kept_hidden] =
        std::tie(saved[0], saved[1], saved[2], saved[3], saved[4]);
    const auto mask = ctx->saved_data.find("mask");
    const Tensor grad = composed ? grads[0] : grads[0].contiguous();  // it is read three times

    const auto hidden = [&, &pre = pre, &kept_hidden = kept_hidden]() -> Tensor {
      if (!memo.wants_weight(1)) return {};
      if (composed) return apply_activation(pre, activation);
      if (activation == Activation::kRelu) return pre;
      if (kept_hidden.defined()) return kept_hidden;
      const at::AutoDispatchBelowADInplaceOrView below_autograd;
      return call::activate(pre, name_of(activation), std::nullopt);
    };
    const auto [unused, grad_weight2, grad_bias2] =
        layer_backward({.layer = 1, .grad = grad, .input = hidden()}, memo, composed);
    const auto [grad_input, grad_weight1, grad_bias1] = layer_backward(
        {.grad = grad,
         .input = input,
         .weight = only_if(memo.wants_input(), weight1),
         .activation = activation,
         .saved = mask != ctx->saved_data.end() && !composed ? mask->second.toTensor() : pre,
         .next_weight = weight2,
         .grad_saved = grads[1]},
        memo, composed);
    const Tensor grad_residual = only_if(memo.wants_residual(), grad);
    return {grad_input, grad_weight1, grad_bias1, grad_weight2, grad_bias2, grad_residual,
            {},         {},           {}};
  }
};

Tensor tracked_mlp(const Tensor& input, const Layer& first, const Layer& second,
                   const BlockOptions& options) {
  const MaybeTensor residual = or_nullopt(or_undefined(options.residual));
  const auto untracked = [&] {
    const at::AutoDispatchBelowADInplaceOrView below_autograd;
    return call::mlp(input, first.weight, first.bias, second.weight, second.bias,
                     options.activation, residual, options.recompute, options.fp8);
  };
  if (options.fp8) return tracked_fp8(block_network(input, {first, second}, options), untracked);
  const bool ordinary = is_native(input) && is_native(or_undefined(residual)) &&
                        is_ordinary_layer(first.weight, or_undefined(first.bias)) &&
                        is_ordinary_layer(second.weight, or_undefined(second.bias));
  if (ordinary) check_chain("weight1", first.weight, "weight2", second.weight);
  const bool tracks_hidden =
      at::GradMode::is_enabled() && (input.requires_grad() || first.trains());
  const bool tracks_output =
      at::GradMode::is_enabled() && (second.trains() || is_tracked(residual));
  if (ordinary && tracks_hidden && parse_activation(options.activation) != Activation::kNone) {
    return MlpFunction::apply(input, first.trained_weight, first.trained_bias,
                              second.trained_weight, second.trained_bias, residual, first, second,
                              options)[0];
  }
  if (!ordinary || tracks_hidden || tracks_output) {
    return tracked_linear(tracked_linear(input, first, options.activation), second, "none",
                          residual);
  }
  return untracked();
}

namespace {

Tensor mlp(const Tensor& input, const Tensor& weight1, const MaybeTensor& bias1,
           const Tensor& weight2, const MaybeTensor& bias2, std::string_view activation,
           const MaybeTensor& residual, bool recompute, std::optional<std::string_view> fp8) {
  return tracked_mlp(input, {weight1, bias1}, {weight2, bias2},
                     {activation, residual, recompute, fp8});
}

}  // namespace

TORCH_LIBRARY_IMPL(torch_ltmatmul, Autograd, m) { m.impl("lt_mlp", mlp); }

}  // namespace ltmatmul::ops
