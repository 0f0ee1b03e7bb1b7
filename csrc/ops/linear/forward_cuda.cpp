// A layer's forward on CUDA.
#include <torch/library.h>

#include "lt/error.h"
#include "ops/core/activations.h"
#include "ops/core/checks.h"
#include "ops/gemm/hopper.h"
#include "ops/linear/cuda.h"
#include "ops/linear/linear.h"
#include "ops/routes/choice.h"
#include "ops/routes/multiply.h"
#include "ops/routes/padding.h"
#include "ops/routes/rules.h"

namespace ltmatmul::ops {
namespace {

// The GEMM has the residual for c, and what is kept for aux.
struct ForwardStep {
  const Context& context;
  Gemm& gemm;
  Tail tail;
  const char* op = "";
};

bool try_epilogue(const ForwardStep& step) {
  const auto& [context, gemm, tail, op] = step;
  const std::optional<lt::Epilogue> epilogue = epilogue_for(tail);
  if (!epilogue) return false;
  gemm.epilogue = *epilogue;
  if (!try_multiply(context, gemm, {op, Route::kFused})) return false;
  if (tail.keep == Keep::kMask) {
    // The library sets the bit at exactly zero too, where PyTorch's ReLU has no slope.
    lt::require(kernels::activate({.extent = gemm.out.extent(),
                                   .activation = tail.activation,
                                   .input = gemm.out.as_rows(),
                                   .mask = gemm.aux.as_rows()},
                                  context.queue()),
                "the activation kernel");
  }
  return true;
}

bool supports_fused(const ForwardStep& step, Route route) {
  return epilogue_for(step.tail) &&
         (is_accurate_when_fused(step.tail.activation, step.gemm.a.dtype()) ||
          step.context.policy().forward == route);
}

std::optional<Results> run_fused(const ForwardStep& step, Route /*route*/, bool /*timed*/) {
  if (!try_epilogue(step)) return std::nullopt;
  return Results{step.gemm.out.owner, step.gemm.aux.owner};
}

std::optional<Results> run_unfused(const ForwardStep& step, Route route, bool /*timed*/) {
  const auto& [context, layer, tail, op] = step;
  const Matrix& pre = tail.keep == Keep::kPreActivation ? layer.aux : layer.out;
  Gemm gemm = layer;
  gemm.out = pre;
  gemm.aux = gemm.c = {};
  gemm.epilogue = lt::Epilogue::kBias;
  // The bias costs the GEMM nothing, and there it is added before the one rounding.
  const bool biased =
      tail.bias && context.policy().forward != route && try_multiply(context, gemm, {op, route});
  if (!biased) {
    gemm.vector = {};
    gemm.epilogue = lt::Epilogue::kNone;
    multiply(context, gemm, {op, route});
  }

  void* const bias = biased ? nullptr : layer.vector.data();
  const bool rewrites_pre = bias != nullptr && tail.keep == Keep::kPreActivation;
  lt::require(
      kernels::activate({.extent = pre.extent(),
                         .activation = tail.activation,
                         .input = pre.as_rows(),
                         .bias = bias,
                         .other = layer.c.as_rows(),
                         .out = layer.out.as_rows(),
                         .pre = rewrites_pre ? pre.as_rows() : kernels::Rows(),
                         .mask = tail.keep == Keep::kMask ? layer.aux.as_rows() : kernels::Rows()},
                        context.queue()),
      "the activation kernel");
  return Results{layer.out.owner, layer.aux.owner};
}

// The kernel's bits do not depend on the batch, but whether it can read the input does.
bool supports_own_gemm(const ForwardStep& step, Route /*route*/) {
  return !step.context.policy().batch_invariant &&
         can_fuse_activation(step.context, step.gemm, step.tail);
}

std::optional<Results> run_own_gemm(const ForwardStep& step, Route /*route*/, bool /*timed*/) {
  return run_fused_activation(step.context, step.gemm, step.tail.activation);
}

Route preferred_route(const ForwardStep& step) {
  const auto& [context, gemm, tail, op] = step;
  if (own_epilogue_pays(context, gemm, tail) && supports_own_gemm(step, Route::kFusedGate))
    return Route::kFusedGate;
  return forward_route(context, gemm, runs_aligned(context, gemm));
}

constexpr auto kForwardRoutes = std::to_array<RouteRow<ForwardStep>>({
    {Route::kUnfused, always, run_unfused},
    {Route::kFused, supports_fused, run_fused},
    {Route::kFusedGate, supports_own_gemm, run_own_gemm},
});

TensorPair checked_forward(const Tensor& input, const Tensor& weight, const Tensor& bias,
                           const Tensor& residual, Activation activation, Keep keep) {
  check_linear(input, weight, bias, residual);
  return run_linear(Context(input.device()), input, weight, bias, residual, activation, keep);
}

Tensor linear(const Tensor& input, const Tensor& weight, const MaybeTensor& bias,
              std::string_view activation, const MaybeTensor& residual) {
  if (Tensor out = linear_detour(input, weight, bias, activation, residual); out.defined()) {
    return out;
  }
  return std::get<0>(checked_forward(input, weight, or_undefined(bias), or_undefined(residual),
                                     parse_activation(activation), Keep::kNothing));
}

TensorPair linear_forward(const Tensor& input, const Tensor& weight, const MaybeTensor& bias,
                          std::string_view activation, const MaybeTensor& residual, bool mask) {
  const Activation function = parse_activation(activation);
  TORCH_CHECK(mask ? function == Activation::kRelu : function != Activation::kNone, "there is no ",
              mask ? "mask" : "pre-activation", " to keep for '", activation, "'");
  return checked_forward(input, weight, or_undefined(bias), or_undefined(residual), function,
                         mask ? Keep::kMask : Keep::kPreActivation);
}

Tensor activate(const Tensor& pre, std::string_view activation, const MaybeTensor& up) {
  check_alike("up", or_undefined(up), "gate", pre);
  return run_activate(Context(pre.device()), pre, parse_activation(activation), or_undefined(up));
}

}  // namespace

TensorPair run_layer(const Context& context, Gemm& gemm, LayerOutput output) {
  auto& [sizes, dtype, bias, residual, activation, keep, op] = output;
  const Tail tail{.bias = bias.defined(),
                  .keep = keep,
                  .activation = activation,
                  .residual = residual.defined()};
  gemm.out = matrix_of(context.empty(sizes, dtype));
  gemm.vector = matrix_of(bias, Order::kRowMajor);
  if (tail.residual) {
    gemm.c =
        matrix_of(residual.sizes() == sizes ? residual : residual.expand(sizes), Order::kRowMajor);
  }
  if (keep == Keep::kMask) sizes.back() = lt::mask_bytes(sizes.back());
  if (keep != Keep::kNothing) {
    gemm.aux = matrix_of(context.empty(sizes, keep == Keep::kMask ? at::kByte : dtype));
  }

  const ForwardStep step{context, gemm, tail, op};
  const Route forced = context.policy().forward;
  if (activation != Activation::kNone) {
    run_step(kForwardRoutes, step,
             {preferred_route(step), forced,
              key_of(context, StepKind::kForward, {gemm.m(), gemm.k(), gemm.n()}, gemm.a.dtype(),
                     activation, {tail.bias, tail.residual, keep != Keep::kNothing})});
  } else if (!tail.bias && !tail.residual && keep == Keep::kNothing) {
    multiply(context, gemm, {op});
  } else if (forced == Route::kUnfused || !try_epilogue(step)) {
    // Nothing beats the GEMM at adding bias and residual, so the commonest call skips the choice.
    run_unfused(step, Route::kUnfused, /*timed=*/false);
  }
  return {std::move(gemm.out.owner), std::move(gemm.aux.owner)};
}

TensorPair run_linear(const Context& context, const Tensor& input, const Tensor& weight,
                      const Tensor& bias, const Tensor& residual, Activation activation,
                      Keep keep) {
  LayerOutput output{
      at::DimVector(input.sizes()), input.scalar_type(), bias, residual, activation, keep};
  output.sizes.back() = weight.size(0);
  const Order order = context.policy().batch_invariant ? Order::kRowMajor : Order::kAny;
  Gemm gemm{.a = matrix_of(input, order), .b = matrix_of(weight).t()};
  return run_layer(context, gemm, std::move(output));
}

Tensor run_activate(const Context& context, const Tensor& pre, Activation activation,
                    const Tensor& up) {
  const Matrix factor = matrix_of(up, Order::kRowMajor);
  const Matrix input = matrix_of(pre, Order::kRowMajor);
  Matrix out = matrix_of(context.empty(pre.sizes(), pre.scalar_type()));
  lt::require(kernels::activate({.extent = input.extent(),
                                 .activation = activation,
                                 .input = input.as_rows(),
                                 .other = factor.as_rows(),
                                 .gated = static_cast<bool>(factor),
                                 .out = out.as_rows()},
                                context.queue()),
              "the activation kernel");
  return std::move(out.owner);
}

TORCH_LIBRARY_IMPL(torch_ltmatmul, CUDA, m) {
  m.impl("lt_linear", linear);
  m.impl("_linear_forward", linear_forward);
  m.impl("_activate", activate);
}

}  // namespace ltmatmul::ops
