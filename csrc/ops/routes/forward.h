// A layer's forward on CUDA: its product, then bias, activation and residual by the best route.
#pragma once

#include "ops/gemm/gemm.h"

namespace ltmatmul::ops {

// What is written for backward beside the output.
enum class Keep : uint8_t { kNothing, kPreActivation, kMask };

// What follows the product.
struct Tail {
  at::DimVector sizes;
  ScalarType dtype;
  const Tensor &bias, &residual;
  Activation activation;
  Keep keep;
  const char* op = "forward";
};

// `layer` has its factors. Returns the output and what is kept.
TensorPair run_layer(const Context& context, Gemm& layer, Tail tail);

}  // namespace ltmatmul::ops
