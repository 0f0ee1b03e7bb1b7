#include <torch/library.h>

#include <bit>

#include "ops/core/activations.h"
#include "ops/core/autocast.h"
#include "ops/fp8/linear.h"
#include "ops/linear/autograd.h"

namespace ltmatmul::ops {

struct Fp8Function : torch::autograd::Function<Fp8Function> {
  static constexpr bool is_traceable = true;

  static Tensor forward(AutogradContext* ctx, const Tensor& input, const Tensor& /*weight*/,
                        const MaybeTensor& /*bias*/, const MaybeTensor& residual,
                        const CheckedLinearFp8& checked) {
    const at::AutoDispatchBelowADInplaceOrView below_autograd;
    KeptLayer kept;
    Tensor out = quantized_forward(checked, &kept);
    Memo::write(ctx, input, {&checked.layer}, residual, checked.settings.activation);
    save_for_fp8_backward(ctx, checked.settings, {&kept, 1});
    return out;
  }

  static variable_list backward(AutogradContext* ctx, const variable_list& grads) {
    if (!grads[0].defined()) return variable_list(5);
    const Fp8Backward backward(ctx, grads[0]);
    const Memo& memo = backward.memo;
    const at::AutoDispatchBelowADInplaceOrView below_autograd;
    LayerGradients layer;
    if (memo.wants_input() || memo.wants_either(kFirst)) {
      const CastResult grad = backward.cast_derivative(copied_in_graph(grads[0]));
      layer = backward.through(kFirst, grad, memo.wants_input());
    }
    return {layer.input, layer.weight, layer.bias, only_if(memo.wants_residual(), grads[0]), {}};
  }
};

// A layer whose backward is 16-bit, on the dequantised weight: one with a frozen FP8 weight, or
// with an unquantised input. It has no activation and no residual.
struct Fp8WeightFunction : torch::autograd::Function<Fp8WeightFunction> {
  static constexpr bool is_traceable = true;

  static Tensor forward(AutogradContext* ctx, const Tensor& input, const Tensor& weight,
                        const MaybeTensor& /*bias*/, const LinearFp8Args& args,
                        const CheckedLinearFp8& checked) {
    const at::AutoDispatchBelowADInplaceOrView below_autograd;
    Tensor out = call::linear_fp8({input, args.layer, "none", std::nullopt, args.weight_scale,
                                   args.input_scale, args.scaling, args.out_dtype, args.grad_dtype,
                                   args.fast_accum});
    Memo::write(ctx, input, {&args.layer}, std::nullopt, Activation::kNone);
    ctx->saved_data["settings"] = std::bit_cast<int64_t>(checked.settings);
    ctx->save_for_backward({only_if(weight.requires_grad(), input),
                            only_if(input.requires_grad(), weight),
                            only_if(input.requires_grad(), checked.weight_scale)});
    return out;
  }

  static variable_list backward(AutogradContext* ctx, const variable_list& grads) {
    const Memo memo(ctx);
    const variable_list saved = ctx->get_saved_variables();
    const auto settings = std::bit_cast<Fp8Settings>(ctx->saved_data["settings"].toInt());
    TORCH_CHECK(!at::GradMode::is_enabled() || !saved[1].requires_grad(),
                "an FP8 layer that trains its weight has no double backward (create_graph=True)");
    const bool composed = needs_composition(grads);
    // A copy of the weight is differentiable, and lets both GEMMs share a padded gradient.
    const bool copies = composed || memo.wants_weight(kFirst);
    Tensor weight;
    Tensor through_weight;
    if (memo.wants_input()) {
      const at::AutoDispatchBelowADInplaceOrView below_autograd;
      if (copies) {
        const auto [data, scale] = cast_weight(saved[1], saved[2], settings).straight;
        weight = call::dequantize(data, scale, settings.out_dtype)
                     .narrow_symint(1, 0, saved[1].sym_size(1));
      } else {
        const auto [data, scale] = stored_weight(saved[1], saved[2], settings);
        through_weight =
            call::weight_only_backward(copied_in_graph(grads[0]), data, scale, {}, memo.policy());
      }
    }
    const bool mixed =
        memo.parameter_dtype() != settings.out_dtype && memo.parameter_dtype() != at::kFloat;
    auto [grad_input, grad_weight, grad_bias] =
        layer_backward({.grad = grads[0],
                        .input = saved[0].defined() ? saved[0].to(settings.out_dtype) : Tensor(),
                        .weight = weight},
                       memo, mixed || composed);
    return {copies ? grad_input : through_weight, grad_weight, grad_bias, {}, {}};
  }
};

namespace {

Tensor tracked_linear_fp8(const LinearFp8Args& args) {
  const Layer& layer = args.layer;
  check_constant("input_scale", or_undefined(args.input_scale));
  check_constant("weight_scale", or_undefined(args.weight_scale));
  if (!needs_tracking(args.input) && !needs_tracking(layer) && !needs_tracking(args.residual)) {
    const at::AutoDispatchBelowADInplaceOrView below_autograd;
    return call::linear_fp8(args);
  }
  const CheckedLinearFp8 checked(args);
  check_fp8_trainable(args.input, {&layer}, args.residual);
  if (!is_fp8(layer.weight.scalar_type()) && checked.settings.input != Grain::kNone) {
    return Fp8Function::apply(args.input, layer.trained_weight, layer.trained_bias, args.residual,
                              checked);
  }
  const Tensor out = apply_activation(
      Fp8WeightFunction::apply(args.input, layer.trained_weight, layer.trained_bias, args, checked),
      checked.settings.activation);
  return checked.residual.defined() ? out + checked.residual : out;
}

template <c10::DeviceType kDevice>
Tensor cast_linear_fp8(const LinearFp8Args& args) {
  const Caster cast(kDevice);
  const ScalarType dtype = args.out_dtype.value_or(cast.dtype());
  const auto run = [&](const Tensor& x, const MaybeTensor& addend) {
    return tracked_linear_fp8({x, cast.layer(args.layer, /*fp8=*/true).view(), args.activation,
                               addend, args.weight_scale, args.input_scale, args.scaling, dtype,
                               args.grad_dtype, args.fast_accum});
  };
  return cast.with_residual(args.input, args.residual, run, dtype);
}

}  // namespace

TORCH_LIBRARY_IMPL(torch_ltmatmul, Autograd, m) {
  m.impl("lt_linear_fp8", linear_fp8_op<tracked_linear_fp8>);
}
TORCH_LIBRARY_IMPL(torch_ltmatmul, AutocastCPU, m) {
  m.impl("lt_linear_fp8", linear_fp8_op<cast_linear_fp8<at::kCPU>>);
}
TORCH_LIBRARY_IMPL(torch_ltmatmul, AutocastCUDA, m) {
  m.impl("lt_linear_fp8", linear_fp8_op<cast_linear_fp8<at::kCUDA>>);
}

}  // namespace ltmatmul::ops
