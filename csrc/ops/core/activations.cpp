#include "ops/core/activations.h"

#include <ATen/OpMathType.h>
#include <ATen/TensorOperators.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/constant_pad_nd.h>
#include <ATen/ops/gelu.h>
#include <ATen/ops/gelu_backward.h>
#include <ATen/ops/silu.h>
#include <ATen/ops/threshold_backward.h>
#include <c10/util/StringUtil.h>

#include <algorithm>

namespace ltmatmul::ops {
namespace {

Tensor bit_positions(const Tensor& like) { return at::arange(8, like.options().dtype(at::kByte)); }

Tensor masked(const Tensor& grad, const Tensor& mask) {
  const Tensor bits = mask.unsqueeze(-1).bitwise_right_shift(bit_positions(mask)).bitwise_and(1);
  return grad.masked_fill(bits.flatten(-2).narrow(-1, 0, grad.size(-1)).eq(0), 0);
}

// at::silu_backward has no derivative of its own.
Tensor silu_derivative(const Tensor& grad, const Tensor& pre) {
  const Tensor x = pre.to(at::toOpMathType(pre.scalar_type()));
  const Tensor s = x.sigmoid();
  return (grad * s * (1 + x * (1 - s))).to(grad.scalar_type());
}

}  // namespace

Activation parse_activation(std::string_view name) {
  const auto& names = kernels::kActivationNames;
  const auto* const found = std::ranges::find(names, name);
  TORCH_CHECK_VALUE(found != names.end(), "activation must be one of ", c10::Join(", ", names),
                    ", but got '", name, "'");
  return static_cast<Activation>(found - names.begin());
}

std::optional<lt::Function> function_of(Activation activation) {
  for (const auto function :
       {lt::Function::kIdentity, lt::Function::kRelu, lt::Function::kGeluTanh}) {
    if (activation_of(function) == activation) return function;
  }
  return std::nullopt;
}

Activation activation_of(lt::Function function) {
  if (function == lt::Function::kIdentity) return Activation::kNone;
  return function == lt::Function::kRelu ? Activation::kRelu : Activation::kGeluTanh;
}

Tensor apply_activation(const Tensor& pre, Activation activation) {
  switch (activation) {
    case Activation::kNone:
      break;
    case Activation::kRelu:
      return pre.relu();
    case Activation::kGelu:
      return at::gelu(pre);
    case Activation::kGeluTanh:
      return at::gelu(pre, "tanh");
    case Activation::kSilu:
      return at::silu(pre);
  }
  return pre;
}

Tensor apply_derivative(const Tensor& grad, const Tensor& saved, Activation activation) {
  switch (activation) {
    case Activation::kNone:
      break;
    case Activation::kRelu:
      return saved.scalar_type() == at::kByte ? masked(grad, saved)
                                              : at::threshold_backward(grad, saved, 0);
    case Activation::kGelu:
      return at::gelu_backward(grad, saved);
    case Activation::kGeluTanh:
      return at::gelu_backward(grad, saved, "tanh");
    case Activation::kSilu:
      return silu_derivative(grad, saved);
  }
  return grad;
}

TensorPair gate_derivatives(const Tensor& grad, const Tensor& gate, const Tensor& up,
                            Activation activation) {
  return {apply_derivative(grad * up, gate, activation), grad * apply_activation(gate, activation)};
}

Tensor pack_mask(const Tensor& passes) {
  const int64_t bytes = lt::mask_bytes(passes.size(-1));
  const Tensor bits = at::constant_pad_nd(passes.to(at::kByte), {0, 8 * bytes - passes.size(-1)});
  return bits.unflatten(-1, {bytes, 8})
      .bitwise_left_shift(bit_positions(passes))
      .sum(-1, false, at::kByte)
      .contiguous();
}

}  // namespace ltmatmul::ops
