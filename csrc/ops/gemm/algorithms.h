// Which of cuBLASLt's algorithms runs a GEMM: the plan cache's, or the winner of a contest.
#pragma once

#include <vector>

#include "lt/tuner.h"
#include "ops/gemm/cublaslt.h"

namespace ltmatmul::ops {

// The GEMM's outputs are overwritten, and must not be among its inputs.
std::optional<lt::Verdict> time_algorithms(const Context& context, const lt::Problem& problem,
                                           const Gemm& gemm,
                                           const std::vector<lt::Algorithm>& algorithms);

// Runs the GEMM as it is, through the plan cache. False if cuBLASLt has no algorithm for it.
bool run_gemm(const Context& context, const Gemm& gemm, const Label& label);

}  // namespace ltmatmul::ops
