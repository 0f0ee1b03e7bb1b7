// The two steps of a gated block that hold a GEMM and the gate together.
#include <torch/library.h>

#include "ops/core/activations.h"
#include "ops/core/checks.h"
#include "ops/gemm/hopper.h"
#include "ops/linear/cuda.h"
#include "ops/routes/choice.h"
#include "ops/routes/multiply.h"
#include "ops/routes/rules.h"

namespace ltmatmul::ops {
namespace {

template <typename Operands>
struct GatedStep {
  const Context& context;
  Operands operands;
};
using GatedForwardStep = GatedStep<GatedLayers>;
using GatedBackwardStep = GatedStep<GatedGradient>;

// The kernel's bits do not depend on the batch, but whether it can read the input does.
template <typename Step>
bool supports_fused_gate(const Step& step, Route /*route*/) {
  return !step.context.policy().batch_invariant && can_fuse_gate(step.context, step.operands);
}

template <typename Step>
std::optional<Results> gate_in_epilogue(const Step& step, Route /*route*/, bool /*timed*/) {
  return run_fused_gate(step.context, step.operands);
}

// The hidden layer, then what is kept.
std::optional<Results> gate_in_kernel(const GatedForwardStep& step, Route /*route*/,
                                      bool /*timed*/) {
  const auto& [input, gate_layer, up_layer, tail, gate_first] = step.operands;
  const auto apply = [&, &input = input](const Layer& layer) {
    return std::get<0>(run_linear(step.context, input, layer.weight, or_undefined(layer.bias)));
  };
  Tensor gate = apply(gate_layer);
  Tensor up = up_layer.weight.defined() ? apply(up_layer) : Tensor();
  const auto [pre, factor] = gate_and_up(gate, up, gate_first);
  Tensor hidden = run_activate(step.context, pre, tail.activation, factor);
  if (tail.keep == Keep::kNothing) return Results{std::move(hidden)};
  return Results{std::move(hidden), std::move(gate), std::move(up)};
}

// cuBLASLt has no epilogue with a gate, here or in backward.
constexpr auto kGatedForwardRoutes = std::to_array<RouteRow<GatedForwardStep>>({
    {Route::kUnfused, always, gate_in_kernel},
    {Route::kFusedGate, supports_fused_gate, gate_in_epilogue},
});

TensorTriple gated_forward(const Tensor& input, const Tensor& gate_weight,
                           const MaybeTensor& gate_bias, const MaybeTensor& up_weight,
                           const MaybeTensor& up_bias, std::string_view activation, bool keep,
                           bool gate_first) {
  const Tail tail{.bias = gate_bias || up_bias,
                  .keep = keep ? Keep::kPreActivation : Keep::kNothing,
                  .activation = parse_activation(activation),
                  .gate = true};
  check_same_sizes("up_weight", or_undefined(up_weight), "gate_weight", gate_weight);
  check_linear(input, gate_weight, or_undefined(gate_bias), {});
  if (up_weight) check_linear(input, *up_weight, or_undefined(up_bias), {});
  TORCH_CHECK(up_weight || gate_weight.size(0) % 2 == 0,
              "a packed weight must be [2H, K], but got ", describe(gate_weight));
  const Context context(input.device());
  const std::array mkn{rows_of(input).expect_int(), gate_weight.size(1),
                       gate_weight.size(0) / (up_weight ? 1 : 2)};
  auto [hidden, gate, up] = run_step(
      kGatedForwardRoutes,
      {context,
       {input, {gate_weight, gate_bias}, {or_undefined(up_weight), up_bias}, tail, gate_first}},
      // Training and inference share a key, so that a checkpoint's two passes give the same bits.
      {gated_forward_route(context, mkn), context.policy().gate,
       key_of(context, StepKind::kGatedForward, mkn, input.scalar_type(), tail.activation,
              {tail.bias, up_weight.has_value()})});
  return {std::move(hidden), std::move(gate), std::move(up)};
}

std::optional<Results> derive_gate_in_kernel(const GatedBackwardStep& step, Route /*route*/,
                                             bool /*timed*/) {
  const Context& context = step.context;
  const auto& [grad, down_weight, gate, up, tail, gate_first] = step.operands;
  at::DimVector sizes(grad.sizes());
  sizes.back() = down_weight.size(1);
  const Gemm gemm{matrix_of(grad, Order::kRowMajor), matrix_of(down_weight),
                  matrix_of(context.empty(sizes, grad.scalar_type()))};
  multiply(context, gemm, {"grad_input"});
  auto [grad_gate, grad_up] =
      run_gate_backward(context, gemm.out.owner, gate, up, tail.activation, gate_first);
  return Results{std::move(grad_gate), std::move(grad_up)};
}

constexpr auto kGatedBackwardRoutes = std::to_array<RouteRow<GatedBackwardStep>>({
    {Route::kUnfused, always, derive_gate_in_kernel},
    {Route::kFusedGate, supports_fused_gate, gate_in_epilogue},
});

TensorPair gated_backward(const Tensor& grad, const Tensor& down_weight, const Tensor& gate,
                          const MaybeTensor& up, std::string_view activation, int64_t policy,
                          bool gate_first) {
  const Tail tail{.keep = Keep::kPreActivation,
                  .activation = parse_activation(activation),
                  .derivative = true,
                  .gate = true};
  const Context context(grad.device(), backward_policy(policy));
  const std::array mkn{rows_of(grad).expect_int(), down_weight.size(0), down_weight.size(1)};
  Results grads = run_step(kGatedBackwardRoutes,
                           {context, {grad, down_weight, gate, or_undefined(up), tail, gate_first}},
                           {gated_backward_route(context, mkn), context.policy().gate,
                            key_of(context, StepKind::kGatedBackward, mkn, grad.scalar_type(),
                                   tail.activation, {up.has_value()})});
  return {std::move(grads[0]), std::move(grads[1])};
}

}  // namespace

TORCH_LIBRARY_IMPL(torch_ltmatmul, CUDA, m) {
  m.impl("_gated_forward", gated_forward);
  m.impl("_gated_backward", gated_backward);
}

}  // namespace ltmatmul::ops
