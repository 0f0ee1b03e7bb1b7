// The backward is made of differentiable ops throughout, so it serves higher derivatives too.
#include <ATen/TensorOperators.h>
#include <torch/library.h>

#include "ops/activations.h"
#include "ops/autograd/layer_backward.h"
#include "ops/composed.h"
#include "ops/dispatch.h"

namespace ltmatmul::ops {
namespace {

Tensor scaled_product(const Tensor& a, const Tensor& b, const at::Scalar& alpha) {
  return std::get<0>(call::matmul_epilogue(a, b, "none", std::nullopt, std::nullopt, std::nullopt,
                                           alpha, 1, std::nullopt));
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
                               const MaybeTensor& bias, const MaybeTensor& c,
                               const MaybeTensor& aux, lt::Epilogue name, const at::Scalar& alpha,
                               const at::Scalar& beta, std::optional<ScalarType> out_dtype) {
    const at::AutoDispatchBelowADInplaceOrView below_autograd;
    const lt::EpilogueInfo& epilogue = lt::info(name);
    const bool gelu = epilogue.is_forward() && epilogue.function == lt::Function::kGeluTanh;
    const lt::Epilogue keeping =
        gelu ? lt::epilogue_of(epilogue.function, lt::Aux::kWritten, epilogue.vector) : name;
    const auto [out, written, sums, amax] =
        call::matmul_epilogue(a, b, lt::info(keeping).name, bias, aux, c, alpha, beta, out_dtype);

    ctx->set_materialize_grads(false);
    ctx->saved_data["epilogue"] = static_cast<int64_t>(name);
    ctx->saved_data["alpha"] = alpha;
    ctx->saved_data["beta"] = beta;
    ctx->saved_data["has_c"] = c.has_value();
    ctx->saved_data["shared_b"] = b.dim() == 2;
    ctx->save_for_backward(
        {only_if(b.requires_grad(), a), only_if(a.requires_grad(), b),
         only_if(epilogue.function != lt::Function::kIdentity, gelu ? written : out)});
    return {out, written, sums};
  }

  static variable_list backward(AutogradContext* ctx, const variable_list& grads) {
    const auto& epilogue = lt::info(static_cast<lt::Epilogue>(ctx->saved_data["epilogue"].toInt()));
    TORCH_CHECK(epilogue.is_forward(), "only the forward epilogues are differentiable, but a ",
                "gradient reached the output of '", epilogue.name, "'");
    const variable_list saved = ctx->get_saved_variables();
    const auto& [a, b, kept] = std::tie(saved[0], saved[1], saved[2]);
    const at::Scalar alpha = ctx->saved_data["alpha"].toScalar();

    Tensor grad;
    if (grads[0].defined())
      grad = apply_derivative(grads[0], kept, activation_of(epilogue.function));
    if (epilogue.function == lt::Function::kGeluTanh && grads[1].defined()) {
      grad = grad.defined() ? grad + grads[1] : grads[1];
    }
    variable_list result(9);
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

MatmulOutputs matmul_epilogue(const Tensor& a, const Tensor& b, std::string_view epilogue,
                              const MaybeTensor& bias, const MaybeTensor& aux, const MaybeTensor& c,
                              const at::Scalar& alpha, const at::Scalar& beta,
                              std::optional<ScalarType> out_dtype) {
  bool native = true;
  bool tracked = false;
  for (const Tensor* operand :
       {&a, &b, &or_undefined(bias), &or_undefined(aux), &or_undefined(c)}) {
    if (!operand->defined() || !operand->is_floating_point()) continue;
    native = native && is_native(*operand);
    tracked = tracked || operand->requires_grad();
  }
  if (!native) return stock_matmul_epilogue(a, b, epilogue, bias, aux, c, alpha, beta, out_dtype);
  if (!tracked || !at::GradMode::is_enabled()) {
    const at::AutoDispatchBelowADInplaceOrView below_autograd;
    return call::matmul_epilogue(a, b, epilogue, bias, aux, c, alpha, beta, out_dtype);
  }

  const lt::EpilogueInfo& info = parse_epilogue(epilogue);
  const auto given = [](const MaybeTensor& tensor) { return or_nullopt(or_undefined(tensor)); };
  const variable_list outputs = MatmulFunction::apply(a, b, given(bias), given(c), given(aux),
                                                      info.epilogue, alpha, beta, out_dtype);
  const auto absent = [&](ScalarType dtype) { return a.new_empty({0}, a.options().dtype(dtype)); };
  return {outputs[0], info.aux == lt::Aux::kWritten ? outputs[1] : absent(outputs[1].scalar_type()),
          info.writes_sum() ? outputs[2] : absent(outputs[2].scalar_type()), absent(at::kFloat)};
}

}  // namespace

TORCH_LIBRARY_IMPL(torch_ltmatmul, Autograd, m) { m.impl("lt_matmul_epilogue", matmul_epilogue); }

}  // namespace ltmatmul::ops
