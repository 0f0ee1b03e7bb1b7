#include "ops/linear/autograd.h"

#include <torch/library.h>

#include "ops/core/activations.h"
#include "ops/core/autocast.h"
#include "ops/linear/linear.h"

namespace ltmatmul::ops {
namespace {

Tensor sum_of_defined(const Tensor& a, const Tensor& b) {
  if (a.defined() && b.defined()) return a + b;
  return a.defined() ? a : b;
}

LayerGradients composed_backward(const LayerBackward& args, const Memo& memo) {
  Tensor grad = args.grad;
  if (grad.defined()) {
    if (args.next_weight.defined()) grad = call::linear(grad, args.next_weight.t());
    grad = apply_derivative(grad, args.saved, args.activation);
  }
  grad = sum_of_defined(grad, args.grad_saved);
  if (!grad.defined()) return {args.addend, {}, {}};

  auto [grad_input, grad_weight, grad_bias] = LayerGradients();
  if (args.weight.defined()) {
    grad_input = sum_of_defined(call::linear(grad, args.weight.t()), args.addend);
  }
  if (memo.wants_weight(args.layer)) {
    grad_weight = call::linear(as_rows(grad).t(), as_rows(args.input).t());
  }
  if (memo.wants_bias(args.layer)) grad_bias = as_rows(grad).sum(0);
  return {grad_input, grad_weight, grad_bias};
}

}  // namespace

LayerGradients layer_backward(const LayerBackward& args, const Memo& memo, bool composed) {
  const bool weight = memo.wants_weight(args.layer);
  const bool bias = memo.wants_bias(args.layer);
  if (!args.weight.defined() && !weight && !bias) return {};
  if (composed) return composed_backward(args, memo);
  const at::AutoDispatchBelowADInplaceOrView below_autograd;
  auto [grad_input, grad_weight, grad_bias] = call::linear_backward(
      copied_in_graph(args.grad), or_nullopt(only_if(weight, args.input)), or_nullopt(args.weight),
      or_nullopt(args.saved), name_of(args.activation), bias, memo.parameter_dtype(),
      or_nullopt(args.next_weight), or_nullopt(args.addend), memo.is_transposed(args.layer),
      memo.policy());
  return {std::move(grad_input), std::move(grad_weight), std::move(grad_bias)};
}

struct LinearFunction : torch::autograd::Function<LinearFunction> {
  static constexpr bool is_traceable = true;

  static variable_list forward(AutogradContext* ctx, const Tensor& input,
                               const Tensor& trained_weight, const MaybeTensor& /*trained_bias*/,
                               const MaybeTensor& residual, const Layer& layer,
                               Activation activation) {
    const at::AutoDispatchBelowADInplaceOrView below_autograd;
    const bool needs_derivative =
        activation != Activation::kNone && (input.requires_grad() || layer.trains());
    const bool output_serves = activation == Activation::kRelu && !or_undefined(residual).defined();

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
  if (!needs_tracking(input) && !needs_tracking(layer) && !needs_tracking(residual)) {
    const at::AutoDispatchBelowADInplaceOrView below_autograd;
    return call::linear(input, layer.weight, layer.bias, activation, residual);
  }
  Tensor out = linear_detour(input, layer.weight, layer.bias, activation, residual);
  if (out.defined()) return out;
  return LinearFunction::apply(input, layer.trained_weight, layer.trained_bias, residual, layer,
                               parse_activation(activation))[0];
}

namespace {

Tensor linear(const Tensor& input, const Tensor& weight, const MaybeTensor& bias,
              std::string_view activation, const MaybeTensor& residual) {
  return tracked_linear(input, {weight, bias}, activation, residual);
}

template <c10::DeviceType kDevice>
Tensor cast_linear(const Tensor& input, const Tensor& weight, const MaybeTensor& bias,
                   std::string_view activation, const MaybeTensor& residual) {
  const Caster cast(kDevice);
  return cast.with_residual(input, residual, [&](const Tensor& x, const MaybeTensor& addend) {
    return tracked_linear(x, cast.layer({weight, bias}).view(), activation, addend);
  });
}

}  // namespace

TORCH_LIBRARY_IMPL(torch_ltmatmul, Autograd, m) { m.impl("lt_linear", linear); }
TORCH_LIBRARY_IMPL(torch_ltmatmul, AutocastCPU, m) { m.impl("lt_linear", cast_linear<at::kCPU>); }
TORCH_LIBRARY_IMPL(torch_ltmatmul, AutocastCUDA, m) { m.impl("lt_linear", cast_linear<at::kCUDA>); }

}  // namespace ltmatmul::ops
