// Layers with low-rank adapters, alone or as a block. Each op's signature turns its arguments into
// a LoraCall, so that one kernel for each dispatch key serves both.
#pragma once

#include <torch/library.h>

#include "ops/core/autograd.h"
#include "ops/lora/steps.h"

namespace ltmatmul::ops {

// Adds alpha * dropout(input) @ a.T @ b.T to its layer's output.
struct Adapter {
  Tensor a, b;
  double alpha = 1, dropout = 0;

  explicit operator bool() const { return a.defined(); }
  [[nodiscard]] c10::SymInt rank() const { return a.sym_size(0); }
  [[nodiscard]] double scale() const { return dropout < 1 ? alpha / (1 - dropout) : 0; }
};

// A base's `scaling` is a place in this list. The first is that of a base that is not in FP8.
inline constexpr std::array<std::string_view, 5> kBaseScalings{"", "tensor", "row", "block",
                                                               "weight_only"};

struct AdaptedLayer {
  Tensor weight;  // undefined in an empty slot
  MaybeTensor bias, weight_scale, input_scale;
  int64_t scaling = 0;
  Adapter adapter;

  [[nodiscard]] bool in_fp8() const { return scaling != 0; }

  // The layer without its adapter, as a call of lt_linear or lt_linear_fp8.
  [[nodiscard]] Tensor base(const Tensor& input, const Tensor& addend = {}) const;
};

inline constexpr std::array kSlots{kFirst, kUp, kLast};

struct LoraCall {
  LoraKind kind = LoraKind::kLinear;
  Tensor input, residual;
  std::array<AdaptedLayer, 3> layers;
  Activation activation = Activation::kNone;
  bool gate_first = true;
  bool autocast = false;  // adapters then run in the input's dtype, and otherwise in their own
  Tensor seed;            // of the dropouts

  [[nodiscard]] ScalarType dtype_of(const Adapter& adapter) const {
    return (autocast ? input : adapter.a).scalar_type();
  }
  [[nodiscard]] Mask mask_of(LayerSlot slot) const {
    const double dropout = layers[slot].adapter.dropout;
    return {only_if(dropout > 0, seed), slot, dropout};
  }
};

// These check what does not depend on autocast.
LoraCall linear_call(const Tensor& input, const Tensor& weight, const MaybeTensor& bias,
                     const Tensor& lora_a, const Tensor& lora_b, double alpha, double dropout,
                     const MaybeTensor& weight_scale, const MaybeTensor& input_scale,
                     std::optional<std::string_view> scaling);

// `tensors` holds, layer after layer, those of weight, bias, lora_a, lora_b, weight_scale and
// input_scale that have a bit in the layer's `given`.
LoraCall block_call(const Tensor& input, at::TensorList tensors, at::IntArrayRef given,
                    at::ArrayRef<double> alphas, at::ArrayRef<double> dropouts,
                    at::IntArrayRef scalings, std::string_view kind, std::string_view activation,
                    const MaybeTensor& residual, bool gate_first);

using LoraKernel = Tensor(LoraCall call);

template <LoraKernel kKernel>
Tensor lora_linear_op(const Tensor& input, const Tensor& weight, const MaybeTensor& bias,
                      const Tensor& lora_a, const Tensor& lora_b, double alpha, double dropout,
                      const MaybeTensor& weight_scale, const MaybeTensor& input_scale,
                      std::optional<std::string_view> scaling) {
  return kKernel(linear_call(input, weight, bias, lora_a, lora_b, alpha, dropout, weight_scale,
                             input_scale, scaling));
}

template <LoraKernel kKernel>
Tensor lora_block_op(const Tensor& input, at::TensorList tensors, at::IntArrayRef given,
                     at::ArrayRef<double> alphas, at::ArrayRef<double> dropouts,
                     at::IntArrayRef scalings, std::string_view kind, std::string_view activation,
                     const MaybeTensor& residual, bool gate_first) {
  return kKernel(block_call(input, tensors, given, alphas, dropouts, scalings, kind, activation,
                            residual, gate_first));
}

template <LoraKernel kKernel>
void impl_lora(torch::Library& m) {
  m.impl("lt_lora_linear", lora_linear_op<kKernel>);
  m.impl("_lora_block", lora_block_op<kKernel>);
}

// Whether the private ops take all of the call's tensors. If so, it makes the remaining checks and
// draws the seed.
bool prepare(LoraCall& call);

// The call in differentiable ops. Without a seed, its dropouts are PyTorch's.
Tensor composed_lora(const LoraCall& call);

}  // namespace ltmatmul::ops
