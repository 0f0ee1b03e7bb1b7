// The back ends that multiply 16-bit rows by an FP8 weight as it is stored: one for a few tokens on
// any GPU, and one for more on Hopper.
#pragma once

#include <optional>

#include "ops/gemm/matrix.h"

namespace ltmatmul::ops {

// Our partial sums stay in float32, so only the strictest of PyTorch's settings forbids them.
bool may_split(ScalarType dtype);

bool can_decode(const Tensor& input, const Quantized& weight);
bool can_widen(const Context& context, const Tensor& input, const Quantized& weight);

// Forward is input @ dequantize(weight).T + bias. Backward is input @ dequantize(weight) + addend,
// which only Route::kWidened computes.
struct DecodeTail {
  Tensor bias;
  bool backward = false;
  Tensor addend;
};

// By Route::kWeightOnly or Route::kWidened. Nothing if the GPU has no room for the kernel.
std::optional<Tensor> run_decode(const Context& context, Route route, const Tensor& input,
                                 const Quantized& weight, const DecodeTail& tail);

}  // namespace ltmatmul::ops
