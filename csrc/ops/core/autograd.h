// What the autograd functions share.
//
// A function that saves an intermediate also returns it, as an output that the caller drops. The
// saved tensor then has a history, so double backward needs to save or recompute nothing more.
#pragma once

#include <torch/csrc/autograd/custom_function.h>

#include <array>
#include <bitset>

#include "ops/core/types.h"

namespace ltmatmul::ops {

using torch::autograd::AutogradContext;
using torch::autograd::variable_list;

// A lone layer is the first. Only a block has a last, and only a gated one has an up layer.
enum LayerSlot : uint8_t { kFirst, kUp, kLast };
using Layers = std::array<const Layer*, 3>;  // null where a slot is empty

// What a backward must know besides tensors. Integers, so that compiled autograd can key on them.
class Memo {
 public:
  // The function's tensor arguments must be the input, each layer's trained weight and bias, and
  // the residual, in that order.
  static void write(AutogradContext* ctx, const Tensor& input, const Layers& layers,
                    const MaybeTensor& residual, Activation activation);

  explicit Memo(AutogradContext* ctx);

  [[nodiscard]] Activation activation() const { return notes_.activation; }
  [[nodiscard]] ScalarType parameter_dtype() const { return notes_.parameter_dtype; }
  [[nodiscard]] int64_t policy() const { return policy_; }
  [[nodiscard]] bool has(LayerSlot slot) const {
    return (notes_.given >> weight_at(slot) & 1U) != 0;
  }
  [[nodiscard]] bool is_transposed(LayerSlot slot) const {
    return (notes_.transposed >> slot & 1U) != 0;
  }

  // Which gradients this run of backward is asked for.
  [[nodiscard]] bool wants_input() const { return wanted_[0]; }
  [[nodiscard]] bool wants_weight(LayerSlot slot) const { return wanted_[weight_at(slot)]; }
  [[nodiscard]] bool wants_bias(LayerSlot slot) const { return wanted_[weight_at(slot) + 1]; }
  [[nodiscard]] bool wants_either(LayerSlot slot) const {
    return wants_weight(slot) || wants_bias(slot);
  }
  [[nodiscard]] bool wants_residual() const { return wanted_[kResidualAt]; }

 private:
  static constexpr unsigned weight_at(unsigned slot) { return 1 + 2 * slot; }
  static constexpr unsigned kResidualAt = 7;

  struct Notes {
    uint32_t given;       // a bit for each tensor argument that is not None
    uint16_t transposed;  // a bit for each layer
    Activation activation;
    ScalarType parameter_dtype;
  };

  Notes notes_;
  int64_t policy_;
  std::bitset<kResidualAt + 1> wanted_;
};

// If this holds for none of a call's tensors, it goes straight to the device's kernel, which makes
// its own checks.
inline bool needs_tracking(const Tensor& tensor) {
  return tensor.defined() && ((tensor.requires_grad() && at::GradMode::is_enabled()) ||
                              tensor._fw_grad(0).defined() || tensor.is_nested());
}

inline bool needs_tracking(const MaybeTensor& tensor) { return tensor && needs_tracking(*tensor); }

inline bool needs_tracking(const Layer& layer) {
  return needs_tracking(layer.trained_weight) || needs_tracking(layer.trained_bias);
}

struct LayerGradients {
  Tensor input, weight, bias;
};

// Whether backward must be made of differentiable ops: for a higher derivative, or because the
// incoming gradients are batched or carry tangents.
bool needs_composition(const variable_list& grads);

// The kernels copy a gradient whose leading dimensions do not make rows. In a trace that copy is
// put into the graph, where a compiler can fuse it with the gradient's producer.
Tensor copied_in_graph(const Tensor& grad);

}  // namespace ltmatmul::ops
