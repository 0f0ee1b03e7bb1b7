// The linear ops for other ops' CUDA kernels, which have a context and need no dispatcher.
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

// The GEMM, which has its factors, then bias, activation and residual by the best route. Returns
// the output and what is kept.
TensorPair run_layer(const Context& context, Gemm& gemm, LayerOutput output);

// The same from arguments that have passed check_linear.
TensorPair run_linear(const Context& context, const Tensor& input, const Tensor& weight,
                      const Tensor& bias, const Tensor& residual = {},
                      Activation activation = Activation::kNone, Keep keep = Keep::kNothing);

// `up` may be undefined.
Tensor run_activate(const Context& context, const Tensor& pre, Activation activation,
                    const Tensor& up);

TensorPair run_gate_backward(const Context& context, const Tensor& grad, const Tensor& gate,
                             const Tensor& up, Activation activation, bool gate_first);

}  // namespace ltmatmul::ops
