// The backward is made of differentiable ops throughout, so it serves higher derivatives too.
#include <ATen/TensorOperators.h>
#include <torch/library.h>

#include "ops/core/activations.h"
#include "ops/core/autocast.h"
#include "ops/core/autograd.h"
#include "ops/matmul/matmul.h"

namespace ltmatmul::ops {
namespace {

Tensor scaled_product(const Tensor& a, const Tensor& b, const at::Scalar& alpha) {
  return std::get<0>(call::matmul_epilogue({.a = a, .b = b, .alpha = alpha}));
}

// The gradient of b. If all batches share it, one long product takes the place of their sum.
Tensor right_gradient(const Tensor& a, const Tensor& grad, bool shared, const at::Scalar& alpha) {
  return shared ? scaled_product(as_rows(a).t(), as_rows(grad), alpha)
                : scaled_product(a.transpose(-1, -2), grad, alpha);
}

}  // namespace

// Autograd sums each gradient over the dimensions that were broadcast, and casts it.
struct MatmulFunction : torch::autograd::Function<MatmulFunction> {
  static constexpr bool is_traceable = true;

  static variable_list forward(AutogradContext* ctx, const Tensor& a, const Tensor& b,
                               const MaybeTensor& /*bias*/, const MaybeTensor& c,
                               const MaybeTensor& /*aux*/, const MatmulArgs& args) {
    const at::AutoDispatchBelowADInplaceOrView below_autograd;
    const lt::EpilogueInfo& epilogue = parse_epilogue(args.epilogue);
    const bool scaled = args.a_scale.defined() || args.c_scale.defined();
    const bool gelu =
        !scaled && epilogue.is_forward() && epilogue.function == lt::Function::kGeluTanh;
    MatmulArgs keeping = args;
    if (gelu)
      keeping.epilogue =
          lt::info(lt::epilogue_of(epilogue.function, lt::Aux::kWritten, epilogue.vector)).name;
    const auto [out, written, sums, amax] = call::matmul_epilogue(keeping);

    ctx->set_materialize_grads(false);
    ctx->saved_data["epilogue"] = static_cast<int64_t>(epilogue.epilogue);
    ctx->saved_data["scaled"] = scaled;
    ctx->saved_data["alpha"] = args.alpha;
    ctx->saved_data["beta"] = args.beta;
    ctx->saved_data["has_c"] = c.has_value();
    ctx->saved_data["shared_b"] = b.dim() == 2;
    ctx->save_for_backward(
        {only_if(b.requires_grad(), a), only_if(a.requires_grad(), b),
         only_if(epilogue.function != lt::Function::kIdentity, gelu ? written : out)});
    return {out, written, sums, amax};
  }

  static variable_list backward(AutogradContext* ctx, const variable_list& grads) {
    const auto& epilogue = lt::info(static_cast<lt::Epilogue>(ctx->saved_data["epilogue"].toInt()));
    TORCH_CHECK(epilogue.is_forward(), "only the forward epilogues are differentiable, but a ",
                "gradient reached the output of '", epilogue.name, "'");
    TORCH_CHECK(!ctx->saved_data["scaled"].toBool(),
                "matmul_epilogue is not differentiable with scales; linear_fp8 is");
    const variable_list saved = ctx->get_saved_variables();
    const auto& [a, b, kept] = std::tie(saved[0], saved[1], saved[2]);
    const at::Scalar alpha = ctx->saved_data["alpha"].toScalar();

    Tensor grad;
    if (grads[0].defined())
      grad = apply_derivative(grads[0], kept, activation_of(epilogue.function));
    if (epilogue.function == lt::Function::kGeluTanh && grads[1].defined()) {
      grad = grad.defined() ? grad + grads[1] : grads[1];
    }
    variable_list result(6);
    if (!grad.defined()) return result;

    size_t edge = 0;  // autograd numbers only the arguments that were given
    if (ctx->needs_input_grad(edge++)) {
      result[0] = scaled_product(grad.to(b.scalar_type()), b.transpose(-1, -2), alpha);
    }
    if (ctx->needs_input_grad(edge++)) {
      result[1] =
          right_gradient(a, grad.to(a.scalar_type()), ctx->saved_data["shared_b"].toBool(), alpha);
    }
    if (epilogue.adds_bias() && ctx->needs_input_grad(edge++)) result[2] = grad.sum(-2);
    if (ctx->saved_data["has_c"].toBool() && ctx->needs_input_grad(edge)) {
      result[3] = grad * ctx->saved_data["beta"].toScalar();
    }
    return result;
  }
};

namespace {

MatmulOutputs tracked_matmul(const MatmulArgs& args) {
  bool native = true;
  bool tracked = false;
  for (const Tensor* operand : {&args.a, &args.b, &args.bias, &args.aux, &args.c}) {
    if (!operand->defined() || !operand->is_floating_point()) continue;
    native = native && (is_native(*operand) || is_fp8(operand->scalar_type()));
    tracked = tracked || operand->requires_grad();
  }
  if (!native) return stock_matmul_epilogue(args);
  for (const Tensor* scale : {&args.a_scale, &args.b_scale, &args.c_scale, &args.out_scale})
    check_constant("a scale", *scale);
  if (!tracked || !at::GradMode::is_enabled()) {
    const at::AutoDispatchBelowADInplaceOrView below_autograd;
    return call::matmul_epilogue(args);
  }

  const lt::EpilogueInfo& info = parse_epilogue(args.epilogue);
  const variable_list outputs = MatmulFunction::apply(
      args.a, args.b, or_nullopt(args.bias), or_nullopt(args.c), or_nullopt(args.aux), args);
  const auto if_written = [&](bool written, const Tensor& tensor) {
    return written ? tensor : tensor.new_empty({0});
  };
  return {outputs[0], if_written(info.aux == lt::Aux::kWritten, outputs[1]),
          if_written(info.writes_sum(), outputs[2]), outputs[3].detach()};
}

template <c10::DeviceType kDevice>
MatmulOutputs cast_matmul(const MatmulArgs& given) {
  const Caster cast(kDevice);
  MatmulArgs args = given;
  args.a = cast(args.a);
  args.b = cast(args.b);
  for (Tensor* extra : {&args.bias, &args.aux, &args.c}) {
    if (extra->defined() && extra->scalar_type() != args.out_dtype) *extra = cast(*extra);
  }
  return call::matmul_epilogue(args);
}

}  // namespace

TORCH_LIBRARY_IMPL(torch_ltmatmul, Autograd, m) {
  m.impl("lt_matmul_epilogue", matmul_op<tracked_matmul>);
}

TORCH_LIBRARY_IMPL(torch_ltmatmul, AutocastCPU, m) {
  m.impl("lt_matmul_epilogue", matmul_op<cast_matmul<at::kCPU>>);
}
TORCH_LIBRARY_IMPL(torch_ltmatmul, AutocastCUDA, m) {
  m.impl("lt_matmul_epilogue", matmul_op<cast_matmul<at::kCUDA>>);
}

}  // namespace ltmatmul::ops
