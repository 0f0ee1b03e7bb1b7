#include "ops/core/autograd.h"

#include <ATen/TensorOperators.h>

#include <algorithm>
#include <bit>

#include "ops/blocks/composed.h"
#include "ops/core/activations.h"
#include "ops/core/dispatch.h"
#include "ops/core/policy.h"

namespace ltmatmul::ops {
namespace {

bool is_traced(const Tensor& tensor) { return tensor.key_set().has(c10::DispatchKey::Python); }

bool is_column_major(const Tensor& weight) {
  return TORCH_STATICALLY_KNOWN_TRUE(weight.sym_stride(0).sym_eq(1)) &&
         !TORCH_STATICALLY_KNOWN_TRUE(weight.sym_stride(1).sym_eq(1));
}

Tensor sum_of_defined(const Tensor& a, const Tensor& b) {
  if (a.defined() && b.defined()) return a + b;
  return a.defined() ? a : b;
}

TensorTriple composed_backward(const LayerBackward& args, const Memo& memo) {
  Tensor grad = args.grad;
  if (grad.defined()) {
    if (args.next_weight.defined()) grad = call::linear(grad, args.next_weight.t());
    grad = apply_derivative(grad, args.saved, args.activation);
  }
  grad = sum_of_defined(grad, args.grad_saved);
  if (!grad.defined()) return {args.addend, {}, {}};

  auto [grad_input, grad_weight, grad_bias] = TensorTriple();
  if (args.weight.defined()) {
    grad_input = sum_of_defined(call::linear(grad, args.weight.t()), args.addend);
  }
  if (memo.wants_weight(args.layer)) {
    grad_weight = call::linear(as_rows(grad).t(), as_rows(args.input).t());
  }
  if (memo.wants_bias(args.layer)) grad_bias = as_rows(grad).sum(0);
  return {grad_input, grad_weight, grad_bias};
}

}  // namespace

void Memo::write(AutogradContext* ctx, const Tensor& input, c10::ArrayRef<const Layer*> layers,
                 const MaybeTensor& residual, Activation activation) {
  const ScalarType dtype = is_fp8(input.scalar_type()) ? at::kFloat : input.scalar_type();
  Notes notes{1, activation, dtype, 0, 0};
  unsigned position = 1;
  for (const Layer* layer : layers) {
    notes.given |= (layer->bias ? 3U : 1U) << position;
    position += 2;
    if (layer->trained_weight.scalar_type() == at::kFloat) notes.parameter_dtype = at::kFloat;
    if (is_column_major(layer->trained_weight)) notes.transposed |= 1U << notes.layers;
    ++notes.layers;
  }
  if (residual) notes.given |= 1U << position;

  // A traced graph outlives the blocks that it was traced in, so it must not keep their policy.
  ctx->saved_data["notes"] = std::bit_cast<int64_t>(notes);
  ctx->saved_data["policy"] =
      std::bit_cast<int64_t>(is_traced(input) ? Policy() : current_policy());
  ctx->set_materialize_grads(false);
}

Memo::Memo(AutogradContext* ctx)
    : notes_(std::bit_cast<Notes>(ctx->saved_data["notes"].toInt())),
      policy_(ctx->saved_data["policy"].toInt()) {
  size_t edge = 0;  // autograd numbers only the arguments that were given
  for (size_t position = 0; position < wanted_.size(); ++position) {
    if ((notes_.given >> position & 1U) != 0) wanted_[position] = ctx->needs_input_grad(edge++);
  }
}

variable_list Memo::of_given(const Gradients& gradients) const {
  variable_list given;
  for (size_t position = 0; position < gradients.size(); ++position) {
    if ((notes_.given >> position & 1U) != 0) given.push_back(gradients[position]);
  }
  return given;
}

bool needs_composition(const variable_list& grads) {
  const auto is_defined = [](const Tensor& grad) { return grad.defined(); };
  return at::GradMode::is_enabled() || !grads[0].defined() || !is_native(grads[0]) ||
         std::any_of(grads.begin() + 1, grads.end(), is_defined);
}

Tensor copied_in_graph(const Tensor& grad) {
  return is_traced(grad) && grad.dim() > 2 ? as_rows(grad).view_symint(grad.sym_sizes()) : grad;
}

TensorTriple layer_backward(const LayerBackward& args, const Memo& memo, bool composed) {
  const bool weight = memo.wants_weight(args.layer);
  const bool bias = memo.wants_bias(args.layer);
  if (!args.weight.defined() && !weight && !bias) return {};
  if (composed) return composed_backward(args, memo);
  const at::AutoDispatchBelowADInplaceOrView below_autograd;
  return call::linear_backward(copied_in_graph(args.grad), or_nullopt(only_if(weight, args.input)),
                               or_nullopt(args.weight), or_nullopt(args.saved),
                               name_of(args.activation), bias, memo.parameter_dtype(),
                               or_nullopt(args.next_weight), or_nullopt(args.addend),
                               memo.is_transposed(args.layer), memo.policy());
}

}  // namespace ltmatmul::ops
