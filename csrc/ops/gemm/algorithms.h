// Times the algorithms of one GEMM.
#pragma once

#include <vector>

#include "lt/tuner.h"
#include "ops/gemm/gemm.h"

namespace ltmatmul::ops {

// The GEMM's outputs are overwritten, and must not be among its inputs.
std::optional<lt::Verdict> time_algorithms(const Context& context, const lt::Problem& problem,
                                           const Gemm& gemm,
                                           const std::vector<lt::Algorithm>& algorithms);

// Gives the plan cache a tuned choice for the problem, unless it has one.
void tune_cached_plan(const Context& context, const lt::Problem& problem, const Gemm& gemm);

}  // namespace ltmatmul::ops
