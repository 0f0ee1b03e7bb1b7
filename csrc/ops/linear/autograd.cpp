#include <torch/library.h>

#include "ops/blocks/composed.h"
#include "ops/core/activations.h"
#include "ops/core/autograd.h"
#include "ops/core/dispatch.h"

namespace ltmatmul::ops {

struct LinearFunction : torch::autograd::Function<LinearFunction> {
  static constexpr bool is_traceable = true;

  static variable_list forward(AutogradContext* ctx, const Tensor& input,
                               const Tensor& trained_weight, const MaybeTensor& /*trained_bias*/,
                               const MaybeTensor& residual, const Layer& layer,
                               Activation activation) {
    const at::AutoDispatchBelowADInplaceOrView below_autograd;
    const bool needs_derivative =
        activation != Activation::kNone && (input.requires_grad() || layer.trains());
    const bool output_serves = activation == Activation::kRelu && !residual;

    variable_list outputs;
    if (needs_derivative && !output_serves) {
      auto [out, pre] = call::linear_forward(input, layer.weight, layer.bias, name_of(activation),
                                             residual, /*mask=*/false);
      outputs = {std::move(out), std::move(pre)};
    } else {
      outputs = {call::linear(input, layer.weight, layer.bias, name_of(activation), residual)};
    }
    Memo::write(ctx, input, {&layer}, residual, activation);
    ctx->save_for_backward({only_if(trained_weight.requires_grad(), input),
                            only_if(input.requires_grad(), layer.weight),
                            only_if(needs_derivative, outputs.back())});
    return outputs;
  }

  static variable_list backward(AutogradContext* ctx, const variable_list& grads) {
    const Memo memo(ctx);
    const variable_list saved = ctx->get_saved_variables();
    auto [grad_input, grad_weight, grad_bias] =
        layer_backward({.grad = grads[0],
                        .input = saved[0],
                        .weight = only_if(memo.wants_input(), saved[1]),
                        .activation = memo.activation(),
                        .saved = saved[2],
                        .grad_saved = only_if(grads.size() > 1, grads.back())},
                       memo, needs_composition(grads));
    return {grad_input, grad_weight, grad_bias, only_if(memo.wants_residual(), grads[0]), {}, {}};
  }
};

Tensor tracked_linear(const Tensor& input, const Layer& layer, std::string_view activation,
                      const MaybeTensor& residual) {
  Tensor out = linear_detour(input, layer.weight, layer.bias, activation, residual);
  if (out.defined()) return out;
  if (at::GradMode::is_enabled() &&
      (input.requires_grad() || layer.trains() || is_tracked(residual))) {
    return LinearFunction::apply(input, layer.trained_weight, layer.trained_bias,
                                 or_nullopt(or_undefined(residual)), layer,
                                 parse_activation(activation))[0];
  }
  const at::AutoDispatchBelowADInplaceOrView below_autograd;
  return call::linear(input, layer.weight, layer.bias, activation, residual);
}

namespace {

Tensor linear(const Tensor& input, const Tensor& weight, const MaybeTensor& bias,
              std::string_view activation, const MaybeTensor& residual) {
  // Inference goes straight to the device's kernel, which makes its own checks.
  const auto needs_tracking = [recording = at::GradMode::is_enabled()](const Tensor& tensor) {
    return tensor.defined() && ((recording && tensor.requires_grad()) ||
                                tensor._fw_grad(0).defined() || tensor.is_nested());
  };
  if (needs_tracking(input) || needs_tracking(weight) || needs_tracking(or_undefined(bias)) ||
      needs_tracking(or_undefined(residual))) {
    return tracked_linear(input, {weight, bias}, activation, residual);
  }
  const at::AutoDispatchBelowADInplaceOrView below_autograd;
  return call::linear(input, weight, bias, activation, residual);
}

}  // namespace

TORCH_LIBRARY_IMPL(torch_ltmatmul, Autograd, m) { m.impl("lt_linear", linear); }

}  // namespace ltmatmul::ops
