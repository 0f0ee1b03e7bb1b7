// Fits an FP8 GEMM to what cuBLASLt takes: a row-major, b column-major, and scales of one kind in
// the library's layouts. A GPU that lacks the mode multiplies dequantised operands.
#pragma once

#include "ops/gemm/gemm.h"

namespace ltmatmul::ops {

// The scales are natural ones, for a and for b's transpose. Either operand's K may be longer than
// the other's by zeros. False if the epilogue cannot be served.
bool try_multiply_fp8(const Context& context, const Gemm& gemm, const Label& label);

}  // namespace ltmatmul::ops
