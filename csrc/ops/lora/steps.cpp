// The schemas, references and shapes of steps.h's ops.
#include "ops/lora/steps.h"

#include <ATen/OpMathType.h>
#include <ATen/TensorOperators.h>
#include <ATen/ops/_unsafe_view.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/cat.h>

#include "common/lora.h"
#include "ops/core/activations.h"
#include "ops/core/dispatch.h"
#include "ops/linear/linear.h"

namespace ltmatmul::ops {
namespace {

Tensor stock_product(const Product& product) {
  const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
  const ScalarType sums = at::toOpMathType(product.dtype());
  const Tensor a = as_rows(product.a).to(sums);
  const Tensor b = as_rows(product.b).to(sums);
  const Tensor rows = (product.role == Role::kGradWeight ? a.t() : a)
                          .mm(product.role == Role::kForward ? b.t() : b);
  Tensor out = at::_unsafe_view_symint(rows.contiguous(), product.sizes());
  if (product.alpha != 1) out = out * product.alpha;
  if (product.addend.defined()) out = out + product.addend;
  return out.to(product.dtype()).contiguous();
}

Tensor meta_product(const Product& product) {
  return new_empty(product.a, product.sizes(), product.dtype());
}

// The shift of an int64 copies its sign.
Tensor shifted_down(const Tensor& bits, int shift) {
  return bits.bitwise_right_shift(shift).bitwise_and(static_cast<int64_t>(~uint64_t{0} >> shift));
}

Tensor stock_dropout(const Tensor& input, const Mask& mask, const Tensor& addend) {
  const c10::SymInt rows = rows_of(input);
  const c10::SymInt columns = input.sym_size(-1);
  const c10::SymInt counts = ceil_div(columns, 4);
  Tensor bits =
      at::arange(rows * counts, mask.seed.options()) + (mask.seed + mask.stream * kStreamLength);
  for (const auto [multiplier, shift] : {kFirstMix, kSecondMix, kThirdMix}) {
    bits = bits * static_cast<int64_t>(multiplier);
    bits = bits.bitwise_xor(shifted_down(bits, shift));
  }
  const Tensor threshold =
      (mask.seed.bitwise_and(0xFFFF) + dropout_threshold(mask.dropout)).bitwise_right_shift(16);
  const Tensor kept = bits.unsqueeze(1)
                          .bitwise_right_shift(at::arange(0, 64, 16, bits.options()))
                          .bitwise_and(0xFFFF)
                          .ge(threshold)
                          .reshape_symint(with_last_size(input, counts * 4))
                          .narrow_symint(-1, 0, columns);
  return (addend.defined() ? input * kept + addend : input * kept).contiguous();
}

Tensor meta_dropout(const Tensor& input, const Mask& /*mask*/, const Tensor& /*addend*/) {
  return empty_rows(input, input.sym_size(-1));
}

Hidden with_adapters(Hidden hidden, int64_t policy) {
  const auto add = [&](Tensor& out, const Tensor& low, const Tensor& b) {
    if (b.defined()) out = call::lora_product({.a = low, .b = b, .addend = out, .policy = policy});
  };
  add(hidden.first, hidden.first_low, hidden.first_b);
  add(hidden.up, hidden.up_low, hidden.up_b);
  return hidden;
}

// Calls an op whose arguments start with those of a Hidden.
template <typename Op, typename... Rest>
auto call_with(const Op& op, const Hidden& hidden, const Rest&... rest) {
  return op.call(hidden.first, or_nullopt(hidden.first_low), or_nullopt(hidden.first_b),
                 or_nullopt(hidden.up), or_nullopt(hidden.up_low), or_nullopt(hidden.up_b),
                 or_nullopt(hidden.last_a), or_nullopt(hidden.mask.seed), hidden.mask.stream,
                 hidden.mask.dropout, static_cast<int64_t>(hidden.kind),
                 static_cast<int64_t>(hidden.activation), hidden.gate_first, rest...);
}

}  // namespace

at::SymDimVector Product::sizes() const {
  if (role == Role::kGradWeight) return {a.sym_size(-1), b.sym_size(-1)};
  return with_last_size(a, b.sym_size(role == Role::kForward ? 0 : 1));
}

std::vector<Tensor> composed_factors(at::TensorList factors, ScalarType dtype, bool stacks) {
  std::vector<Tensor> copies;
  if (stacks) copies.push_back(at::cat(factors.slice(0, 2)).to(dtype).contiguous());
  for (const Tensor& factor : factors.slice(stacks ? 2 : 0)) {
    copies.push_back(factor.to(dtype, /*non_blocking=*/false, /*copy=*/true).contiguous());
  }
  return copies;
}

Tensor side_by_side(const Tensor& left, const Tensor& right) {
  if (left.defined() && right.defined()) return at::cat({left, right}, -1);
  return left.defined() ? left : right;
}

Tensor activated(const Hidden& hidden) {
  const std::string_view activation = name_of(hidden.activation);
  if (hidden.kind == LoraKind::kMlp) return call::activate(hidden.first, activation, std::nullopt);
  const auto [gate, up] = gate_and_up(hidden.first, hidden.up, hidden.gate_first);
  return call::activate(gate, activation, up);
}

TensorPair through_activation(const Hidden& hidden, const Tensor& grad) {
  if (hidden.kind == LoraKind::kMlp) {
    return {apply_derivative(grad, hidden.first, hidden.activation).contiguous(), {}};
  }
  return call::gate_backward(grad, hidden.first, or_nullopt(hidden.up), name_of(hidden.activation),
                             hidden.gate_first);
}

TensorPair composed_hidden(const Hidden& hidden, double last_scale) {
  const Tensor out = activated(with_adapters(hidden, 0));
  if (!hidden.last_a.defined()) return {out, {}};
  return {out, call::lora_product({.a = call::lora_dropout(out, hidden.mask),
                                   .b = hidden.last_a,
                                   .alpha = last_scale})};
}

HiddenGradients composed_hidden_backward(const HiddenBackward& args) {
  const Hidden hidden = with_adapters(args.hidden, args.policy);
  const auto back = [&](const Tensor& left, const Tensor& factor, double alpha,
                        const Tensor& addend = {}) -> Tensor {
    if (!factor.defined()) return {};
    return call::lora_product({Role::kGradInput, left, factor, alpha, addend, false, args.policy});
  };
  const auto over_tokens = [&](const Tensor& left, const Tensor& right) -> Tensor {
    if (!right.defined()) return {};
    return call::lora_product({Role::kGradWeight, left, right, 1, {}, args.wide, args.policy});
  };

  Tensor grad = args.grad;
  Tensor grad_last_a;
  if (hidden.last_a.defined()) {
    const Tensor& low = args.grad_last_low;
    grad_last_a = over_tokens(low, call::lora_dropout(activated(hidden), hidden.mask));
    grad = hidden.mask ? call::lora_dropout(back(low, hidden.last_a, 1), hidden.mask, grad)
                       : back(low, hidden.last_a, 1, grad);
  }
  const auto [grad_first, grad_up] = through_activation(hidden, grad);
  return {grad_first.is_same(args.grad) ? grad_first.clone() : grad_first,
          grad_up,
          side_by_side(back(grad_first, hidden.first_b, args.first_scale),
                       back(grad_up, hidden.up_b, args.up_scale)),
          over_tokens(grad_first, hidden.first_low),
          over_tokens(grad_up, hidden.up_low),
          grad_last_a};
}

namespace call {

Tensor lora_product(const Product& product) {
  return op_like<product_op<lora_product>>("_lora_product")
      .call(product.a, product.b, static_cast<int64_t>(product.role), product.alpha,
            or_nullopt(product.addend), product.wide, product.policy);
}

std::vector<Tensor> lora_factors(at::TensorList factors, ScalarType dtype, bool stacks) {
  return op_like<lora_factors>("_lora_factors").call(factors, dtype, stacks);
}

Tensor lora_dropout(const Tensor& input, const Mask& mask, const Tensor& addend) {
  if (!mask) return input;
  return op_like<dropout_op<lora_dropout>>("_lora_dropout")
      .call(input, mask.seed, mask.stream, mask.dropout, or_nullopt(addend));
}

TensorPair lora_hidden(const Hidden& hidden, double last_scale) {
  return call_with(op_like<hidden_op<lora_hidden>>("_lora_hidden"), hidden, last_scale);
}

HiddenGradients lora_hidden_backward(const HiddenBackward& args) {
  return call_with(op_like<hidden_backward_op<lora_hidden_backward>>("_lora_hidden_backward"),
                   args.hidden, args.grad, or_nullopt(args.grad_last_low), args.first_scale,
                   args.up_scale, args.wide, args.policy);
}

}  // namespace call

TORCH_LIBRARY_FRAGMENT(torch_ltmatmul, m) {
  const std::string hidden =
      "(Tensor first, Tensor? first_low, Tensor? first_b, Tensor? up, Tensor? up_low, "
      "Tensor? up_b, Tensor? last_a, Tensor? seed, int stream, float dropout, int kind, "
      "int activation, bool gate_first, ";
  define(m,
         "_lora_product(Tensor a, Tensor b, int role, float alpha, Tensor? addend, bool wide, "
         "int policy) -> Tensor");
  define(m, "_lora_factors(Tensor[] factors, ScalarType dtype, bool stacks) -> Tensor[]");
  define(m,
         "_lora_dropout(Tensor input, Tensor seed, int stream, float dropout, Tensor? addend) "
         "-> Tensor");
  define(m, ("_lora_hidden" + hidden + "float last_scale) -> (Tensor hidden, Tensor low)").c_str());
  define(m, ("_lora_hidden_backward" + hidden +
             "Tensor grad, Tensor? grad_last_low, float first_scale, float up_scale, bool wide, "
             "int policy) -> (Tensor first, Tensor up, Tensor lows, Tensor first_b, Tensor up_b, "
             "Tensor last_a)")
                .c_str());
}

TORCH_LIBRARY_IMPL(torch_ltmatmul, CPU, m) {
  m.impl("_lora_product", product_op<stock_product>);
  m.impl("_lora_dropout", dropout_op<stock_dropout>);
}

TORCH_LIBRARY_IMPL(torch_ltmatmul, Meta, m) {
  m.impl("_lora_product", product_op<meta_product>);
  m.impl("_lora_dropout", dropout_op<meta_dropout>);
}

TORCH_LIBRARY_IMPL(torch_ltmatmul, CompositeExplicitAutograd, m) {
  m.impl("_lora_factors", composed_factors);
  m.impl("_lora_hidden", hidden_op<composed_hidden>);
  m.impl("_lora_hidden_backward", hidden_backward_op<composed_hidden_backward>);
}

}  // namespace ltmatmul::ops
