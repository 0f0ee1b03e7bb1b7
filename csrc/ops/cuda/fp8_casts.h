// FP8 matrices and scales as our kernels read them.
#pragma once

#include "kernels/fp8_kernels.h"
#include "ops/cuda/matrix.h"
#include "ops/fp8/scales.h"

namespace ltmatmul::ops {

// A row-major FP8 matrix times its scale, contiguous.
Matrix dequantized(const Context& context, const Matrix& data, const Tensor& scale,
                   ScalarType dtype);

}  // namespace ltmatmul::ops
