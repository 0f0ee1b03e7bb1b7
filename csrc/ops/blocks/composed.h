// Ops that are put together from other ops: for arguments that our kernels do not serve, and for
// the blocks outside training.
#pragma once

#include "ops/core/checks.h"
#include "ops/core/types.h"

namespace ltmatmul::ops {

// Whether the tensor is a wrapper of torch.func or of the older vmap.
bool is_transformed(const Tensor& tensor);

// A dense floating-point tensor on the CPU, CUDA or meta device, with no forward-mode tangent and
// outside any torch.func transform. An undefined tensor counts as one.
bool is_native(const Tensor& tensor);

// Whether all are native, with a weight [N, K] and a bias [N].
bool is_ordinary_layer(const Tensor& weight, const Tensor& bias);

// The result of lt_linear where the arguments are not native and ordinary; otherwise undefined.
Tensor linear_detour(const Tensor& input, const Tensor& weight, const MaybeTensor& bias,
                     std::string_view activation, const MaybeTensor& residual);

}  // namespace ltmatmul::ops
