// The activations. Each has a row in ops/core/activations.cpp, and a functor in
// kernels/pointwise/functors.cuh.
#pragma once

#include <cstdint>

namespace ltmatmul {

// Plan files and exported programs store these values, so a new one goes last.
enum class Activation : uint8_t { kNone, kRelu, kGelu, kGeluTanh, kSilu, kRelu2, kQuickGelu };

}  // namespace ltmatmul
