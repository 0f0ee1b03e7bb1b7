// A layer's backward in three parts: the gradient of the pre-activation, that of weight and bias,
// and that of the input. The bias gradient is made by the first part that can do it in passing.
#include <torch/library.h>

#include "lt/error.h"
#include "ops/core/activations.h"
#include "ops/core/checks.h"
#include "ops/gemm/hopper.h"
#include "ops/linear/cuda.h"
#include "ops/routes/choice.h"
#include "ops/routes/multiply.h"
#include "ops/routes/padding.h"
#include "ops/routes/rules.h"

namespace ltmatmul::ops {
namespace {

struct Derivative {
  Activation activation = Activation::kNone;
  Matrix saved;
};

// The wanted dtype of the bias gradient, or nothing if it is not wanted.
using SumsDtype = std::optional<ScalarType>;

// out = grad * derivative. Returns the column sums of that, if they are wanted.
Tensor derive_and_sum(const Context& context, const Matrix& grad, const Derivative& derivative,
                      const Matrix& out, SumsDtype dtype) {
  kernels::Extent extent = grad.extent();
  Tensor sums;
  c10::DataPtr scratch;
  if (dtype) {
    // Summing a padded gradient's zeros too keeps the accesses whole.
    if (!derivative.saved) extent.columns += grad.zeros;
    sums = context.empty({extent.columns}, *dtype);
    sums.unsafeGetTensorImpl()->set_sizes_contiguous({grad.columns});
    scratch = context.scratch(kernels::column_sum_scratch_bytes(extent, context.queue()));
  }
  lt::require(kernels::activation_backward(
                  {.extent = extent,
                   .activation = derivative.activation,
                   .grad = grad.as_rows(),
                   .saved = derivative.saved.as_rows(),
                   .saved_is_mask = derivative.saved && derivative.saved.dtype() == at::kByte,
                   .out = out.as_rows(),
                   .sums = dtype ? sums.mutable_data_ptr() : nullptr,
                   .wide_sums = dtype && *dtype != grad.dtype(),
                   .scratch = scratch.get()},
                  context.queue()),
              "the activation-backward kernel");
  return sums;
}

Tensor column_sums(const Context& context, const Matrix& grad, SumsDtype dtype) {
  return dtype ? derive_and_sum(context, grad, {}, {}, dtype) : Tensor();
}

Matrix empty_matrix(const Context& context, int64_t rows, int64_t columns, ScalarType dtype) {
  return matrix_of(context.empty({rows, columns}, dtype));
}

// The pre-activation's gradient from that of the next layer's output, and perhaps the bias's.
struct HiddenGradientStep {
  const Context& context;
  const Gemm& gemm;
  const Derivative& derivative;
  SumsDtype sums;
  SumsDtype kernel_sums;  // the same, unless our kernels are to leave the bias to BGRADB

  [[nodiscard]] Tail tail(Route route) const {
    const bool summing = route == Route::kDgeluBgrad || route == Route::kDreluBgrad;
    return {.keep = derivative.saved.dtype() == at::kByte ? Keep::kMask : Keep::kPreActivation,
            .activation = derivative.activation,
            .derivative = true,
            .sums = summing ? Sums::kOfOutputColumns : Sums::kNone};
  }

  [[nodiscard]] Gemm gemm_with_aux() const {
    Gemm result = gemm;
    result.aux = derivative.saved;
    return result;
  }
};

std::optional<Results> derive_in_kernel(const HiddenGradientStep& step, Route route,
                                        bool /*timed*/) {
  const Matrix& out = step.gemm.out;
  multiply(step.context, step.gemm, {"grad_hidden", route});
  return Results{out.owner,
                 derive_and_sum(step.context, out, step.derivative, out, step.kernel_sums)};
}

template <Activation kActivation>
bool has_epilogue(const HiddenGradientStep& step, Route route) {
  const Policy& policy = step.context.policy();
  const bool forced =
      policy.gelu_gradient == Route::kDgelu || policy.gelu_gradient == Route::kDgeluBgrad;
  return step.derivative.activation == kActivation && !policy.batch_invariant &&
         epilogue_for(step.tail(route)) &&
         (forced || is_accurate_when_fused(kActivation, step.gemm.a.dtype()));
}

std::optional<Results> derive_in_epilogue(const HiddenGradientStep& step, Route route, bool timed) {
  const Context& context = step.context;
  const Tail tail = step.tail(route);
  const std::optional<lt::Epilogue> epilogue = epilogue_for(tail);
  if (!epilogue) return std::nullopt;
  Gemm gemm = step.gemm_with_aux();
  gemm.epilogue = *epilogue;
  if (tail.sums != Sums::kNone) gemm.vector = matrix_of(context.empty({gemm.n()}, gemm.a.dtype()));
  if (!try_multiply(context, gemm, {"grad_hidden", route})) return std::nullopt;
  if (gemm.vector && step.sums) return Results{gemm.out.owner, gemm.vector.owner.to(*step.sums)};
  return Results{gemm.out.owner,
                 timed ? column_sums(context, gemm.out, step.kernel_sums) : Tensor()};
}

bool supports_own_gemm(const HiddenGradientStep& step, Route route) {
  return !step.context.policy().batch_invariant &&
         can_fuse_activation(step.context, step.gemm_with_aux(), step.tail(route));
}

std::optional<Results> derive_in_own_gemm(const HiddenGradientStep& step, Route /*route*/,
                                          bool /*timed*/) {
  return run_fused_derivative(step.context, step.gemm_with_aux(), step.derivative.activation,
                              step.kernel_sums);
}

Route preferred_route(const HiddenGradientStep& step) {
  constexpr Route kOwn = Route::kFusedGate;
  if (own_epilogue_pays(step.context, step.gemm, step.tail(kOwn)) && supports_own_gemm(step, kOwn))
    return kOwn;
  return hidden_gradient_route(step.context, step.gemm, runs_aligned(step.context, step.gemm));
}

constexpr auto kHiddenGradientRoutes = std::to_array<RouteRow<HiddenGradientStep>>({
    {Route::kUnfused, always, derive_in_kernel},
    {Route::kDgelu, has_epilogue<Activation::kGeluTanh>, derive_in_epilogue},
    {Route::kDgeluBgrad, has_epilogue<Activation::kGeluTanh>, derive_in_epilogue},
    {Route::kDrelu, has_epilogue<Activation::kRelu>, derive_in_epilogue},
    {Route::kDreluBgrad, has_epilogue<Activation::kRelu>, derive_in_epilogue},
    {Route::kFusedGate, supports_own_gemm, derive_in_own_gemm},
});

Results hidden_gradient(const Context& context, const Matrix& grad, const Matrix& next_weight,
                        const Derivative& derivative, SumsDtype sums, SumsDtype kernel_sums) {
  const Gemm gemm{grad, next_weight,
                  empty_matrix(context, grad.rows, next_weight.columns, grad.dtype())};
  const Policy& policy = context.policy();
  const HiddenGradientStep step{context, gemm, derivative, sums, kernel_sums};
  return run_step(
      kHiddenGradientRoutes, step,
      {preferred_route(step),
       derivative.activation == Activation::kRelu ? policy.relu_gradient : policy.gelu_gradient,
       key_of(context, StepKind::kHiddenGradient, {gemm.m(), gemm.k(), gemm.n()}, grad.dtype(),
              derivative.activation, {kernel_sums.has_value()})});
}

// grad.T @ input, or its transpose.
Gemm weight_gemm(const Context& context, const Matrix& grad, const Matrix& input, ScalarType dtype,
                 bool transposed) {
  Gemm gemm{.a = (transposed ? input : grad).t(),
            .b = transposed ? grad : input,
            .tokens = Tokens::kInner};
  // Only for a long weight, such as a vocabulary's, where the spare rows are a trifle.
  const int64_t room = gemm.m() >= 1024 ? padded_size(gemm.m()) : gemm.m();
  gemm.out = empty_with_spare_rows(context, gemm.m(), room, gemm.n(), dtype);
  return gemm;
}

// The weight gradient's GEMM, with the bias gradient.
struct BiasGradientStep {
  const Context& context;
  const Gemm& gemm;
  const Matrix& grad;
  bool transposed = false;
};

std::optional<Results> sum_in_kernel(const BiasGradientStep& step, Route route, bool /*timed*/) {
  Tensor sums = column_sums(step.context, step.grad, step.gemm.out.dtype());
  multiply(step.context, step.gemm, {"grad_weight", route});
  return Results{step.gemm.out.owner, std::move(sums)};
}

// For a transposed weight, a is the input.
bool has_grad_for_a(const BiasGradientStep& step, Route /*route*/) { return !step.transposed; }

std::optional<Results> sum_in_epilogue(const BiasGradientStep& step, Route route, bool /*timed*/) {
  const std::optional<lt::Epilogue> epilogue = epilogue_for({.sums = Sums::kOfRowsOfA});
  if (!epilogue) return std::nullopt;
  Gemm gemm = step.gemm;
  gemm.epilogue = *epilogue;
  gemm.vector = matrix_of(step.context.empty({step.grad.columns}, gemm.out.dtype()));
  if (!try_multiply(step.context, gemm, {"grad_weight", route})) return std::nullopt;
  return Results{gemm.out.owner, gemm.vector.owner};
}

constexpr auto kBiasGradientRoutes = std::to_array<RouteRow<BiasGradientStep>>({
    {Route::kColumnSum, always, sum_in_kernel},
    {Route::kBgradB, has_grad_for_a, sum_in_epilogue},
});

// Runs the weight gradient's GEMM if there is one, and returns the bias gradient.
Tensor weight_and_bias_gradient(const Context& context, const Gemm& gemm, const Matrix& grad,
                                ScalarType dtype, bool transposed) {
  if (!gemm.out) return column_sums(context, grad, dtype);
  const bool aligned = grad.alignment() == 16 && gemm.b.alignment() == 16;
  return run_step(kBiasGradientRoutes, {context, gemm, grad, transposed},
                  {bias_gradient_route(context, gemm, aligned), context.policy().bias_gradient,
                   key_of(context, StepKind::kBiasGradient, {gemm.k(), gemm.n(), gemm.m()},
                          grad.dtype(), Activation::kNone, {gemm.out.dtype() != grad.dtype()})})[1];
}

TensorTriple linear_backward(const Tensor& grad_output, const MaybeTensor& input,
                             const MaybeTensor& weight, const MaybeTensor& saved,
                             std::string_view activation, bool bias_grad,
                             ScalarType parameter_dtype, const MaybeTensor& next_weight,
                             const MaybeTensor& addend, bool transposed, int64_t policy) {
  const Context context(grad_output.device(), backward_policy(policy));
  const Derivative derivative{parse_activation(activation),
                              matrix_of(or_undefined(saved), Order::kRowMajor)};
  TORCH_CHECK(
      saved.has_value() == (derivative.activation != Activation::kNone) && (saved || !next_weight),
      "the backward of '", activation, "' got the wrong saved tensors");
  const bool only_gemms = !saved && !bias_grad && !context.policy().batch_invariant;
  Matrix grad = matrix_of(grad_output, only_gemms ? Order::kAny : Order::kRowMajor);

  Tensor grad_bias;
  const bool left_to_bgradb = input && context.policy().bias_gradient == Route::kBgradB;
  const SumsDtype sums_dtype = bias_grad ? SumsDtype(parameter_dtype) : SumsDtype();
  const SumsDtype kernel_sums = left_to_bgradb ? SumsDtype() : sums_dtype;
  if (next_weight) {
    Results results = hidden_gradient(context, grad, matrix_of(*next_weight), derivative,
                                      sums_dtype, kernel_sums);
    grad = matrix_of(results[0]);
    grad_bias = std::move(results[1]);
  } else if (saved) {
    Matrix grad_pre = empty_matrix(context, grad.rows, grad.columns, grad.dtype());
    grad_bias = derive_and_sum(context, grad, derivative, grad_pre, kernel_sums);
    grad = std::move(grad_pre);
  }

  Gemm to_input;
  Gemm to_weight;
  if (weight) {
    at::DimVector sizes(grad_output.sizes());
    sizes.back() = weight->size(1);
    to_input = {.a = grad,
                .b = matrix_of(*weight),
                .out = matrix_of(context.empty(sizes, grad.dtype())),
                .c = matrix_of(or_undefined(addend), Order::kRowMajor)};
  }
  if (input) to_weight = weight_gemm(context, grad, matrix_of(*input), parameter_dtype, transposed);
  if (weight && input && grad.alignment() < 16 && would_pad(context, to_input)) {
    to_input.a = grad = with_padding(context, grad);
    (transposed ? to_weight.b : to_weight.a) = transposed ? grad : grad.t();
  }

  const bool input_first = weight && input_gradient_goes_first(to_input);
  if (input_first) multiply(context, to_input, {"grad_input"});
  if (bias_grad && !grad_bias.defined()) {
    grad_bias = weight_and_bias_gradient(context, to_weight, grad, parameter_dtype, transposed);
  } else if (input) {
    multiply(context, to_weight, {"grad_weight"});
  }
  if (weight && !input_first) multiply(context, to_input, {"grad_input"});
  const Tensor& grad_weight = to_weight.out.owner;
  return {to_input.out.owner, input && transposed ? grad_weight.t() : grad_weight, grad_bias};
}

TensorPair gate_backward(const Tensor& grad, const Tensor& gate, const MaybeTensor& up,
                         std::string_view activation, bool gate_first) {
  return run_gate_backward(Context(gate.device()), grad, gate, or_undefined(up),
                           parse_activation(activation), gate_first);
}

}  // namespace

TensorPair run_gate_backward(const Context& context, const Tensor& grad, const Tensor& gate,
                             const Tensor& up, Activation activation, bool gate_first) {
  const auto [pre, factor] = gate_and_up(gate, up, gate_first);
  check_alike("grad", grad, "gate", pre);
  check_alike("up", factor, "gate", pre);
  const auto empty = [&] { return context.empty(gate.sizes(), gate.scalar_type()); };
  TensorPair grads{empty(), up.defined() ? empty() : Tensor()};
  const auto [of_gate, of_up] = gate_and_up(std::get<0>(grads), std::get<1>(grads), gate_first);
  // The halves of a contiguous tensor are rows at a stride, so the outputs are not copied.
  const auto rows = [](const Tensor& tensor) { return matrix_of(tensor, Order::kRowMajor); };
  const Matrix pre_rows = rows(pre);
  lt::require(kernels::gate_backward(
                  {pre_rows.extent(), activation, rows(grad).as_rows(), pre_rows.as_rows(),
                   rows(factor).as_rows(), rows(of_gate).as_rows(), rows(of_up).as_rows()},
                  context.queue()),
              "the gate-backward kernel");
  return grads;
}

TORCH_LIBRARY_IMPL(torch_ltmatmul, CUDA, m) {
  m.impl("_linear_backward", linear_backward);
  m.impl("_gate_backward", gate_backward);
}

}  // namespace ltmatmul::ops
