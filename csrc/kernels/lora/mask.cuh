// A dropout's mask, made where it is used.
#pragma once

#include "common/lora.h"
#include "common/rounding.h"
#include "kernels/lora/lora_kernels.h"

namespace ltmatmul::kernels {

class MaskBits {
 public:
  // It reads the seed, so the previous kernel must have ended.
  __device__ MaskBits(const DropoutMask& mask, int64_t columns)
      : start_(mask.seed == nullptr ? 0 : *mask.seed + mask.offset),
        pairs_(ceil_div(columns, 2)),
        threshold_(mask.threshold) {}

  // A bit for each of eight elements from an even column on, set where it is kept.
  [[nodiscard]] __device__ unsigned at(int64_t row, int64_t column) const {
    const uint64_t count = start_ + row * pairs_ + column / 2;
    unsigned bits = 0;
#pragma unroll
    for (unsigned i = 0; i < 4; ++i) {
      const uint64_t z = mixed<kThirdMix>(mixed<kSecondMix>(mixed<kFirstMix>(count + i)));
      bits |= ((z & 0xFFFFFFFFU) >= threshold_ ? 1U : 0U) << 2 * i;
      bits |= (z >> 32U >= threshold_ ? 2U : 0U) << 2 * i;
    }
    return bits;
  }

 private:
  template <MixRound kRound>
  __device__ static uint64_t mixed(uint64_t z) {
    constexpr uint64_t kMultiplier = kRound.multiplier;
    constexpr int kShift = kRound.shift;
    z *= kMultiplier;
    return z ^ z >> kShift;
  }

  uint64_t start_;
  int64_t pairs_;
  uint64_t threshold_;
};

}  // namespace ltmatmul::kernels
