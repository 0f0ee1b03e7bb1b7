#include "ops/routes/forward.h"

#include "lt/error.h"
#include "ops/core/activations.h"
#include "ops/routes/padding.h"
#include "ops/routes/rules.h"

namespace ltmatmul::ops {
namespace {

lt::Vector vector_of(const Gemm& gemm) {
  return gemm.vector ? lt::Vector::kBias : lt::Vector::kUnused;
}

// Both routes take the layer as one GEMM with the residual for c and what is kept for aux.
bool run_fused(const Context& context, Gemm& layer, Activation activation, const char* op) {
  layer.epilogue =
      lt::epilogue_of(function_of(activation).value_or(lt::Function::kIdentity),
                      layer.aux ? lt::Aux::kWritten : lt::Aux::kUnused, vector_of(layer));
  if (!try_multiply(context, layer, {op, Route::kFused})) return false;
  if (lt::info(layer.epilogue).has_mask()) {
    // The library sets the bit at exactly zero too, where PyTorch's ReLU has no slope.
    lt::require(kernels::activate({.extent = layer.out.extent(),
                                   .activation = activation,
                                   .input = layer.out.as_rows(),
                                   .mask = layer.aux.as_rows()},
                                  context.queue()),
                "the activation kernel");
  }
  return true;
}

void run_unfused(const Context& context, const Gemm& layer, Activation activation, Keep keep,
                 const char* op) {
  const Label label{op, Route::kUnfused};
  const Matrix& pre = keep == Keep::kPreActivation ? layer.aux : layer.out;
  Gemm gemm = layer;
  gemm.out = pre;
  gemm.aux = gemm.c = {};
  gemm.epilogue = lt::Epilogue::kBias;
  // The bias costs the GEMM nothing, and there it is added before the one rounding.
  const bool biased = layer.vector && context.policy().forward != Route::kUnfused &&
                      try_multiply(context, gemm, label);
  if (!biased) {
    gemm.vector = {};
    gemm.epilogue = lt::Epilogue::kNone;
    multiply(context, gemm, label);
  }

  void* const bias = biased ? nullptr : layer.vector.data();
  const bool rewrites_pre = bias != nullptr && keep == Keep::kPreActivation;
  lt::require(
      kernels::activate({.extent = pre.extent(),
                         .activation = activation,
                         .input = pre.as_rows(),
                         .bias = bias,
                         .other = layer.c.as_rows(),
                         .out = layer.out.as_rows(),
                         .pre = rewrites_pre ? pre.as_rows() : kernels::Rows(),
                         .mask = keep == Keep::kMask ? layer.aux.as_rows() : kernels::Rows()},
                        context.queue()),
      "the activation kernel");
}

}  // namespace

TensorPair run_layer(const Context& context, Gemm& layer, Tail tail) {
  at::DimVector& sizes = tail.sizes;
  const ScalarType dtype = tail.dtype;
  const Tensor& residual = tail.residual;
  const Activation activation = tail.activation;
  const Keep keep = tail.keep;
  layer.out = matrix_of(context.empty(sizes, dtype));
  layer.vector = matrix_of(tail.bias, Order::kRowMajor);
  if (residual.defined()) {
    layer.c =
        matrix_of(residual.sizes() == sizes ? residual : residual.expand(sizes), Order::kRowMajor);
  }
  if (keep == Keep::kMask) sizes.back() = lt::mask_bytes(sizes.back());
  if (keep != Keep::kNothing) {
    layer.aux = matrix_of(context.empty(sizes, keep == Keep::kMask ? at::kByte : dtype));
  }
  if (activation == Activation::kNone && !layer.vector && !layer.c) {
    multiply(context, layer, {tail.op});
    return {std::move(layer.out.owner), Tensor()};
  }

  // Nothing beats the GEMM at adding bias and residual, so the commonest call skips the choice.
  if (activation == Activation::kNone && context.policy().forward != Route::kUnfused &&
      run_fused(context, layer, activation, tail.op)) {
    return {std::move(layer.out.owner), Tensor()};
  }

  const auto run = [&](Route route, bool /*timed*/) -> std::optional<Results> {
    if (route == Route::kUnfused) {
      run_unfused(context, layer, activation, keep, tail.op);
    } else if (!run_fused(context, layer, activation, tail.op)) {
      return std::nullopt;
    }
    return Results{layer.out.owner, layer.aux.owner};
  };
  // ReLU's epilogue can keep a mask, but not the pre-activation.
  const Routes routes =
      activation == Activation::kRelu && keep == Keep::kPreActivation
          ? Routes{Route::kUnfused}
          : forward_routes(context, layer, activation, runs_aligned(context, layer));
  const Step step =
      step_of(context, StepKind::kForward, {layer.m(), layer.k(), layer.n()}, layer.a.dtype(),
              activation, {tail.bias.defined(), residual.defined(), keep != Keep::kNothing});
  run_step(context, step, routes, context.policy().forward, run);
  return {std::move(layer.out.owner), std::move(layer.aux.owner)};
}

}  // namespace ltmatmul::ops
