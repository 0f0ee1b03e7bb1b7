// The process-wide settings that steer routes. They are not thread-local, because backward runs on
// another thread.
#pragma once

#include <cstdint>
#include <string_view>

namespace ltmatmul::ops {

// kPlain stands where there is nothing to choose, and for "not forced".
enum class Route : uint8_t {
  kPlain,
  kFused,
  kUnfused,
  kDgeluBgrad,
  kDgelu,
  kDreluBgrad,
  kDrelu,
  kBgradB,
  kColumnSum,
  kPadded,
  kUnpadded,
  kDequantized,
  kWeightOnly,
  kFusedGate,
  kWidened,
  kGrouped,
  kStreamed,
  kGroupedMm,
  kLooped,
  kTiled,
  kNarrow,
};

std::string_view name_of(Route route);
Route parse_route(std::string_view name);

// The forced route of each step. It fits an op's int argument, and is 0 by default.
struct Policy {
  Route forward{}, gelu_gradient{}, relu_gradient{}, bias_gradient{}, padding{}, fp8{};
  bool batch_invariant = false;
  Route gate{};  // also of grouped products, since no call has both steps
};
static_assert(sizeof(Policy) == sizeof(int64_t));

Policy current_policy();

// A backward keeps what its forward ran under, and takes the rest from the blocks around it.
Policy backward_policy(int64_t forward);

enum class Switch : uint8_t { kBatchInvariant, kAutotune, kUnmeasuredGpu, kPoison, kLibraryOnly };
bool is_on(Switch which);

}  // namespace ltmatmul::ops
