// The activations. To add one, give it a row here, a functor in functors.cuh and its ATen form in
// ops/activations.cpp. This header needs no CUDA, so CPU code reads it too.
#pragma once

#include <array>
#include <cstdint>
#include <string_view>

namespace ltmatmul::kernels {

// Plan files store these values.
enum class Activation : uint8_t { kNone, kRelu, kGelu, kGeluTanh, kSilu };

inline constexpr std::array<std::string_view, 5> kActivationNames{"none", "relu", "gelu",
                                                                  "gelu_tanh", "silu"};

}  // namespace ltmatmul::kernels
