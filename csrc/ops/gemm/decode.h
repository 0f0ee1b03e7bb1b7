// The back end that multiplies 16-bit rows by an FP8 weight as it is stored.
#pragma once

#include "ops/gemm/matrix.h"

namespace ltmatmul::ops {

bool can_decode(const Tensor& input, const Quantized& weight);

// input @ dequantize(weight).T + bias
Tensor run_decode(const Context& context, const Tensor& input, const Quantized& weight,
                  const Tensor& bias);

}  // namespace ltmatmul::ops
