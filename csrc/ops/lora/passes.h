// The forward and backward of layers whose bases are frozen, the same on every device.
#pragma once

#include <bitset>

#include "ops/lora/lora.h"

namespace ltmatmul::ops {

// What a layer keeps for backward, beside the call's own tensors. Where gate and up share their
// input's products, the gate's `a` and `low` hold both.
struct KeptAdapter {
  Tensor a, b;  // as the GEMMs read them
  Tensor low;
  Tensor pre;  // a first layer's output
};
using KeptAdapters = std::array<KeptAdapter, 3>;

Tensor lora_forward(const LoraCall& call, KeptAdapters* kept = nullptr);

struct WantedGradients {
  bool input = false;
  std::bitset<3> a, b;
};

// It may hold some that were not wanted.
struct LoraGradients {
  Tensor input;
  std::array<Tensor, 3> a, b;
};

LoraGradients lora_backward(const LoraCall& call, KeptAdapters kept, const Tensor& grad,
                            const WantedGradients& wanted, int64_t policy);

}  // namespace ltmatmul::ops
