// The pieces in which a ping-pong epilogue passes through shared memory.
#pragma once

#include "kernels/gemm/hopper/ping_pong.cuh"

namespace ltmatmul::kernels::hopper {

// A tile's kOutputs columns are cut into boxes of 64 rows and kWidth 16-bit elements.
template <int kOutputs, int kWidth>
struct Chunking {
  static_assert(kOutputs % kWidth == 0);
  static constexpr int kAcross = kOutputs / kWidth;
  static constexpr int kChunks = kHalves * kAcross;
  static constexpr int kBoxBytes = kProductRows * kWidth * 2;
  static constexpr int kPairs = kWidth / 4;
  static constexpr Shape kBox{kProductRows, kWidth};

  // A thread's share of a box, in the order of the sums.
  using Pairs = uint32_t[kPairs];

  __device__ static Corner corner(Corner tile, int chunk) {
    return {tile.row + chunk / kAcross * kProductRows, tile.column + chunk % kAcross * kWidth};
  }

  // Registers have no index that is known only at run time, so each chunk has its own moves.
  template <int kFirstColumn, typename Rounded>
  __device__ static void select(Pairs& pairs, const Rounded& rounded, int chunk) {
#pragma unroll
    for (int candidate = 0; candidate < kChunks; ++candidate) {
      if (candidate != 0 && candidate != chunk) continue;
#pragma unroll
      for (int i = 0; i < kPairs; ++i)
        pairs[i] =
            rounded[candidate / kAcross][kFirstColumn / 4 + candidate % kAcross * kPairs + i];
    }
  }

  __device__ static void read(Pairs& pairs, uint32_t box) {
#pragma unroll
    for (int i = 0; i < kPairs; i += 4) {
      const Quad quad = load_quad<false>(box + offset_of(i));
#pragma unroll
      for (int j = 0; j < 4; ++j) pairs[i + j] = quad.at[j];
    }
  }

  __device__ static void write(uint32_t box, const Pairs& pairs) {
#pragma unroll
    for (int i = 0; i < kPairs; i += 4) {
      store_quad(box + offset_of(i), {{pairs[i], pairs[i + 1], pairs[i + 2], pairs[i + 3]}});
    }
  }

  struct ColumnSums {
    int column;  // of the first, in the box
    float2 sums;
  };

  // Two columns' sums over the warp's 16 rows. The flags say which of the lane's two rows count.
  // Eight lanes have the same columns. At each of three exchanges a lane keeps half of its own, so
  // a sum has the same order wherever its column lies.
  __device__ static ColumnSums sum_rows(const float2 (&values)[kPairs], bool upper, bool lower) {
    float2 sums[kPairs / 2];
#pragma unroll
    for (int i = 0; i < kPairs / 2; ++i) {
      sums[i] = upper ? values[2 * i] : float2{};
      if (lower) sums[i] = {sums[i].x + values[2 * i + 1].x, sums[i].y + values[2 * i + 1].y};
    }
    int column = lane_index() % 4 * 2;
#pragma unroll
    for (int exchange = 0; exchange < 3; ++exchange) {
      const int distance = 16 >> exchange;
      const int half = kPairs / 4 >> exchange;  // 0 once a lane has only two columns left
      const bool second = (lane_index() & distance) != 0;
      if (second) column += 8 * half;
#pragma unroll
      for (int i = 0; i < kPairs / 4; ++i) {
        if (i > 0 && i >= half) continue;
        const float2 kept = second ? sums[half + i] : sums[i];
        const float2 given = second ? sums[i] : sums[half + i];
        sums[i] = {kept.x + __shfl_xor_sync(~0U, given.x, distance),
                   kept.y + __shfl_xor_sync(~0U, given.y, distance)};
      }
    }
    return {column, sums[0]};
  }

 private:
  // Four pairs of each lane make 16 rows of 16 elements, and a lane names half of one row.
  __device__ static uint32_t offset_of(int pair) {
    const uint32_t row = threadIdx.x % kGroupThreads / 32 * 16 + threadIdx.x % 16;
    const uint32_t column = 4 * pair + threadIdx.x % 32 / 16 * 8;
    return swizzled<2 * kWidth>(2 * (row * kWidth + column));
  }
};

}  // namespace ltmatmul::kernels::hopper
