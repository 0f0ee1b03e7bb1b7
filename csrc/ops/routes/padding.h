// A GEMM of any size and alignment. cuBLASLt's fast kernels need every line of every operand to
// start and end on 16 bytes; where it pays, operands are copied to such lines and results back.
// A small size has kernels of ours.
#pragma once

#include "ops/gemm/gemm.h"

namespace ltmatmul::ops {

// For operands without scales and an output that is not empty. False if cuBLASLt has no kernel.
bool try_any_alignment(const Context& context, const Gemm& gemm, const Label& label);

int64_t padded_size(int64_t size);

struct PaddedSizes {
  int64_t m, k, n;
};

// Runs the GEMM at these sizes, with copies of the operands that do not have them.
bool run_resized(const Context& context, const Gemm& gemm, PaddedSizes sizes, Label label);

// Whether the GEMM is unaligned and, untuned, would be padded.
bool would_pad(const Context& context, const Gemm& gemm);

// Whether the GEMM is aligned or would be padded.
bool runs_aligned(const Context& context, const Gemm& gemm);

// The same matrix in a padded buffer, so that several GEMMs can share one copy.
Matrix with_padding(const Context& context, const Matrix& matrix);

}  // namespace ltmatmul::ops
