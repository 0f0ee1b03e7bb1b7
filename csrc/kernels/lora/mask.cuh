// A dropout's mask, made where it is used.
#pragma once

#include "common/lora.h"
#include "common/rounding.h"
#include "kernels/lora/lora_kernels.h"

namespace ltmatmul::kernels {

// For eight 16-bit elements: all ones where one is kept, and zeros where it is dropped.
struct Kept {
  unsigned pairs[4];

  __device__ bool operator[](int i) const { return (pairs[i / 2] >> i % 2 * 16 & 1U) != 0; }
};

class MaskBits {
 public:
  // It reads the seed, so the previous kernel must have ended.
  __device__ MaskBits(const DropoutMask& mask, int64_t columns) : counts_(ceil_div(columns, 4)) {
    const int64_t seed = mask.seed == nullptr ? 0 : *mask.seed;
    start_ = seed + mask.offset;
    threshold_ = static_cast<unsigned>((mask.threshold + (seed & 0xFFFF)) >> 16);
  }

  // The column is a multiple of four.
  [[nodiscard]] __device__ Kept at(uint64_t row, uint64_t column) const {
    const uint64_t count = start_ + row * counts_ + column / 4;
    Kept kept;
#pragma unroll
    for (unsigned i = 0; i < 4; ++i) {
      const uint64_t z = mixed<kThirdMix>(mixed<kSecondMix>(mixed<kFirstMix>(count + i / 2)));
      const auto pair = static_cast<unsigned>(z >> i % 2 * 32);
      // A difference that is not negative has zeros in its upper half.
      kept.pairs[i] =
          ~__byte_perm((pair & 0xFFFFU) - threshold_, (pair >> 16U) - threshold_, 0x7632);
    }
    return kept;
  }

 private:
  template <MixRound kRound>
  __device__ static uint64_t mixed(uint64_t z) {
    constexpr uint64_t kMultiplier = kRound.multiplier;
    constexpr int kShift = kRound.shift;
    z *= kMultiplier;
    return z ^ z >> kShift;
  }

  uint64_t counts_;  // in a row
  uint64_t start_;
  unsigned threshold_;
};

}  // namespace ltmatmul::kernels
