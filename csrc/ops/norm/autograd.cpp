// Autocast passes both ops by: they compute in fp32 anyway, and return their input's dtype.
#include "ops/core/autograd.h"

#include <ATen/SavedTensorHooks.h>
#include <ATen/ops/empty.h>
#include <torch/library.h>

#include "ops/core/checks.h"
#include "ops/norm/norm.h"

namespace ltmatmul::ops {
namespace {

// Autograd does not notice a change in place to a tensor that hooks saved, as checkpointing's do.
// Norms that save a float32 copy allow `x += f(norm(x))`, so here that must not pass silently.
void watch_under_hooks(AutogradContext* ctx, const Tensor& input) {
  if (!at::SavedTensorDefaultHooks::get_hooks() || input.is_inference() ||
      input.key_set().has(c10::DispatchKey::Python)) {
    return;
  }
  const Tensor witness = at::empty({0}, at::kCPU);  // shares the counter, and keeps no memory alive
  torch::autograd::impl::set_version_counter(witness,
                                             torch::autograd::impl::version_counter(input));
  ctx->saved_data["witness"] = witness;
  ctx->saved_data["version"] = input._version();
}

// A hook that copied the input in time gives back a tensor that has not seen the change.
void check_unchanged(AutogradContext* ctx, const Tensor& saved) {
  const auto witness = ctx->saved_data.find("witness");
  if (witness == ctx->saved_data.end()) return;
  const int64_t version = ctx->saved_data.at("version").toInt();
  TORCH_CHECK(witness->second.toTensor()._version() == version || saved._version() <= version,
              "the input of rms_norm, ", describe(saved),
              ", is needed for its gradient but has been modified by an inplace operation; write "
              "x = x + y in place of x += y");
}

}  // namespace

struct RmsNormFunction : torch::autograd::Function<RmsNormFunction> {
  static constexpr bool is_traceable = true;

  static Tensor forward(AutogradContext* ctx, const Tensor& input, const MaybeTensor& weight,
                        double eps, double offset) {
    const at::AutoDispatchBelowADInplaceOrView below_autograd;
    Tensor out = call::rms_norm(input, weight, eps, offset);
    ctx->saved_data["eps"] = eps;
    ctx->saved_data["offset"] = offset;
    ctx->save_for_backward({input, or_undefined(weight)});
    watch_under_hooks(ctx, input);
    return out;
  }

  static variable_list backward(AutogradContext* ctx, const variable_list& grads) {
    const variable_list saved = ctx->get_saved_variables();
    check_unchanged(ctx, saved[0]);
    const auto run = [&](auto step) -> variable_list {
      auto [grad_input, grad_weight] =
          step(grads[0], saved[0], or_nullopt(saved[1]), ctx->saved_data["eps"].toDouble(),
               ctx->saved_data["offset"].toDouble(), ctx->needs_input_grad(0),
               saved[1].defined() && ctx->needs_input_grad(1));
      return {std::move(grad_input), std::move(grad_weight), {}, {}};
    };
    if (needs_composition(grads)) return run(composed::rms_norm_backward);
    const at::AutoDispatchBelowADInplaceOrView below_autograd;
    return run(call::rms_norm_backward);
  }
};

// For constant cos and sin.
struct RotaryFunction : torch::autograd::Function<RotaryFunction> {
  static constexpr bool is_traceable = true;

  static Tensor forward(AutogradContext* ctx, const Tensor& input, const Tensor& cos,
                        const Tensor& sin, bool interleaved) {
    const at::AutoDispatchBelowADInplaceOrView below_autograd;
    Tensor out = call::rotary(input, cos, sin, interleaved);
    ctx->saved_data["interleaved"] = interleaved;
    ctx->saved_data["order"] = at::IntArrayRef(memory_order(input));
    ctx->save_for_backward({cos, sin});
    return out;
  }

  static variable_list backward(AutogradContext* ctx, const variable_list& grads) {
    const variable_list saved = ctx->get_saved_variables();
    const bool interleaved = ctx->saved_data["interleaved"].toBool();
    if (needs_composition(grads)) {
      return {composed::rotary_backward(grads[0], saved[0], saved[1], interleaved), {}, {}, {}};
    }
    const at::AutoDispatchBelowADInplaceOrView below_autograd;
    const at::DimVector order = ctx->saved_data["order"].toDimVector();
    return {call::rotary_backward(grads[0], saved[0], saved[1], interleaved, order), {}, {}, {}};
  }
};

namespace {

Tensor rms_norm(const Tensor& input, const MaybeTensor& weight, double eps, double offset) {
  if (!needs_tracking(input) && !needs_tracking(weight)) {
    const at::AutoDispatchBelowADInplaceOrView below_autograd;
    return call::rms_norm(input, weight, eps, offset);
  }
  if (!is_native(input) || !is_native(or_undefined(weight))) {
    return composed::rms_norm(input, weight, eps, offset);
  }
  return RmsNormFunction::apply(input, weight, eps, offset);
}

Tensor rotary(const Tensor& input, const Tensor& cos, const Tensor& sin, bool interleaved) {
  const bool learns_angles = needs_tracking(cos) || needs_tracking(sin);
  if (!learns_angles && !needs_tracking(input)) {
    const at::AutoDispatchBelowADInplaceOrView below_autograd;
    return call::rotary(input, cos, sin, interleaved);
  }
  if (!is_native(input) || !is_native(cos) || !is_native(sin)) {
    return composed::rotary(input, cos, sin, interleaved);
  }
  if (learns_angles) {
    return laid_out(composed::rotary(input, cos, sin, interleaved), memory_order(input));
  }
  return RotaryFunction::apply(input, cos, sin, interleaved);
}

}  // namespace

TORCH_LIBRARY_IMPL(torch_ltmatmul, Autograd, m) {
  m.impl("lt_rms_norm", rms_norm);
  m.impl("lt_rotary", rotary);
}

}  // namespace ltmatmul::ops
