#include "ops/linear/autograd.h"

#include <c10/core/impl/TorchDispatchModeTLS.h>

#include "ops/blocks/blocks.h"
#include "ops/core/activations.h"
#include "ops/core/autocast.h"
#include "ops/core/policy.h"
#include "ops/linear/linear.h"

namespace ltmatmul::ops {
namespace {

// Only the epilogue routes need a mask. Our kernel reads ReLU's derivative off its output.
bool wants_relu_mask() {
  const Policy policy = current_policy();
  return policy.forward == Route::kFused || policy.relu_gradient == Route::kDrelu ||
         policy.relu_gradient == Route::kDreluBgrad;
}

// For the last layer's weight gradient.
Tensor gated_again(const Tensor& gate, const Tensor& up, bool gate_first, const Memo& memo,
                   bool composed) {
  const auto [pre, factor] = gate_and_up(gate, up, gate_first);
  if (composed) return apply_activation(pre, memo.activation()) * factor;
  const at::AutoDispatchBelowADInplaceOrView below_autograd;
  return call::activate(pre, name_of(memo.activation()), factor);
}

TensorPair through_gate(const Tensor& grad, const Tensor& down_weight, const Tensor& gate,
                        const Tensor& up, bool gate_first, const Memo& memo, bool composed) {
  if (!grad.defined()) return {};
  if (composed) {
    return gate_derivatives(call::linear(grad, down_weight.t()), gate, up, memo.activation(),
                            gate_first);
  }
  const at::AutoDispatchBelowADInplaceOrView below_autograd;
  return call::gated_backward(grad, down_weight, gate, or_nullopt(up), name_of(memo.activation()),
                              memo.policy(), gate_first);
}

}  // namespace

// A block is one node, so that the activation's derivative can ride in the last layer's
// input-gradient GEMM.
struct MlpFunction : torch::autograd::Function<MlpFunction> {
  static constexpr bool is_traceable = true;

  // The second output is the pre-activation. For ReLU the hidden layer stands in for it: it has the
  // same activation and derivative.
  static variable_list forward(AutogradContext* ctx, const Tensor& input, const Tensor& weight1,
                               const MaybeTensor& /*bias1*/, const Tensor& weight2,
                               const MaybeTensor& /*bias2*/, const MaybeTensor& residual,
                               const Block& block) {
    const Layer& first = block.first;
    const Layer& second = block.last;
    const at::AutoDispatchBelowADInplaceOrView below_autograd;
    const Activation activation = parse_activation(block.activation);
    const bool relu = activation == Activation::kRelu;
    auto [hidden, aux] =
        relu && !wants_relu_mask()
            ? TensorPair(call::linear(input, first.weight, first.bias, block.activation), {})
            : call::linear_forward(input, first.weight, first.bias, block.activation, std::nullopt,
                                   /*mask=*/relu);
    Tensor out = call::linear(hidden, second.weight, second.bias, "none", residual);

    const Tensor& pre = relu ? hidden : aux;
    Memo::write(ctx, input, block.layers(), residual, activation);
    ctx->save_for_backward({only_if(weight1.requires_grad(), input),
                            only_if(input.requires_grad(), first.weight), second.weight, pre,
                            only_if(weight2.requires_grad() && !relu && !block.recompute, hidden)});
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
      if (!memo.wants_weight(kLast)) return {};
      if (composed) return apply_activation(pre, activation);
      if (activation == Activation::kRelu) return pre;
      if (kept_hidden.defined()) return kept_hidden;
      const at::AutoDispatchBelowADInplaceOrView below_autograd;
      return call::activate(pre, name_of(activation), std::nullopt);
    };
    const auto [unused, grad_weight2, grad_bias2] =
        layer_backward({.layer = kLast, .grad = grad, .input = hidden()}, memo, composed);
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
    return {grad_input, grad_weight1, grad_bias1, grad_weight2, grad_bias2, grad_residual, {}};
  }
};

// In a packed block the gate layer is both, and all that belongs to the up layer is undefined.
struct GatedMlpFunction : torch::autograd::Function<GatedMlpFunction> {
  static constexpr bool is_traceable = true;

  static variable_list forward(AutogradContext* ctx, const Tensor& input, const Tensor& gate_weight,
                               const MaybeTensor& /*gate_bias*/, const MaybeTensor& up_weight,
                               const MaybeTensor& /*up_bias*/, const Tensor& down_weight,
                               const MaybeTensor& /*down_bias*/, const MaybeTensor& residual,
                               const Block& block) {
    const at::AutoDispatchBelowADInplaceOrView below_autograd;
    const auto [hidden, gate, up] = call::gated_forward(block, /*keep=*/true);
    const Tensor out = call::linear(hidden, block.last.weight, block.last.bias, "none", residual);

    Memo::write(ctx, input, block.layers(), residual, parse_activation(block.activation));
    ctx->save_for_backward(
        {only_if(gate_weight.requires_grad() || or_undefined(up_weight).requires_grad(), input),
         only_if(input.requires_grad(), block.first.weight),
         only_if(input.requires_grad(), block.up_or_none().weight), block.last.weight, gate, up,
         only_if(down_weight.requires_grad() && !block.recompute, hidden)});
    if (block.kind == BlockKind::kGated) return {out, gate, up};
    ctx->saved_data["gate_first"] = block.gate_first;
    return {out, gate};
  }

  static variable_list backward(AutogradContext* ctx, const variable_list& grads) {
    const Memo memo(ctx);
    const bool composed = needs_composition(grads);
    const variable_list saved = ctx->get_saved_variables();
    const auto& [input, gate_weight, up_weight, down_weight, gate, up, kept_hidden] =
        std::tie(saved[0], saved[1], saved[2], saved[3], saved[4], saved[5], saved[6]);
    const Tensor grad = composed ? grads[0] : grads[0].contiguous();  // two ops read it
    const bool gate_first = memo.has(kUp) || ctx->saved_data["gate_first"].toBool();

    // Hidden-sized tensors are dropped as soon as they have been used.
    const bool remakes = memo.wants_weight(kLast) && (composed || !kept_hidden.defined());
    const LayerGradients of_down = layer_backward(
        {.layer = kLast,
         .grad = grad,
         .input = remakes ? gated_again(gate, up, gate_first, memo, composed) : kept_hidden},
        memo, composed);
    auto [grad_gate, grad_up] =
        through_gate(grad, down_weight, gate, up, gate_first, memo, composed);
    const LayerGradients of_gate =
        layer_backward({.grad = std::move(grad_gate),
                        .input = input,
                        .weight = only_if(memo.wants_input(), gate_weight),
                        .grad_saved = grads[1]},
                       memo, composed);
    if (!memo.has(kUp)) return block_gradients(of_gate, {}, of_down, memo, grads[0]);
    const LayerGradients of_up = layer_backward({.layer = kUp,
                                                 .grad = std::move(grad_up),
                                                 .input = input,
                                                 .weight = only_if(memo.wants_input(), up_weight),
                                                 .addend = of_gate.input,
                                                 .grad_saved = grads[2]},
                                                memo, composed);
    return block_gradients(of_gate, of_up, of_down, memo, grads[0]);
  }
};

namespace {

Tensor tracked_block(const Block& block) {
  const auto& [kind, input, first, up, last, activation, residual, recompute, fp8, gate_first] =
      block;
  if (!needs_tracking(input) && !needs_tracking(first) && !needs_tracking(block.up_or_none()) &&
      !needs_tracking(last) && !needs_tracking(residual)) {
    const at::AutoDispatchBelowADInplaceOrView below_autograd;
    // Unless Python is watching, the dispatcher would only lead there.
    const bool is_watched =
        c10::impl::dispatch_mode_enabled() || input.key_set().has(c10::DispatchKey::Python);
    return is_watched ? call::block(block) : composed_block(block);
  }
  if (fp8) return tracked_fp8_block(block);
  check_block(block);
  const bool fuses = at::GradMode::is_enabled() && block.tracks_hidden() && is_ordinary(block);
  if (fuses && kind != BlockKind::kMlp) {
    const Layer& second = block.up_or_none();
    return GatedMlpFunction::apply(input, first.trained_weight, first.trained_bias,
                                   or_nullopt(second.trained_weight), second.trained_bias,
                                   last.trained_weight, last.trained_bias, residual, block)[0];
  }
  if (fuses && parse_activation(activation) != Activation::kNone) {
    return MlpFunction::apply(input, first.trained_weight, first.trained_bias, last.trained_weight,
                              last.trained_bias, residual, block)[0];
  }
  const Tensor hidden = hidden_by_layers(block, [&](const Layer& layer, std::string_view function) {
    return tracked_linear(block.input, layer, function);
  });
  return tracked_linear(hidden, last, "none", residual);
}

template <c10::DeviceType kDevice>
Tensor cast_block(const Block& block) {
  const Caster cast(kDevice);
  const bool fp8 = block.fp8.has_value();
  return cast.with_residual(
      block.input, block.residual, [&](const Tensor& x, const MaybeTensor& addend) {
        const CastLayer first = cast.layer(block.first, fp8);
        const CastLayer up = cast.layer(block.up_or_none(), fp8);
        const CastLayer last = cast.layer(block.last, fp8);
        const Layer up_view = up.view();
        return tracked_block({block.kind, x, first.view(), block.up != nullptr ? &up_view : nullptr,
                              last.view(), block.activation, addend, block.recompute, block.fp8,
                              block.gate_first});
      });
}

}  // namespace

TORCH_LIBRARY_IMPL(torch_ltmatmul, Autograd, m) { impl_blocks<tracked_block>(m); }
TORCH_LIBRARY_IMPL(torch_ltmatmul, AutocastCPU, m) { impl_blocks<cast_block<at::kCPU>>(m); }
TORCH_LIBRARY_IMPL(torch_ltmatmul, AutocastCUDA, m) { impl_blocks<cast_block<at::kCUDA>>(m); }

}  // namespace ltmatmul::ops
