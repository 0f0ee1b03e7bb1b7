// What the adapters' ops and kernels must agree on.
#pragma once

#include <cstdint>

namespace ltmatmul {

// The kernel of a block's hidden layer holds sums for each rank in registers. At rank 64 it is
// slower than separate GEMMs on an H100.
inline constexpr int kMostRankInActivation = 32;

// A dropout's mask is SplitMix64 of a seed plus a count. Four neighbours in a row share a count,
// and each is kept if its 16 bits reach the threshold. A round is z *= multiplier, z ^= z >> shift.
struct MixRound {
  uint64_t multiplier;
  int shift;
};
inline constexpr MixRound kFirstMix{0x9E3779B97F4A7C15, 30};
inline constexpr MixRound kSecondMix{0xBF58476D1CE4E5B9, 27};
inline constexpr MixRound kThirdMix{0x94D049BB133111EB, 31};

inline constexpr int64_t kSeedLimit = int64_t{1} << 62;
inline constexpr int64_t kStreamLength = int64_t{1} << 56;

// It has 16 more bits. The seed's lowest 16 are added to those before they are cut off, so that
// over all seeds each element is dropped with the probability that was asked for.
constexpr int64_t dropout_threshold(double dropout) {
  return static_cast<int64_t>(dropout * 0x1p32);
}

}  // namespace ltmatmul
