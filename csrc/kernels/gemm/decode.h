#pragma once

#include "kernels/fp8/fp8_kernels.h"

namespace ltmatmul::kernels {

// out = input @ (weight * scales).T + bias for a few 16-bit rows and e4m3 weights with one scale a
// row or a 128x128 block. Rows of input and weight must start on 16 bytes, and k must be a multiple
// of 16.
struct Decode {
  Extent extent;  // of the output
  int64_t k = 0;
  Rows input, weight;
  Scales scales;
  void* bias = nullptr;
  Rows out;

  // Only for the widening GEMM: out = input @ (weight * scales) + addend, as in an input's
  // gradient. Then the output's width must be a multiple of 16, and k of 8.
  bool transposed = false;
  Rows addend;

  [[nodiscard]] bool has_block_scales() const { return scales.row_shift != 0; }
};
cudaError_t decode(const Decode& args, const Queue& queue);

}  // namespace ltmatmul::kernels
