// One layer with its history recorded, and its backward, for the ops that are made of layers.
#pragma once

#include "ops/core/autograd.h"

namespace ltmatmul::ops {

Tensor tracked_linear(const Tensor& input, const Layer& layer, std::string_view activation,
                      const MaybeTensor& residual = std::nullopt);

// The arguments of _linear_backward, which explains them. An undefined grad counts as zero.
struct LayerBackward {
  LayerSlot layer = kFirst;
  Tensor grad;
  Tensor input;
  Tensor weight;  // undefined if the input's gradient is not wanted
  Activation activation = Activation::kNone;
  Tensor saved;
  Tensor next_weight;
  Tensor addend;
  Tensor grad_saved;  // reaches the pre-activation directly, in a higher derivative
};

LayerGradients layer_backward(const LayerBackward& args, const Memo& memo, bool composed);

}  // namespace ltmatmul::ops
