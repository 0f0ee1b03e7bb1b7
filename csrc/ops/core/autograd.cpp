#include "ops/core/autograd.h"

#include <algorithm>
#include <bit>

#include "ops/core/checks.h"
#include "ops/core/policy.h"

namespace ltmatmul::ops {
namespace {

bool is_traced(const Tensor& tensor) { return tensor.key_set().has(c10::DispatchKey::Python); }

bool is_column_major(const Tensor& weight) {
  return TORCH_STATICALLY_KNOWN_TRUE(weight.sym_stride(0).sym_eq(1)) &&
         !TORCH_STATICALLY_KNOWN_TRUE(weight.sym_stride(1).sym_eq(1));
}

}  // namespace

void Memo::write(AutogradContext* ctx, const Tensor& input, const Layers& layers,
                 const MaybeTensor& residual, Activation activation) {
  Notes notes{1, 0, activation, is_fp8(input.scalar_type()) ? at::kFloat : input.scalar_type()};
  for (const LayerSlot slot : {kFirst, kUp, kLast}) {
    const Layer* const layer = layers[slot];
    if (layer == nullptr) continue;
    notes.given |= (or_undefined(layer->bias).defined() ? 3U : 1U) << weight_at(slot);
    if (layer->trained_weight.scalar_type() == at::kFloat) notes.parameter_dtype = at::kFloat;
    if (is_column_major(layer->trained_weight)) notes.transposed |= 1U << slot;
  }
  if (or_undefined(residual).defined()) notes.given |= 1U << kResidualAt;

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

bool needs_composition(const variable_list& grads) {
  const auto is_defined = [](const Tensor& grad) { return grad.defined(); };
  return at::GradMode::is_enabled() || !grads[0].defined() || !is_native(grads[0]) ||
         std::any_of(grads.begin() + 1, grads.end(), is_defined);
}

Tensor copied_in_graph(const Tensor& grad) {
  return is_traced(grad) && grad.dim() > 2 ? as_rows(grad).view_symint(grad.sym_sizes()) : grad;
}

}  // namespace ltmatmul::ops
