// The CUDA kernels of the ops that are one layer's forward.
#include <torch/library.h>

#include "ops/blocks/composed.h"
#include "ops/core/activations.h"
#include "ops/core/checks.h"
#include "ops/fp8/cast.h"
#include "ops/fp8/steps.h"
#include "ops/routes/forward.h"

namespace ltmatmul::ops {
namespace {

Order order_of_input(const Context& context) {
  return context.policy().batch_invariant ? Order::kRowMajor : Order::kAny;
}

TensorPair forward(const Tensor& input, const Tensor& weight, const Tensor& bias,
                   Activation activation, const Tensor& residual, Keep keep) {
  check_linear(input, weight, bias, residual);
  const Context context(input.device());
  Tail tail{at::DimVector(input.sizes()), input.scalar_type(), bias, residual, activation, keep};
  tail.sizes.back() = weight.size(0);
  Gemm layer{.a = matrix_of(input, order_of_input(context)), .b = matrix_of(weight).t()};
  return run_layer(context, layer, std::move(tail));
}

TensorPair forward_fp8(const Fp8Gemm& args) {
  constexpr std::array kOps{"forward", "grad_input", "grad_weight"};
  const Context context(args.a.data.device(), backward_policy(args.policy));
  const Quantized a = without_padding(args.a);
  const Quantized b = without_padding(args.b);
  Gemm layer{.a = matrix_of(args.a.data),
             .b = matrix_of(args.b.data).t(),
             .tokens = args.role == Role::kGradWeight ? Tokens::kInner : Tokens::kRows,
             .a_scale = {a.scale, grain_of(a)},
             .b_scale = {b.scale, grain_of(b)},
             .fast_accum = args.fast_accum};
  return run_layer(
      context, layer,
      {at::DimVector(C10_AS_INTARRAYREF_SLOW(args.sizes)), args.dtype, args.bias, args.residual,
       args.activation, args.keep_pre ? Keep::kPreActivation : Keep::kNothing,
       kOps.at(static_cast<size_t>(args.role))});
}

Tensor linear(const Tensor& input, const Tensor& weight, const MaybeTensor& bias,
              std::string_view activation, const MaybeTensor& residual) {
  if (Tensor out = linear_detour(input, weight, bias, activation, residual); out.defined()) {
    return out;
  }
  return std::get<0>(forward(input, weight, or_undefined(bias), parse_activation(activation),
                             or_undefined(residual), Keep::kNothing));
}

TensorPair linear_forward(const Tensor& input, const Tensor& weight, const MaybeTensor& bias,
                          std::string_view activation, const MaybeTensor& residual, bool mask) {
  const Activation function = parse_activation(activation);
  TORCH_CHECK(mask ? function == Activation::kRelu : function != Activation::kNone, "there is no ",
              mask ? "mask" : "pre-activation", " to keep for '", activation, "'");
  return forward(input, weight, or_undefined(bias), function, or_undefined(residual),
                 mask ? Keep::kMask : Keep::kPreActivation);
}

}  // namespace

TORCH_LIBRARY_IMPL(torch_ltmatmul, CUDA, m) {
  m.impl("lt_linear", linear);
  m.impl("_linear_forward", linear_forward);
  m.impl("_gemm_fp8", gemm_fp8_op<forward_fp8>);
}

}  // namespace ltmatmul::ops
