// The ops with their history recorded: what the autograd and autocast kernels have in common.
#pragma once

#include "ops/core/types.h"

namespace ltmatmul::ops {

// A layer's parameters as the GEMMs read them, and as they are trained. The two differ under
// autocast, where gradients bypass the cast so that the GEMM can write them in fp32.
struct Layer {
  Layer(const Tensor& weight, const MaybeTensor& bias)
      : weight(weight),
        bias(or_nullopt(or_undefined(bias))),
        trained_weight(weight),
        trained_bias(this->bias) {}

  [[nodiscard]] bool trains() const {
    return trained_weight.requires_grad() || (trained_bias && trained_bias->requires_grad());
  }

  Tensor weight;
  MaybeTensor bias;
  Tensor trained_weight;
  MaybeTensor trained_bias;
};

struct BlockOptions {
  std::string_view activation;
  MaybeTensor residual;
  bool recompute = false;
  std::optional<std::string_view> fp8;
};

Tensor tracked_linear(const Tensor& input, const Layer& layer, std::string_view activation,
                      const MaybeTensor& residual = std::nullopt);

Tensor tracked_mlp(const Tensor& input, const Layer& first, const Layer& second,
                   const BlockOptions& options);

Tensor tracked_gated_mlp(const Tensor& input, const Layer& gate, const Layer& up, const Layer& down,
                         const BlockOptions& options);

}  // namespace ltmatmul::ops
