// Grouped products of 16-bit matrices whose rows start and end on 16 bytes. No size may be 0.
#pragma once

#include "kernels/experts/experts.h"
#include "kernels/gemm/hopper/launch.h"

namespace ltmatmul::kernels::hopper {

cudaError_t grouped_product(const GroupedProduct& args, const Queue& queue);

// At most one operand has numbers.
cudaError_t grouped_product(const OuterProducts& args, Sources left, Sources right,
                            const Queue& queue);

}  // namespace ltmatmul::kernels::hopper
