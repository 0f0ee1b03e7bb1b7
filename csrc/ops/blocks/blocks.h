// The blocks: layers around an activated hidden layer. Each op's signature turns its arguments into
// a Block, so that one kernel for each dispatch key serves all of them.
#pragma once

#include <c10/util/FunctionRef.h>
#include <torch/library.h>

#include "ops/core/autograd.h"

namespace ltmatmul::ops {

enum class BlockKind : uint8_t {
  kMlp,     // activation(first(x))
  kGated,   // activation(first(x)) * up(x)
  kPacked,  // the same, with the two layers stacked in the first
};

// out = last(hidden) + residual
struct Block {
  BlockKind kind;
  const Tensor& input;
  const Layer& first;
  const Layer* up;  // only for kGated
  const Layer& last;
  std::string_view activation;
  const MaybeTensor& residual;
  bool recompute;
  std::optional<std::string_view> fp8;
  bool gate_first = true;  // which half of a packed layer is activated

  [[nodiscard]] Layers layers() const { return {&first, up, &last}; }

  // The up layer, or one without tensors.
  [[nodiscard]] const Layer& up_or_none() const;

  // Whether, with gradients on, one would pass back through the hidden layer.
  [[nodiscard]] bool tracks_hidden() const {
    return input.requires_grad() || first.trains() || (up != nullptr && up->trains());
  }
};

using BlockKernel = Tensor(const Block&);

template <BlockKernel kKernel>
Tensor mlp_op(const Tensor& input, const Tensor& weight1, const MaybeTensor& bias1,
              const Tensor& weight2, const MaybeTensor& bias2, std::string_view activation,
              const MaybeTensor& residual, bool recompute, std::optional<std::string_view> fp8) {
  return kKernel({BlockKind::kMlp,
                  input,
                  {weight1, bias1},
                  nullptr,
                  {weight2, bias2},
                  activation,
                  residual,
                  recompute,
                  fp8});
}

template <BlockKernel kKernel>
Tensor gated_mlp_op(const Tensor& input, const Tensor& gate_weight, const Tensor& up_weight,
                    const Tensor& down_weight, std::string_view activation,
                    const MaybeTensor& residual, const MaybeTensor& gate_bias,
                    const MaybeTensor& up_bias, const MaybeTensor& down_bias, bool recompute,
                    std::optional<std::string_view> fp8) {
  const Layer up{up_weight, up_bias};
  return kKernel({BlockKind::kGated,
                  input,
                  {gate_weight, gate_bias},
                  &up,
                  {down_weight, down_bias},
                  activation,
                  residual,
                  recompute,
                  fp8});
}

template <BlockKernel kKernel>
Tensor packed_gated_mlp_op(const Tensor& input, const Tensor& gate_up_weight,
                           const Tensor& down_weight, std::string_view activation,
                           const MaybeTensor& residual, const MaybeTensor& gate_up_bias,
                           const MaybeTensor& down_bias, bool gate_first, bool recompute,
                           std::optional<std::string_view> fp8) {
  return kKernel({BlockKind::kPacked,
                  input,
                  {gate_up_weight, gate_up_bias},
                  nullptr,
                  {down_weight, down_bias},
                  activation,
                  residual,
                  recompute,
                  fp8,
                  gate_first});
}

template <BlockKernel kKernel>
void impl_blocks(torch::Library& m) {
  m.impl("lt_mlp", mlp_op<kKernel>);
  m.impl("lt_gated_mlp", gated_mlp_op<kKernel>);
  m.impl("lt_packed_gated_mlp", packed_gated_mlp_op<kKernel>);
}

// The block without history, as calls of other ops.
Tensor composed_block(const Block& block);

// Whether the weights fit one another. Each layer checks the rest of its operands itself.
void check_block(const Block& block);

// Whether all tensors are native and all layers ordinary, as the private ops need them.
bool is_ordinary(const Block& block);

// The hidden layer in differentiable ops, given one that applies a layer to the input.
Tensor hidden_by_layers(const Block& block,
                        c10::function_ref<Tensor(const Layer&, std::string_view activation)> apply);

// What backward returns for the arguments input, three weights each with its bias, residual and
// Block. An up layer's input gradient must include the first layer's.
inline variable_list block_gradients(const LayerGradients& first, const LayerGradients& up,
                                     const LayerGradients& last, const Memo& memo,
                                     const Tensor& grad) {
  const Tensor& input = memo.has(kUp) ? up.input : first.input;
  const Tensor residual = only_if(memo.wants_residual(), grad);
  return {input,       first.weight, first.bias, up.weight, up.bias,
          last.weight, last.bias,    residual,   {}};
}

// The block in FP8, without history and with it. Each makes all of its own checks.
Tensor fp8_block(const Block& block);
Tensor tracked_fp8_block(const Block& block);

namespace call {

Tensor block(const Block& block);

// A gated block's hidden layer, and with `keep` also the outputs of its gate and up layers. Of a
// packed block the second result holds both, as gate_and_up describes.
TensorTriple gated_forward(const Block& block, bool keep);

// The gradients of those two outputs, from that of the block's.
TensorPair gated_backward(const Tensor& grad, const Tensor& down_weight, const Tensor& gate,
                          const MaybeTensor& up, std::string_view activation, int64_t policy,
                          bool gate_first);

}  // namespace call

}  // namespace ltmatmul::ops
