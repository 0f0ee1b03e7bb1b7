// _sibling_linear: one of several layers that read the same input, as q, k and v do.
//
// Each layer hands its input on as a second output, and the next reads that in place of the
// original. Backward then meets the later layers' input gradient as that output's, and the GEMM
// adds it, where autograd would take a pass to sum them. The input's casts are handed on too.
#include "ops/linear/autograd.h"

#include <c10/core/impl/TorchDispatchModeTLS.h>
#include <c10/core/impl/VirtualGuardImpl.h>
#include <torch/library.h>

#include "ops/core/autocast.h"
#include "ops/core/dispatch.h"
#include "ops/fp8/linear.h"
#include "ops/linear/linear.h"

namespace ltmatmul::ops {

struct SiblingFunction : torch::autograd::Function<SiblingFunction> {
  static constexpr bool is_traceable = true;

  // An FP8 layer has its checks in `fp8`, and completes `cast`.
  static variable_list forward(AutogradContext* ctx, const Tensor& input, const Tensor& weight,
                               const MaybeTensor& /*bias*/, const Layer& layer,
                               const CheckedLinearFp8* fp8, CastResult* cast) {
    const at::AutoDispatchBelowADInplaceOrView below_autograd;
    Tensor out;
    if (fp8 != nullptr) {
      KeptLayer kept;
      out = quantized_forward(*fp8, &kept, cast);
      save_for_fp8_backward(ctx, fp8->settings, {&kept, 1});
    } else {
      out = call::linear(input, layer.weight, layer.bias);
      ctx->save_for_backward({only_if(weight.requires_grad(), input), layer.weight});
    }
    Memo::write(ctx, input, {&layer}, std::nullopt, Activation::kNone);
    ctx->saved_data["fp8"] = fp8 != nullptr;
    return {std::move(out), input.tensor_data()};  // it shares the input's version counter
  }

  static variable_list backward(AutogradContext* ctx, const variable_list& grads) {
    const Tensor& addend = grads[1];
    LayerGradients layer{.input = addend};
    if (grads[0].defined() && ctx->saved_data["fp8"].toBool()) {
      const Fp8Backward backward(ctx, grads[0]);
      const at::AutoDispatchBelowADInplaceOrView below_autograd;
      layer = backward.through(kFirst, backward.cast_derivative(copied_in_graph(grads[0])),
                               backward.memo.wants_input(), addend);
    } else if (grads[0].defined()) {
      const Memo memo(ctx);
      const variable_list saved = ctx->get_saved_variables();
      layer = layer_backward({.grad = grads[0],
                              .input = saved[0],
                              .weight = only_if(memo.wants_input(), saved[1]),
                              .addend = addend},
                             memo, needs_composition({grads[0]}) || !is_native(addend));
    }
    return {layer.input, layer.weight, layer.bias, {}, {}, {}};
  }
};

namespace {

// What a layer hands on: its input, and then as many of these as it has.
std::array<Tensor*, 4> tensors_of(CastResult& cast) {
  return {&cast.straight.data, &cast.straight.scale, &cast.transposed.data, &cast.transposed.scale};
}

// Casts that were made on another stream may not be there yet.
bool is_usable(const Tensor& handed, ScalarType dtype) {
  const c10::Device device = handed.device();
  const auto& maker = handed.grad_fn();
  return handed.scalar_type() == dtype && maker != nullptr &&
         maker->input_metadata(handed.output_nr()).stream() ==
             c10::impl::VirtualGuardImpl(device.type()).getStream(device);
}

variable_list run(const Tensor& input, const Layer& layer, std::optional<std::string_view> scaling,
                  at::TensorList handed) {
  CastResult cast;
  for (size_t i = 1; i < handed.size(); ++i) *tensors_of(cast).at(i - 1) = handed[i];
  const MaybeTensor none;
  std::optional<CheckedLinearFp8> fp8;
  if (scaling) fp8.emplace(LinearFp8Args{input, layer, "none", none, none, none, *scaling});
  variable_list results = SiblingFunction::apply(input, layer.trained_weight, layer.trained_bias,
                                                 layer, fp8 ? &*fp8 : nullptr, &cast);
  for (const Tensor* tensor : tensors_of(cast)) {
    if (tensor->defined()) results.push_back(*tensor);
  }
  return results;
}

// Returns the output and then what to hand to the next layer, or nothing for a call that it does
// not serve. A dispatch mode must see the same ops when it recomputes one of the layers alone.
variable_list sibling_linear(const Tensor& input, const Tensor& weight, const MaybeTensor& bias,
                             std::optional<std::string_view> scaling, at::TensorList handed) {
  if (!needs_tracking(input) || !is_native(input) || input.is_meta() ||
      !is_ordinary_layer(weight, or_undefined(bias)) || scaling == "weight_only" ||
      c10::impl::TorchDispatchModeTLS::any_modes_set()) {
    return {};
  }
  const c10::DeviceType device = input.device().type();
  if (!at::autocast::is_autocast_enabled(device) || input.scalar_type() == at::kDouble) {
    if (!handed.empty() && !is_usable(handed[0], input.scalar_type())) handed = {};
    return run(handed.empty() ? input : handed[0], {weight, bias}, scaling, handed);
  }
  const Caster cast(device);
  if (!handed.empty() && !is_usable(handed[0], cast.dtype())) handed = {};
  return run(handed.empty() ? cast(input) : handed[0],
             cast.layer({weight, bias}, scaling.has_value()).view(), scaling, handed);
}

variable_list not_served(const Tensor& /*input*/, const Tensor& /*weight*/,
                         const MaybeTensor& /*bias*/, std::optional<std::string_view> /*scaling*/,
                         at::TensorList /*handed*/) {
  return {};
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(torch_ltmatmul, m) {
  m.def(
      "_sibling_linear(Tensor input, Tensor weight, Tensor? bias, str? scaling, Tensor[] handed) "
      "-> Tensor[]");
}
TORCH_LIBRARY_IMPL(torch_ltmatmul, Autograd, m) { m.impl("_sibling_linear", sibling_linear); }
LTMATMUL_IMPL_COMPOSED(m, m.impl("_sibling_linear", not_served))

}  // namespace ltmatmul::ops
