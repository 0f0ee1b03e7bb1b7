#pragma once

namespace ltmatmul::kernels {

// Whether the build has machine code for the GPU, or PTX that the driver can compile for it.
bool is_built_for_current_device();

}  // namespace ltmatmul::kernels
