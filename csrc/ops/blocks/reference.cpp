// The blocks' schemas, and their meaning in terms of other ops, which also gives their shapes.
#include <ATen/TensorOperators.h>
#include <ATen/autocast_mode.h>
#include <c10/core/impl/TorchDispatchModeTLS.h>

#include "ops/blocks/blocks.h"
#include "ops/core/activations.h"
#include "ops/core/checks.h"
#include "ops/core/dispatch.h"
#include "ops/linear/linear.h"

namespace ltmatmul::ops {
namespace {

bool awaits_autocast(const Tensor& input) {
  return (input.is_cuda() || input.is_cpu()) &&
         at::autocast::is_autocast_enabled(input.device().type());
}

Tensor hidden_of(const Block& block) {
  // Under torch.func this runs above autograd and autocast, and the private op has neither.
  if (block.kind != BlockKind::kMlp && is_ordinary(block) && !awaits_autocast(block.input) &&
      !(at::GradMode::is_enabled() && block.tracks_hidden())) {
    return std::get<0>(call::gated_forward(block, /*keep=*/false));
  }
  return hidden_by_layers(block, [&](const Layer& layer, std::string_view activation) {
    return call::linear(block.input, layer.weight, layer.bias, activation);
  });
}

TensorTriple gated_forward(const Tensor& input, const Tensor& gate_weight,
                           const MaybeTensor& gate_bias, const MaybeTensor& up_weight,
                           const MaybeTensor& up_bias, std::string_view activation, bool keep,
                           bool gate_first) {
  const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
  parse_activation(activation);  // the meta kernel of _activate does not
  const Tensor gate = call::linear(input, gate_weight, gate_bias);
  const Tensor up = up_weight ? call::linear(input, *up_weight, up_bias) : Tensor();
  const auto [pre, factor] = gate_and_up(gate, up, gate_first);
  return {call::activate(pre, activation, factor), only_if(keep, gate), only_if(keep, up)};
}

TensorPair gated_backward(const Tensor& grad, const Tensor& down_weight, const Tensor& gate,
                          const MaybeTensor& up, std::string_view activation, int64_t /*policy*/,
                          bool gate_first) {
  const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
  return call::gate_backward(call::linear(grad, down_weight.t()), gate, up, activation, gate_first);
}

}  // namespace

Tensor composed_block(const Block& block) {
  if (block.fp8) return fp8_block(block);
  check_block(block);
  return call::linear(hidden_of(block), block.last.weight, block.last.bias, "none", block.residual);
}

const Layer& Block::up_or_none() const {
  static const auto* const no_bias = new MaybeTensor;
  static const Layer none{or_undefined(*no_bias), *no_bias};
  return up != nullptr ? *up : none;
}

void check_block(const Block& block) {
  const Tensor& first = block.first.weight;
  const Tensor& last = block.last.weight;
  const bool are_matrices = first.dim() == 2 && last.dim() == 2;
  switch (block.kind) {
    case BlockKind::kMlp:
      if (are_matrices) check_chain("weight1", first, "weight2", last);
      break;
    case BlockKind::kGated:
      check_same_sizes("up_weight", block.up->weight, "gate_weight", first);
      if (are_matrices) check_chain("gate_weight", first, "down_weight", last);
      break;
    case BlockKind::kPacked:
      TORCH_CHECK(are_matrices && first.sym_size(0) == last.sym_size(1) * 2,
                  "gate_up_weight [2H, K] and down_weight [N, H] do not match: got ",
                  describe(first), " and ", describe(last));
      break;
  }
}

bool is_ordinary(const Block& block) {
  return is_native(block.input) && is_native(or_undefined(block.residual)) &&
         std::ranges::all_of(block.layers(), [](const Layer* layer) {
           return layer == nullptr || is_ordinary_layer(layer->weight, or_undefined(layer->bias));
         });
}

Tensor hidden_by_layers(
    const Block& block,
    c10::function_ref<Tensor(const Layer&, std::string_view activation)> apply) {
  if (block.kind == BlockKind::kPacked) {
    const auto [gate, up] = gate_and_up(apply(block.first, "none"), {}, block.gate_first);
    return apply_activation(gate, parse_activation(block.activation)) * up;
  }
  Tensor first = apply(block.first, block.activation);
  return block.kind == BlockKind::kMlp ? std::move(first) : first * apply(*block.up, "none");
}

Tensor call::block(const Block& block) {
  const auto& [kind, input, first, up, last, activation, residual, recompute, fp8, gate_first] =
      block;
  if (kind == BlockKind::kMlp) {
    return op_like<mlp_op<composed_block>>("lt_mlp").call(input, first.weight, first.bias,
                                                          last.weight, last.bias, activation,
                                                          residual, recompute, fp8);
  }
  if (kind == BlockKind::kPacked) {
    return op_like<packed_gated_mlp_op<composed_block>>("lt_packed_gated_mlp")
        .call(input, first.weight, last.weight, activation, residual, first.bias, last.bias,
              gate_first, recompute, fp8);
  }
  return op_like<gated_mlp_op<composed_block>>("lt_gated_mlp")
      .call(input, first.weight, up->weight, last.weight, activation, residual, first.bias,
            up->bias, last.bias, recompute, fp8);
}

TensorTriple call::gated_forward(const Block& block, bool keep) {
  const Layer& up = block.up_or_none();
  // Selective checkpointing saves all outputs of an op or none. It must see the GEMMs apart from
  // the gate, so that it can drop the hidden layer. The compiler's own modes get the one op.
  // Inference goes the same way, so that a reentrant checkpoint's two passes give the same bits.
  if (c10::impl::TorchDispatchModeTLS::any_modes_set(/*skip_infra_modes=*/true)) {
    return ops::gated_forward(block.input, block.first.weight, block.first.bias,
                              or_nullopt(up.weight), up.bias, block.activation, keep,
                              block.gate_first);
  }
  return op_like<ops::gated_forward>("_gated_forward")
      .call(block.input, block.first.weight, block.first.bias, or_nullopt(up.weight), up.bias,
            block.activation, keep, block.gate_first);
}

TensorPair call::gated_backward(const Tensor& grad, const Tensor& down_weight, const Tensor& gate,
                                const MaybeTensor& up, std::string_view activation, int64_t policy,
                                bool gate_first) {
  return op_like<gated_backward>("_gated_backward")
      .call(grad, down_weight, gate, up, activation, policy, gate_first);
}

TORCH_LIBRARY_FRAGMENT(torch_ltmatmul, m) {
  define(m,
         "lt_mlp(Tensor input, Tensor weight1, Tensor? bias1, Tensor weight2, Tensor? bias2, "
         "str activation='gelu', Tensor? residual=None, *, bool recompute=False, str? fp8=None) -> "
         "Tensor");
  define(
      m,
      "lt_gated_mlp(Tensor input, Tensor gate_weight, Tensor up_weight, Tensor down_weight, "
      "str activation='silu', Tensor? residual=None, Tensor? gate_bias=None, Tensor? up_bias=None, "
      "Tensor? down_bias=None, *, bool recompute=False, str? fp8=None) -> Tensor");
  define(m,
         "lt_packed_gated_mlp(Tensor input, Tensor gate_up_weight, Tensor down_weight, "
         "str activation='silu', Tensor? residual=None, Tensor? gate_up_bias=None, "
         "Tensor? down_bias=None, *, bool gate_first=True, bool recompute=False, str? fp8=None) "
         "-> Tensor");
  define(m,
         "_gated_forward(Tensor input, Tensor gate_weight, Tensor? gate_bias, Tensor? up_weight, "
         "Tensor? up_bias, str activation, bool keep, bool gate_first) "
         "-> (Tensor hidden, Tensor gate, Tensor up)");
  define(
      m,
      "_gated_backward(Tensor grad, Tensor down_weight, Tensor gate, Tensor? up, str activation, "
      "int policy, bool gate_first) -> (Tensor grad_gate, Tensor grad_up)");
}

TORCH_LIBRARY_IMPL(torch_ltmatmul, CompositeExplicitAutograd, m) {
  m.impl("_gated_forward", gated_forward);
  m.impl("_gated_backward", gated_backward);
}

LTMATMUL_IMPL_COMPOSED(m, impl_blocks<composed_block>(m))

}  // namespace ltmatmul::ops
