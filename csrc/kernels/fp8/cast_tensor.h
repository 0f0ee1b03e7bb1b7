// The cast of dense, aligned operands whose two orientations share one scale, and so their bytes.
#pragma once

#include "kernels/fp8/fp8_kernels.h"

namespace ltmatmul::kernels {

bool has_one_scale(const Cast& args);

// For each output.
struct TensorScratch {
  unsigned* maxima[2] = {};  // a word for each tile; absent if the scale is given
  float* sums[2] = {};       // a row for each row of tiles, left for the caller to add up
};
cudaError_t cast_with_one_scale(const Cast& args, const TensorScratch& scratch, const Queue& queue);

}  // namespace ltmatmul::kernels
