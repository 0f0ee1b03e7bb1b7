#include "ops/core/activations.h"

#include <ATen/OpMathType.h>
#include <ATen/TensorOperators.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/constant_pad_nd.h>
#include <ATen/ops/gelu.h>
#include <ATen/ops/gelu_backward.h>
#include <ATen/ops/pow.h>
#include <ATen/ops/rsub.h>
#include <ATen/ops/silu.h>
#include <ATen/ops/threshold_backward.h>

#include <algorithm>

namespace ltmatmul::ops {
namespace {

// Masks are packed by arithmetic, because ONNX has few bitwise ops.
Tensor bit_values(const Tensor& like) {
  return at::pow(2, at::arange(8, like.options().dtype(at::kLong)));
}

Tensor masked(const Tensor& grad, const Tensor& mask) {
  const Tensor bits = mask.to(at::kLong).unsqueeze(-1).div(bit_values(mask), "floor").remainder(2);
  return grad.masked_fill(bits.flatten(-2).slice_symint(-1, 0, grad.sym_size(-1)).eq(0), 0);
}

Tensor widened(const Tensor& tensor) { return tensor.to(at::toOpMathType(tensor.scalar_type())); }

// at::silu_backward has no derivative of its own, and C++'s `1 - s` works in place.
Tensor silu_derivative(const Tensor& grad, const Tensor& pre) {
  const Tensor x = widened(pre);
  const Tensor s = x.sigmoid();
  return (grad * s * (1 + x * at::rsub(s, 1))).to(grad.scalar_type());
}

struct ActivationRow {
  std::string_view name;
  Tensor (*value)(const Tensor& x);
  Tensor (*derivative)(const Tensor& grad, const Tensor& x);  // times grad
};

// In the order of the enum.
constexpr auto kActivations = std::to_array<ActivationRow>({
    {"none", [](auto& x) { return x; }, [](auto& grad, auto& /*x*/) { return grad; }},
    {"relu", [](auto& x) { return x.relu(); },
     [](auto& grad, auto& x) {
       return x.scalar_type() == at::kByte ? masked(grad, x) : at::threshold_backward(grad, x, 0);
     }},
    {"gelu", [](auto& x) { return at::gelu(x); },
     [](auto& grad, auto& x) { return at::gelu_backward(grad, x); }},
    {"gelu_tanh", [](auto& x) { return at::gelu(x, "tanh"); },
     [](auto& grad, auto& x) { return at::gelu_backward(grad, x, "tanh"); }},
    {"silu", at::silu, silu_derivative},
    {"relu2", [](auto& x) { return x.relu().square(); },
     [](auto& grad, auto& x) {
       return at::threshold_backward(grad * (2 * widened(x).relu()), widened(x), 0)
           .to(grad.scalar_type());
     }},
    {"quick_gelu", [](auto& x) { return (x * (1.702 * widened(x)).sigmoid()).to(x.scalar_type()); },
     [](auto& grad, auto& x) { return silu_derivative(grad, 1.702 * widened(x)); }},
});

const ActivationRow& row_of(Activation activation) {
  const auto number = static_cast<size_t>(activation);
  TORCH_CHECK_VALUE(number < kActivations.size(), "there is no activation number ", number);
  return kActivations[number];
}

}  // namespace

Activation parse_activation(std::string_view name) {
  const auto* const found = std::ranges::find(kActivations, name, &ActivationRow::name);
  if (found != kActivations.end()) return static_cast<Activation>(found - kActivations.begin());
  std::string names;
  for (const ActivationRow& row : kActivations) names.append(row.name).append(", ");
  C10_THROW_ERROR(ValueError,
                  c10::str("activation must be one of ", names, "but got '", name, "'"));
}

std::string_view name_of(Activation activation) { return row_of(activation).name; }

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
  return row_of(activation).value(pre);
}

Tensor apply_derivative(const Tensor& grad, const Tensor& saved, Activation activation) {
  return row_of(activation).derivative(grad, saved);
}

TensorPair gate_and_up(const Tensor& gate, const Tensor& up, bool gate_first) {
  if (up.defined()) return {gate, up};
  const std::vector<Tensor> halves = gate.chunk(2, -1);
  return {halves.at(gate_first ? 0 : 1), halves.at(gate_first ? 1 : 0)};
}

TensorPair gate_derivatives(const Tensor& grad, const Tensor& gate, const Tensor& up,
                            Activation activation, bool gate_first) {
  const auto [pre, factor] = gate_and_up(gate, up, gate_first);
  const Tensor of_gate = apply_derivative(grad * factor, pre, activation);
  const Tensor of_up = grad * apply_activation(pre, activation);
  if (up.defined()) return {of_gate, of_up};
  return {gate_first ? at::cat({of_gate, of_up}, -1) : at::cat({of_up, of_gate}, -1), Tensor()};
}

Tensor pack_mask(const Tensor& passes) {
  const c10::SymInt columns = passes.sym_size(-1);
  const c10::SymInt bytes = lt::mask_bytes(columns);
  const Tensor bits = at::constant_pad_nd_symint(passes.to(at::kLong), {0, bytes * 8 - columns});
  return (bits.unflatten_symint(-1, {bytes, 8}) * bit_values(passes))
      .sum(-1)
      .to(at::kByte)
      .contiguous();
}

}  // namespace ltmatmul::ops
