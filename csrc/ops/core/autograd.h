// What the autograd functions share: their notes from forward to backward, and one layer's
// backward.
//
// A function that saves an intermediate also returns it, as an output that the caller drops. The
// saved tensor then has a history, so double backward needs to save or recompute nothing more.
#pragma once

#include <torch/csrc/autograd/custom_function.h>

#include <array>
#include <bitset>

#include "ops/core/tracked.h"

namespace ltmatmul::ops {

using torch::autograd::AutogradContext;
using torch::autograd::variable_list;

// What a backward must know besides tensors. Integers, so that compiled autograd can key on them.
class Memo {
 public:
  // The function's tensor arguments must be the input, each layer's trained weight and bias, and
  // the residual, in that order.
  static void write(AutogradContext* ctx, const Tensor& input, c10::ArrayRef<const Layer*> layers,
                    const MaybeTensor& residual, Activation activation);

  explicit Memo(AutogradContext* ctx);

  [[nodiscard]] Activation activation() const { return notes_.activation; }
  [[nodiscard]] ScalarType parameter_dtype() const { return notes_.parameter_dtype; }
  [[nodiscard]] int64_t policy() const { return policy_; }
  [[nodiscard]] bool is_transposed(size_t layer) const {
    return std::bitset<8>(notes_.transposed)[layer];
  }

  // Which gradients this run of backward is asked for.
  [[nodiscard]] bool wants_input() const { return wanted_[0]; }
  [[nodiscard]] bool wants_weight(size_t layer) const { return wanted_[1 + 2 * layer]; }
  [[nodiscard]] bool wants_bias(size_t layer) const { return wanted_[2 + 2 * layer]; }
  [[nodiscard]] bool wants_residual() const { return wanted_[1 + 2 * size_t{notes_.layers}]; }

  // From one gradient for each of those arguments, the ones for the arguments that were given.
  using Gradients = std::array<Tensor, 8>;
  [[nodiscard]] variable_list of_given(const Gradients& gradients) const;

 private:
  struct Notes {
    uint32_t given;  // a bit for each tensor argument that is not None
    Activation activation;
    ScalarType parameter_dtype;
    uint8_t transposed;  // a bit for each layer
    uint8_t layers;
  };

  Notes notes_;
  int64_t policy_;
  std::bitset<8> wanted_;
};

// Whether backward must be made of differentiable ops: for a higher derivative, or because the
// incoming gradients are batched or carry tangents.
bool needs_composition(const variable_list& grads);

// The kernels copy a gradient whose leading dimensions do not make rows. In a trace that copy is
// put into the graph, where a compiler can fuse it with the gradient's producer.
Tensor copied_in_graph(const Tensor& grad);

// The arguments of _linear_backward, which explains them. An undefined grad counts as zero.
struct LayerBackward {
  size_t layer = 0;
  Tensor grad;
  Tensor input;
  Tensor weight;  // undefined if the input's gradient is not wanted
  Activation activation = Activation::kNone;
  Tensor saved;
  Tensor next_weight;
  Tensor addend;
  Tensor grad_saved;  // reaches the pre-activation directly, in a higher derivative
};

// The gradients of input, weight and bias.
TensorTriple layer_backward(const LayerBackward& args, const Memo& memo, bool composed);

inline Tensor only_if(bool condition, const Tensor& tensor) {
  return condition ? tensor : Tensor();
}

inline bool is_tracked(const MaybeTensor& tensor) { return or_undefined(tensor).requires_grad(); }

}  // namespace ltmatmul::ops
