// The back end for a GEMM with one small size.
#pragma once

#include <optional>

#include "kernels/gemm/narrow.h"
#include "ops/gemm/gemm.h"

namespace ltmatmul::ops {

// Which size our kernel would take for the narrow one. Nothing if it does not serve the GEMM.
std::optional<kernels::NarrowSize> narrow_size(const Context& context, const Gemm& gemm);

void run_narrow(const Context& context, const Gemm& gemm, kernels::NarrowSize size,
                const Label& label);

}  // namespace ltmatmul::ops
