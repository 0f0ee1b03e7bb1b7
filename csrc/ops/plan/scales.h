// The FP8 side of an explicit plan: scales in cuBLASLt's own layouts, as `pack_scales` makes them.
#pragma once

#include "ops/gemm/gemm.h"
#include "ops/plan/operands.h"

namespace ltmatmul::ops {

// Sets the GEMM's scale modes from the layouts, and raises for a scale that fits none.
void describe_scales(const PlanLayouts& layouts, Gemm& gemm);

// Which rule of its scale modes the GEMM breaks, or nothing.
std::string mode_refusal(const Gemm& gemm);

// cuBLASLt has one scale for all batches, so any other scales take one launch for each batch.
bool runs_by_batch(const Gemm& gemm);

// One batch of such a GEMM.
Gemm batch_of(const Gemm& gemm, int64_t index);

}  // namespace ltmatmul::ops
