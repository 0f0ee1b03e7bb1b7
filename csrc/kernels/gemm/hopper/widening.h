#pragma once

#include "kernels/gemm/decode.h"
#include "kernels/gemm/hopper/launch.h"

namespace ltmatmul::kernels::hopper {

// What `decode` computes, fast for many rows too. No size may be 0.
// Without `may_split`, one block sums all of k.
cudaError_t widening_gemm(const Decode& args, bool may_split, const Queue& queue);

}  // namespace ltmatmul::kernels::hopper
