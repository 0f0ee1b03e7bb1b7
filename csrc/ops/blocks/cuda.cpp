// The two steps of a gated block that hold a GEMM and the gate together.
#include <torch/library.h>

#include "ops/core/activations.h"
#include "ops/core/checks.h"
#include "ops/linear/cuda.h"
#include "ops/routes/choice.h"
#include "ops/routes/multiply.h"

namespace ltmatmul::ops {
namespace {

struct GatedForwardStep {
  const Context& context;
  const Tensor& input;
  const Layer &gate, &up;  // the second has no weight if the first is packed
  Tail tail;
  bool gate_first = true;
};

// The hidden layer, then what is kept.
std::optional<Results> gate_in_kernel(const GatedForwardStep& step, Route /*route*/,
                                      bool /*timed*/) {
  const auto apply = [&](const Layer& layer) {
    return std::get<0>(
        run_linear(step.context, step.input, layer.weight, or_undefined(layer.bias)));
  };
  Tensor gate = apply(step.gate);
  Tensor up = step.up.weight.defined() ? apply(step.up) : Tensor();
  const auto [pre, factor] = gate_and_up(gate, up, step.gate_first);
  Tensor hidden = run_activate(step.context, pre, step.tail.activation, factor);
  if (step.tail.keep == Keep::kNothing) return Results{std::move(hidden)};
  return Results{std::move(hidden), std::move(gate), std::move(up)};
}

// cuBLASLt has no epilogue with a gate, here or in backward.
constexpr auto kGatedForwardRoutes = std::to_array<RouteRow<GatedForwardStep>>({
    {Route::kUnfused, always, gate_in_kernel},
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
  auto [hidden, gate, up] = run_step(kGatedForwardRoutes,
                                     {context,
                                      input,
                                      {gate_weight, gate_bias},
                                      {or_undefined(up_weight), up_bias},
                                      tail,
                                      gate_first},
                                     {.forced = context.policy().forward});
  return {std::move(hidden), std::move(gate), std::move(up)};
}

struct GatedBackwardStep {
  const Context& context;
  const Tensor &grad, &down_weight, &gate, &up;
  Tail tail;
  bool gate_first = true;
};

std::optional<Results> derive_gate_in_kernel(const GatedBackwardStep& step, Route /*route*/,
                                             bool /*timed*/) {
  const auto& [context, grad, down_weight, gate, up, tail, gate_first] = step;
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
});

TensorPair gated_backward(const Tensor& grad, const Tensor& down_weight, const Tensor& gate,
                          const MaybeTensor& up, std::string_view activation, int64_t policy,
                          bool gate_first) {
  const Tail tail{.keep = Keep::kPreActivation,
                  .activation = parse_activation(activation),
                  .derivative = true,
                  .gate = true};
  const Context context(grad.device(), backward_policy(policy));
  Results grads =
      run_step(kGatedBackwardRoutes,
               {context, grad, down_weight, gate, or_undefined(up), tail, gate_first}, {});
  return {std::move(grads[0]), std::move(grads[1])};
}

}  // namespace

TORCH_LIBRARY_IMPL(torch_ltmatmul, CUDA, m) {
  m.impl("_gated_forward", gated_forward);
  m.impl("_gated_backward", gated_backward);
}

}  // namespace ltmatmul::ops
