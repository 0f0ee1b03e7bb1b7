// Any GEMM on cuBLASLt, whatever its sizes, alignments and scales.
#pragma once

#include "ops/gemm/cublaslt.h"

namespace ltmatmul::ops {

// Outputs must be contiguous. Scales are natural ones, for a and for b's transpose, and either FP8
// operand's K may be longer than the other's by zeros. False if the epilogue cannot be served.
bool try_multiply(const Context& context, const Gemm& gemm, const Label& label);

// For a GEMM that has no other route left.
void multiply(const Context& context, const Gemm& gemm, const Label& label);

}  // namespace ltmatmul::ops
