#include <ATen/TensorOperators.h>
#include <torch/library.h>

#include "ops/blocks/composed.h"
#include "ops/core/activations.h"
#include "ops/core/autograd.h"
#include "ops/core/dispatch.h"
#include "ops/fp8/network.h"

namespace ltmatmul::ops {
namespace {

enum LayerIndex : uint8_t { kGate, kUp, kDown };

// activation(gate) * up, for the down projection's weight gradient.
Tensor product_again(const Tensor& gate, const Tensor& up, Activation activation, bool composed) {
  if (composed) return apply_activation(gate, activation) * up;
  const at::AutoDispatchBelowADInplaceOrView below_autograd;
  return call::activate(gate, name_of(activation), up);
}

TensorPair product_backward(const Tensor& grad, const Tensor& gate, const Tensor& up,
                            Activation activation, bool composed) {
  if (!grad.defined()) return {};
  if (composed) return gate_derivatives(grad, gate, up, activation);
  const at::AutoDispatchBelowADInplaceOrView below_autograd;
  return call::gate_backward(grad, gate, up, name_of(activation));
}

}  // namespace

struct GatedMlpFunction : torch::autograd::Function<GatedMlpFunction> {
  static constexpr bool is_traceable = true;

  static variable_list forward(AutogradContext* ctx, const Tensor& input, const Tensor& gate_weight,
                               const MaybeTensor& /*gate_bias*/, const Tensor& up_weight,
                               const MaybeTensor& /*up_bias*/, const Tensor& down_weight,
                               const MaybeTensor& /*down_bias*/, const MaybeTensor& residual,
                               const std::array<const Layer*, 3>& layers,
                               const BlockOptions& options) {
    const at::AutoDispatchBelowADInplaceOrView below_autograd;
    const Activation activation = parse_activation(options.activation);
    const Tensor gate = call::linear(input, layers[kGate]->weight, layers[kGate]->bias);
    const Tensor up = call::linear(input, layers[kUp]->weight, layers[kUp]->bias);
    const Tensor product = call::activate(gate, options.activation, up);
    const Tensor out =
        call::linear(product, layers[kDown]->weight, layers[kDown]->bias, "none", residual);

    Memo::write(ctx, input, {layers[kGate], layers[kUp], layers[kDown]}, residual, activation);
    ctx->save_for_backward(
        {only_if(gate_weight.requires_grad() || up_weight.requires_grad(), input),
         only_if(input.requires_grad(), layers[kGate]->weight),
         only_if(input.requires_grad(), layers[kUp]->weight), layers[kDown]->weight, gate, up,
         only_if(down_weight.requires_grad() && !options.recompute, product)});
    return {out, gate, up};
  }

  static variable_list backward(AutogradContext* ctx, const variable_list& grads) {
    const Memo memo(ctx);
    const bool composed = needs_composition(grads);
    const variable_list saved = ctx->get_saved_variables();
    const auto& [input, gate_weight, up_weight, down_weight, gate, up, kept_product] =
        std::tie(saved[0], saved[1], saved[2], saved[3], saved[4], saved[5], saved[6]);

    // Hidden-sized tensors are dropped as soon as they have been used.
    Tensor product = kept_product;
    if (memo.wants_weight(kDown) && (composed || !product.defined())) {
      product = product_again(gate, up, memo.activation(), composed);
    }
    auto [grad_product, grad_down_weight, grad_down_bias] =
        layer_backward({.layer = kDown, .grad = grads[0], .input = product, .weight = down_weight},
                       memo, composed);
    product.reset();
    auto [grad_gate, grad_up] =
        product_backward(grad_product, gate, up, memo.activation(), composed);
    grad_product.reset();

    const auto [through_gate, grad_gate_weight, grad_gate_bias] =
        layer_backward({.layer = kGate,
                        .grad = std::move(grad_gate),
                        .input = input,
                        .weight = only_if(memo.wants_input(), gate_weight),
                        .grad_saved = grads[1]},
                       memo, composed);
    const auto [grad_input, grad_up_weight, grad_up_bias] =
        layer_backward({.layer = kUp,
                        .grad = std::move(grad_up),
                        .input = input,
                        .weight = only_if(memo.wants_input(), up_weight),
                        .addend = through_gate,
                        .grad_saved = grads[2]},
                       memo, composed);
    const Tensor grad_residual = only_if(memo.wants_residual(), grads[0]);
    return {grad_input,
            grad_gate_weight,
            grad_gate_bias,
            grad_up_weight,
            grad_up_bias,
            grad_down_weight,
            grad_down_bias,
            grad_residual,
            {},
            {}};
  }
};

Tensor tracked_gated_mlp(const Tensor& input, const Layer& gate, const Layer& up, const Layer& down,
                         const BlockOptions& options) {
  check_same_sizes("up_weight", up.weight, "gate_weight", gate.weight);
  const MaybeTensor residual = or_nullopt(or_undefined(options.residual));
  const auto untracked = [&] {
    const at::AutoDispatchBelowADInplaceOrView below_autograd;
    return call::gated_mlp(input, gate.weight, up.weight, down.weight, options.activation, residual,
                           gate.bias, up.bias, down.bias, options.recompute, options.fp8);
  };
  if (options.fp8) return tracked_fp8(block_network(input, {gate, up, down}, options), untracked);
  const std::array layers{&gate, &up, &down};
  const bool ordinary = is_native(input) && is_native(or_undefined(residual)) &&
                        std::ranges::all_of(layers, [](const Layer* layer) {
                          return is_ordinary_layer(layer->weight, or_undefined(layer->bias));
                        });
  if (ordinary) check_chain("gate_weight", gate.weight, "down_weight", down.weight);
  const bool tracks_hidden =
      at::GradMode::is_enabled() && (input.requires_grad() || gate.trains() || up.trains());
  const bool tracks_output = at::GradMode::is_enabled() && (down.trains() || is_tracked(residual));
  if (ordinary && tracks_hidden) {
    return GatedMlpFunction::apply(input, gate.trained_weight, gate.trained_bias, up.trained_weight,
                                   up.trained_bias, down.trained_weight, down.trained_bias,
                                   residual, layers, options)[0];
  }
  if (!ordinary || tracks_output) {
    const Tensor product =
        tracked_linear(input, gate, options.activation) * tracked_linear(input, up, "none");
    return tracked_linear(product, down, "none", residual);
  }
  return untracked();
}

namespace {

Tensor gated_mlp(const Tensor& input, const Tensor& gate_weight, const Tensor& up_weight,
                 const Tensor& down_weight, std::string_view activation,
                 const MaybeTensor& residual, const MaybeTensor& gate_bias,
                 const MaybeTensor& up_bias, const MaybeTensor& down_bias, bool recompute,
                 std::optional<std::string_view> fp8) {
  return tracked_gated_mlp(input, {gate_weight, gate_bias}, {up_weight, up_bias},
                           {down_weight, down_bias}, {activation, residual, recompute, fp8});
}

}  // namespace

TORCH_LIBRARY_IMPL(torch_ltmatmul, Autograd, m) { m.impl("lt_gated_mlp", gated_mlp); }

}  // namespace ltmatmul::ops
