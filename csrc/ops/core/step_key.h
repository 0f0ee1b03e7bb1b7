// What identifies a step, in the table of tuned routes and in plan files.
#pragma once

#include <array>
#include <compare>
#include <cstdint>
#include <string_view>

namespace ltmatmul::ops {

// Plan files store these values.
enum class StepKind : int64_t {
  kForward,
  kBiasGradient,
  kHiddenGradient,
  kPadding,
  kGatedForward,
  kGatedBackward,
  kWeightOnly
};

// The key of a tuned route. Every member has 64 bits, so it serialises as a row of integers.
struct StepKey {
  int64_t device = 0;
  StepKind kind = StepKind::kForward;
  int64_t m = 0, k = 0, n = 0;
  int64_t dtype = 0;
  int64_t activation = 0;
  int64_t variant = 0;  // flags for whatever else changes the step's work

  auto operator<=>(const StepKey&) const = default;
};

inline constexpr std::array<std::string_view, 8> kStepFieldNames{
    "device", "step", "m", "k", "n", "dtype", "activation", "variant"};

}  // namespace ltmatmul::ops
