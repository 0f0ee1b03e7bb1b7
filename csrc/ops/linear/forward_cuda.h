// A layer's forward on CUDA: its GEMM, then bias, activation and residual by the best route.
#pragma once

#include "ops/gemm/gemm.h"

namespace ltmatmul::ops {

struct LayerOutput {
  at::DimVector sizes;
  ScalarType dtype;
  const Tensor &bias, &residual;
  Activation activation;
  Keep keep;
  const char* op = "forward";  // for `explain`
};

// `gemm` has its factors. Returns the output and what is kept.
TensorPair run_layer(const Context& context, Gemm& gemm, LayerOutput output);

// The same from arguments that have passed check_linear.
TensorPair run_linear(const Context& context, const Tensor& input, const Tensor& weight,
                      const Tensor& bias, const Tensor& residual = {},
                      Activation activation = Activation::kNone, Keep keep = Keep::kNothing);

}  // namespace ltmatmul::ops
