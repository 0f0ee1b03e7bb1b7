// The vocabulary of FP8 scaling.
#pragma once

#include <cstdint>

namespace ltmatmul {

// What one scale covers, in a matrix whose rows run along the contraction. The last two are
// Blackwell's, and only an explicit plan takes them.
enum class Grain : uint8_t { kNone, kTensor, kRow, k1x128, k128x128, kMxfp8, kNvfp4 };

inline constexpr int64_t kScaleBlock = 128;

// FP8 GEMMs need rows of a multiple of this many elements.
inline constexpr int64_t kFp8Multiple = 16;

// How the values that are cast follow from the operands x, y and z.
enum class Producer : uint8_t {
  kCopy,          // x
  kActivation,    // f(x)
  kGate,          // f(x) * y
  kDerivative,    // x * f'(y)
  kGateBackward,  // x * z * f'(y) and x * f(y): two outputs
};

}  // namespace ltmatmul
