// The list of launched GEMMs that `explain` shows.
#pragma once

#include "ops/cuda/gemm.h"

namespace ltmatmul::ops {

// Does nothing unless an `explain` is running.
void record(const lt::Plan& plan, const Gemm& gemm, const Label& label);

}  // namespace ltmatmul::ops
