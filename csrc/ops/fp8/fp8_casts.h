// FP8 matrices and scales as our kernels read them.
#pragma once

#include "kernels/fp8/fp8_kernels.h"
#include "ops/core/scales.h"
#include "ops/gemm/matrix.h"

namespace ltmatmul::ops {

// A row-major FP8 matrix times its scale, contiguous.
Matrix dequantized(const Context& context, const Matrix& data, const Tensor& scale,
                   ScalarType dtype);

}  // namespace ltmatmul::ops
