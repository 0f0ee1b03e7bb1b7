// The part of narrow.h that runs on tensor cores.
#pragma once

#include "kernels/gemm/narrow.h"

namespace ltmatmul::kernels {

// For a narrow N, in 16 bits.
cudaError_t narrow_tiles(const Narrow& args, const Queue& queue);

}  // namespace ltmatmul::kernels
