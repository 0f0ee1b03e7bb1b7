// What the ops and the kernels for mixtures of experts share.
#pragma once

#include <cstdint>
#include <limits>

#include "common/activation.h"

namespace ltmatmul {

// Where the gate and up lie in an expert's first layer. kNone has no up.
enum class GateLayout : uint8_t { kHalves, kInterleaved, kNone };

// hidden = activation(min(gate, limit)) * (clamp(up, -limit, limit) + up_offset)
struct ExpertGate {
  Activation activation = Activation::kNone;
  GateLayout layout = GateLayout::kHalves;
  double limit = std::numeric_limits<double>::infinity();
  double up_offset = 0;

  // The first layer's outputs for each hidden unit.
  [[nodiscard]] constexpr int64_t parts() const { return layout == GateLayout::kNone ? 1 : 2; }
};

}  // namespace ltmatmul
