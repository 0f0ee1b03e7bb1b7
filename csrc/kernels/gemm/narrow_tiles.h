// The part of narrow.h that runs on tensor cores.
#pragma once

#include "kernels/gemm/narrow.h"

namespace ltmatmul::kernels {

// For kN and kTokens, in 16 bits.
cudaError_t narrow_tiles(Narrow args, const Queue& queue);

}  // namespace ltmatmul::kernels
