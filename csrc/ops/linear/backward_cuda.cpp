// A layer's backward in three steps: the gradient of the pre-activation, then of weight and bias,
// then of the input. The bias gradient is made by the first step that can do it in passing.
#include <torch/library.h>

#include "lt/error.h"
#include "ops/core/activations.h"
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
// `kernel_sums` is `sums_dtype`, unless our kernels are to leave the bias to BGRADB.
Results hidden_gradient(const Context& context, const Matrix& grad, const Matrix& next_weight,
                        const Derivative& derivative, SumsDtype sums_dtype, SumsDtype kernel_sums) {
  const Activation activation = derivative.activation;
  const bool relu = activation == Activation::kRelu;
  const Gemm plain{grad, next_weight,
                   empty_matrix(context, grad.rows, next_weight.columns, grad.dtype())};

  const auto run = [&](Route route, bool timed) -> std::optional<Results> {
    const Label label{"grad_hidden", route};
    if (route == Route::kUnfused) {
      multiply(context, plain, label);
      return Results{plain.out.owner,
                     derive_and_sum(context, plain.out, derivative, plain.out, kernel_sums)};
    }
    const bool sums = route == Route::kDgeluBgrad || route == Route::kDreluBgrad;
    Gemm fused = plain;
    fused.epilogue =
        lt::epilogue_of(relu ? lt::Function::kRelu : lt::Function::kGeluTanh, lt::Aux::kRead,
                        sums ? lt::Vector::kSumOfOutput : lt::Vector::kUnused);
    fused.aux = derivative.saved;
    if (sums) fused.vector = matrix_of(context.empty({plain.n()}, grad.dtype()));
    if (!try_multiply(context, fused, label)) return std::nullopt;
    if (sums && sums_dtype) return Results{plain.out.owner, fused.vector.owner.to(*sums_dtype)};
    return Results{plain.out.owner,
                   timed ? column_sums(context, plain.out, kernel_sums) : Tensor()};
  };

  const bool fusable =
      relu ? derivative.saved.dtype() == at::kByte : activation == Activation::kGeluTanh;
  const Step step = step_of(context, StepKind::kHiddenGradient, {plain.m(), plain.k(), plain.n()},
                            grad.dtype(), activation, {kernel_sums.has_value()});
  const Routes routes =
      hidden_gradient_routes(context, plain, activation, fusable, runs_aligned(context, plain));
  const Route forced = relu ? context.policy().relu_gradient : context.policy().gelu_gradient;
  return run_step(context, step, routes, forced, run).value_or(Results());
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

// Runs the weight gradient's GEMM, and returns the bias gradient.
Tensor weight_and_bias_gradient(const Context& context, const Gemm& gemm, const Matrix& grad,
                                bool transposed) {
  const ScalarType dtype = gemm.out.dtype();
  const auto run = [&](Route route, bool /*timed*/) -> std::optional<Results> {
    const Label label{"grad_weight", route};
    if (route == Route::kColumnSum) {
      Tensor sums = column_sums(context, grad, dtype);
      multiply(context, gemm, label);
      return Results{gemm.out.owner, std::move(sums)};
    }
    Gemm summing = gemm;
    summing.epilogue = lt::Epilogue::kBgradA;  // the caller's a is the library's B
    summing.vector = matrix_of(context.empty({grad.columns}, dtype));
    if (!try_multiply(context, summing, label)) return std::nullopt;
    return Results{gemm.out.owner, summing.vector.owner};
  };
  const Step step = step_of(context, StepKind::kBiasGradient, {gemm.k(), gemm.n(), gemm.m()},
                            grad.dtype(), Activation::kNone, {dtype != grad.dtype()});
  const Routes routes = bias_gradient_routes(context, gemm, transposed,
                                             grad.alignment() == 16 && gemm.b.alignment() == 16);
  return run_step(context, step, routes, context.policy().bias_gradient, run)
      .value_or(Results())[1];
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

  const bool bias_is_left = bias_grad && !grad_bias.defined();
  if (input && bias_is_left) {
    grad_bias = weight_and_bias_gradient(context, to_weight, grad, transposed);
  } else if (input) {
    multiply(context, to_weight, {"grad_weight"});
  } else if (bias_is_left) {
    grad_bias = column_sums(context, grad, parameter_dtype);
  }
  if (weight) multiply(context, to_input, {"grad_input"});
  const Tensor& grad_weight = to_weight.out.owner;
  return {to_input.out.owner, input && transposed ? grad_weight.t() : grad_weight, grad_bias};
}

}  // namespace

TORCH_LIBRARY_IMPL(torch_ltmatmul, CUDA, m) { m.impl("_linear_backward", linear_backward); }

}  // namespace ltmatmul::ops
