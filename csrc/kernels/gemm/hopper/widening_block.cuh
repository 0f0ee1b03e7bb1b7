// A GEMM that widens FP8 weights to 16 bits on their way from shared memory to the tensor cores.
//
// Only the product's left operand can come from registers, so the weight is that one and tokens are
// the columns. A block has 128 rows of the weight, 64 for each of two warpgroups, and one more warp
// that loads. The blocks of a cluster split k, and add their sums in the order of their ranks.
// A transposed weight's rows are the stored matrix's columns.
#pragma once

#include "kernels/fp8/fp8.cuh"
#include "kernels/gemm/decode.h"
#include "kernels/gemm/hopper/tma.cuh"
#include "kernels/gemm/hopper/wgmma.cuh"
#include "kernels/launch.cuh"

namespace ltmatmul::kernels::hopper {

constexpr int kWeightRows = 2 * kProductRows;
static_assert(kWeightRows == kScaleBlock, "a block meets one scale at a time");
constexpr int kMostSplits = 8;
constexpr int kMostTokens = 256;  // in a tile

// A stage has two boxes of the input: two panels of the same tokens, or one of each of two parts.
struct TileForm {
  int tokens;

  constexpr explicit TileForm(int tokens) : tokens(tokens) {}

  [[nodiscard]] constexpr int parts() const { return tokens > 128 ? 2 : 1; }
  [[nodiscard]] constexpr int depth() const { return 2 * kPanelWidth / parts(); }
  [[nodiscard]] constexpr int stage_bytes() const { return depth() * (2 * tokens + kWeightRows); }
  [[nodiscard]] constexpr int residents() const { return tokens <= 64 ? 2 : 1; }

  // The widest need more than an even share of registers, which only a whole warpgroup can give.
  [[nodiscard]] constexpr bool trades_registers() const { return tokens > 128; }
  [[nodiscard]] constexpr int threads() const {
    return 2 * kGroupThreads + (trades_registers() ? kGroupThreads : 32);
  }
};

struct Widening {
  CUtensorMap input, weight;
  Decode args;
  int token_tiles;
  int part_tokens;  // the tokens are shared evenly, and the last parts move back to end with them
  int splits, stages;
  int first_tile;  // of the weight
};

// Follows the stages.
struct Factors {
  float scale[kWeightRows], bias[kWeightRows];
};

// Scales that are the same along a sum wait for the epilogue. The others go into the weights, which
// gives those of a dequantised copy.
enum class Weights : uint8_t { kRowScales, kBlockScales, kTransposed };

template <typename T, int kTokens, Weights kWeights>
class WideningBlock {
 public:
  __device__ WideningBlock(const Widening& gemm, uint8_t* shared)
      : gemm_(gemm),
        args_(gemm.args),
        ring_(*reinterpret_cast<Ring*>(shared)),
        buffers_(shared + kBufferAlignment),
        split_(static_cast<int>(blockIdx.x) % gemm.splits) {
    // Clusters that share weights run side by side, so the later ones find them in L2.
    const int cluster = static_cast<int>(blockIdx.x) / gemm.splits;
    first_part_ = cluster % gemm.token_tiles * kParts;
    first_row_ = (gemm.first_tile + cluster / gemm.token_tiles) * kWeightRows;
    const int steps = static_cast<int>(ceil_div(args_.k, kDepth));
    first_step_ = steps * split_ / gemm.splits;
    end_step_ = steps * (split_ + 1) / gemm.splits;
  }

  __device__ void run() {
    const int warp = warp_index();
    if (warp == kMultiplyingWarps && is_elected()) prepare();
    if (warp < kMultiplyingWarps) prefetch_weights();
    __syncthreads();
    await_previous_kernel();
    if (warp >= kMultiplyingWarps) {
      if constexpr (kTradesRegisters) keep_few_registers();
      if (warp == kMultiplyingWarps) {
        if (is_elected()) load_operands();
        __syncwarp();
        load_factors();
      }
      await_sums();
      await_readers();
    } else {
      if constexpr (kTradesRegisters) take_many_registers();
      Sums sums;
      multiply(sums, warp);
      // The sums take the stages' place, once both warpgroups have read them.
      asm volatile("bar.sync 1, %0;" ::"n"(32 * kMultiplyingWarps) : "memory");
      share(sums, warp);
      await_sums();
      write_out(warp);
      await_readers();
    }
  }

 private:
  static constexpr bool kBlockScales = kWeights == Weights::kBlockScales;
  static constexpr bool kTransposed = kWeights == Weights::kTransposed;
  static constexpr int kMultiplyingWarps = 2 * kGroupWarps;
  static constexpr int kPrefetchedDepth = 256;  // more would get in the previous kernel's way
  // A token's float32 sums. The padding puts a warp's writes in different banks.
  static constexpr int kSumsStride = kWeightRows + 4;
  static constexpr TileForm kForm{kTokens};
  static constexpr int kDepth = kForm.depth();
  static constexpr int kParts = kForm.parts();
  static constexpr bool kTradesRegisters = kForm.trades_registers();
  static constexpr int kStageBytes = kForm.stage_bytes();
  static constexpr int kPanelBytes = kTokens * kPanelRowBytes;
  static constexpr int kInputBytes = kDepth / kPanelWidth * kPanelBytes;
  static constexpr int kProducts = kDepth / kProductDepth / 2;  // in half a stage

  using Sums = float[kTokens / 2];
  using Fragments = uint32_t[kProducts][4];

  // For a transposed weight, a lane holds the scales of a step's terms lane, lane + 32 and so on.
  // With block scales, each lane holds that of one of the next 32 steps.
  struct LaneScales {
    float values[kTransposed ? kDepth / 32 : 1];
  };

  [[nodiscard]] __device__ uint8_t* stage_at(int index) const {
    return reinterpret_cast<uint8_t (*)[kStageBytes]>(buffers_)[index];
  }

  [[nodiscard]] __device__ Factors& factors() const {
    return *reinterpret_cast<Factors*>(stage_at(gemm_.stages));
  }

  [[nodiscard]] __device__ float* sums_of(int token) const {
    return reinterpret_cast<float (*)[kSumsStride]>(buffers_)[token];
  }

  __device__ void await_sums() const {
    if (gemm_.splits > 1) {
      sync_cluster();
    } else {
      asm volatile("barrier.sync 2;" ::: "memory");
    }
  }

  // The other blocks may still be reading this one's sums.
  __device__ void await_readers() const {
    if (gemm_.splits > 1) sync_cluster_unordered();
  }

  [[nodiscard]] __device__ int first_token_of(int part) const {
    return min((first_part_ + part) * gemm_.part_tokens,
               static_cast<int>(args_.extent.rows) - gemm_.part_tokens);
  }

  __device__ void prepare() {
    prefetch_map(gemm_.input);
    prefetch_map(gemm_.weight);
    ring_.init(gemm_.stages, kMultiplyingWarps);
    Barrier::publish();
  }

  // L2 is coherent, so this may run before the previous kernel has finished.
  __device__ void prefetch_weights() const {
    const int64_t first = int64_t{first_step_} * kDepth;
    const int64_t end = min(args_.k, min(int64_t{end_step_} * kDepth, first + kPrefetchedDepth));
    const auto prefetch = [&](int64_t row, int64_t column) {
      const auto* weights = static_cast<const uint8_t*>(args_.weight.data);
      prefetch_to_l2(weights + row * args_.weight.ld + column);
    };
    if constexpr (kTransposed) {
      const int64_t k = first + threadIdx.x;
      const int64_t last = min(args_.extent.columns, int64_t{first_row_} + kWeightRows);
      for (int64_t row = first_row_; k < end && row < last; row += 32) prefetch(k, row);
    } else if (const int64_t row = first_row_ + threadIdx.x / 2; row < args_.extent.columns) {
      for (int64_t k = first + int64_t{threadIdx.x % 2} * 32; k < end; k += 64) prefetch(row, k);
    }
  }

  __device__ void load_operands() {
    const int bytes = kWeightRows * kDepth + 2 * gemm_.part_tokens * kPanelRowBytes;
    Cursor stage{gemm_.stages};
#pragma unroll 1
    for (int step = first_step_; step < end_step_; ++step, stage.advance()) {
      ring_.await_free(stage);
      const Barrier& filled = ring_.filled[stage.index];
      const uint32_t target = shared_address(stage_at(stage.index));
      const int k = step * kDepth;
      filled.arrive_expecting(bytes);
      const Corner corner = kTransposed ? Corner{k, first_row_} : Corner{first_row_, k};
      load_box(target + kInputBytes, gemm_.weight, corner, filled, Reuse::kUnlikely);
#pragma unroll
      for (int box = 0; box < 2; ++box) {
        const Corner at{first_token_of(box % kParts), k + box / kParts * kPanelWidth};
        load_box(target + box * kInputBytes / 2, gemm_.input, at, filled);
      }
    }
  }

  __device__ void load_factors() {
    const T* bias = static_cast<const T*>(args_.bias);
    float scales[kWeightRows / 32];
    T biases[kWeightRows / 32];
#pragma unroll
    for (int i = 0; i < kWeightRows / 32; ++i) {
      const int64_t row =
          min(int64_t{first_row_ + 32 * i + lane_index()}, args_.extent.columns - 1);
      scales[i] = kWeights == Weights::kRowScales ? scale_at(args_.scales, row, 0) : 1;
      biases[i] = bias == nullptr ? T{} : bias[row];
    }
#pragma unroll
    for (int i = 0; i < kWeightRows / 32; ++i) {
      factors().scale[32 * i + lane_index()] = scales[i];
      factors().bias[32 * i + lane_index()] = static_cast<float>(biases[i]);
    }
  }

  __device__ static uint32_t widen(uint16_t two_bytes, float scale) {
    if constexpr (!kBlockScales) return kernels::widen<T>(two_bytes);
    const float2 wide = __half22float2(pair_from_fp8(two_bytes, false));
    return pack<T>(wide.x * scale, wide.y * scale);
  }

  // `place` is that of the lane's first two weights in the stage's box.
  __device__ static void read(Fragments& weights, const uint8_t* box, uint32_t place, int half,
                              float scale) {
#pragma unroll
    for (int i = 0; i < kProducts; ++i) {
      const uint8_t* bytes = box + (place ^ (half * kProducts + i) * kProductDepth);
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        const int offset = j % 2 * 8 * kDepth + j / 2 * 8;
        weights[i][j] = widen(*reinterpret_cast<const uint16_t*>(bytes + offset), scale);
      }
    }
  }

  // `place` is that of the warp's 16 weights in the lane's line of the box. ldmatrix transposes
  // pairs of bytes, so a lane's two rows of the product are neighbours, and not 8 apart.
  __device__ static void read_transposed(Fragments& weights, const uint8_t* box, uint32_t place,
                                         int half, const LaneScales& scales) {
#pragma unroll
    for (int i = 0; i < kProducts / 2; ++i) {
      const int part = half * kProducts / 2 + i;  // of 32 terms
      const Quad bytes = load_quad<true>(shared_address(box) + place + part * 32 * kWeightRows);
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        const auto real = [&](int term) {
          const float2 wide = __half22float2(pair_from_fp8(bytes.at[j] >> 16 * term, false));
          const float scale =
              __shfl_sync(~0U, scales.values[part], 8 * j + lane_index() % 4 * 2 + term);
          return float2{wide.x * scale, wide.y * scale};
        };
        const float2 even = real(0);
        const float2 odd = real(1);
        weights[2 * i + j / 2][j % 2 * 2] = pack<T>(even.x, odd.x);
        weights[2 * i + j / 2][j % 2 * 2 + 1] = pack<T>(even.y, odd.y);
      }
    }
  }

  [[nodiscard]] __device__ LaneScales scales_from(int step) const {
    LaneScales scales{{1}};
    if constexpr (kTransposed) {
#pragma unroll
      for (int i = 0; i < kDepth / 32; ++i) {
        const int first = 32 * i;
        const int64_t k = min(int64_t{step} * kDepth + first + lane_index(), args_.k - 1);
        scales.values[i] = scale_at(args_.scales, k, first_row_);
      }
    } else if constexpr (kBlockScales) {
      const int64_t own = min(step + lane_index(), end_step_ - 1);
      scales.values[0] = scale_at(args_.scales, first_row_, own * kDepth);
    }
    return scales;
  }

  __device__ static void multiply_half(Sums& sums, Fragments& weights, const uint8_t* stage,
                                       uint32_t place, int half, const LaneScales& scales) {
    if constexpr (kTransposed) {
      read_transposed(weights, stage + kInputBytes, place, half, scales);
    } else {
      read(weights, stage + kInputBytes, place, half, scales.values[0]);
    }
    for (auto& fragment : weights) pin(fragment);
    const uint64_t input = operand_at(shared_address(stage));
    begin_products();
#pragma unroll
    for (int i = 0; i < kProducts; ++i) {
      const int k = (half * kProducts + i) * kProductDepth;
      multiply_add<T>(sums, weights[i],
                      operand_after(input, k / kPanelWidth * kPanelBytes + k % kPanelWidth * 2));
    }
    commit_products();
    await_products<1>();
  }

  // The first block of a cluster starts from the addend, whose loads hide behind the first stage's.
  __device__ void start(Sums& sums, int warp) const {
    const bool adds = kTransposed && args_.addend.data != nullptr && split_ == 0;
    const T* column = static_cast<const T*>(args_.addend.data) +
                      min(int64_t{first_row_ + row_of(warp, 0)}, args_.extent.columns - 2);
#pragma unroll
    for (int i = 0; i < kTokens / 2; ++i) {
      if (i / 2 % 2 != 0) continue;
      constexpr int kPartSums = kTokens / 2 / kParts;
      const int token =
          first_token_of(i / kPartSums) + min(token_of(i % kPartSums), gemm_.part_tokens - 1);
      const T* first = column + token * args_.addend.ld;
      const float2 pair = unpack<T>(adds ? *reinterpret_cast<const uint32_t*>(first) : 0);
      sums[i] = pair.x;
      sums[i + 2] = pair.y;
    }
  }

  // One half of a stage is widened while the other is multiplied.
  __device__ void multiply(Sums& sums, int warp) {
    const int lane = lane_index();
    const uint32_t place = kTransposed
                               ? swizzled<kWeightRows>(lane * kWeightRows + 16 * warp)
                               : swizzled<kDepth>((16 * warp + lane / 4) * kDepth + lane % 4 * 2);
    Fragments weights[2];
    LaneScales loaded = scales_from(first_step_);
    Cursor stage{gemm_.stages};
    int previous = 0;
    start(sums, warp);
    pin(sums);
#pragma unroll 1
    for (int done = 0; done < end_step_ - first_step_; ++done, stage.advance()) {
      LaneScales scales = loaded;
      if constexpr (kBlockScales) scales.values[0] = __shfl_sync(~0U, loaded.values[0], done % 32);
      if (kTransposed || done % 32 == 31) loaded = scales_from(first_step_ + done + 1);
      const uint8_t* buffer = stage_at(stage.index);
      ring_.await_filled(stage);
      multiply_half(sums, weights[0], buffer, place, 0, scales);
      if (done > 0) ring_.used[previous].arrive_as_warp();
      multiply_half(sums, weights[1], buffer, place, 1, scales);
      previous = stage.index;
    }
    await_products<0>();
    pin(sums);
  }

  // Where in the tile a lane's sum belongs.
  __device__ static int token_of(int index) {
    return index / 4 * 8 + index % 2 + lane_index() % 4 * 2;
  }
  __device__ static int row_of(int warp, int index) {
    const int second = index / 2 % 2;
    return 16 * warp +
           (kTransposed ? lane_index() / 4 * 2 + second : lane_index() / 4 + second * 8);
  }

  __device__ void share(const Sums& sums, int warp) {
#pragma unroll
    for (int i = 0; i < kTokens / 2; ++i) sums_of(token_of(i))[row_of(warp, i)] = sums[i];
  }

  [[nodiscard]] __device__ float4 sum_of_splits(const float* own) const {
    if (gemm_.splits == 1) return *reinterpret_cast<const float4*>(own);
    float4 parts[kMostSplits] = {};
#pragma unroll
    for (int rank = 0; rank < kMostSplits; ++rank) {
      if (rank < gemm_.splits) parts[rank] = read_in_block(shared_address(own), rank);
    }
    float4 sum{};
#pragma unroll
    for (int rank = 0; rank < kMostSplits; ++rank) {
      const float4& part = parts[rank];
      sum = {sum.x + part.x, sum.y + part.y, sum.z + part.z, sum.w + part.w};
    }
    return sum;
  }

  // The cluster's warps take a token each, and a lane four of its outputs.
  __device__ void write_out(int warp) const {
    const int column = 4 * lane_index();
    const float4 scale = *reinterpret_cast<const float4*>(factors().scale + column);
    const float4 bias = *reinterpret_cast<const float4*>(factors().bias + column);
    const int64_t width = args_.extent.columns - first_row_ - column;
    const bool whole = width >= 4 && args_.out.ld % 4 == 0;
#pragma unroll 2
    for (int index = warp * gemm_.splits + split_; index < kParts * gemm_.part_tokens;
         index += kMultiplyingWarps * gemm_.splits) {
      const int part = index % kParts;
      const int token = first_token_of(part) + index / kParts;
      const float4 sum = sum_of_splits(sums_of(part * kTokens / kParts + index / kParts) + column);
      if (token < (first_part_ + part) * gemm_.part_tokens) continue;  // an earlier part has it
      const uint2 pairs{pack<T>(sum.x * scale.x + bias.x, sum.y * scale.y + bias.y),
                        pack<T>(sum.z * scale.z + bias.z, sum.w * scale.w + bias.w)};
      uint16_t* out =
          static_cast<uint16_t*>(args_.out.data) + token * args_.out.ld + first_row_ + column;
      if (whole) {
        *reinterpret_cast<uint2*>(out) = pairs;
        continue;
      }
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        if (i < width) out[i] = (i < 2 ? pairs.x : pairs.y) >> i % 2 * 16;
      }
    }
  }

  const Widening& gemm_;
  const Decode& args_;
  Ring& ring_;
  uint8_t* buffers_;
  int split_;
  int first_part_, first_row_, first_step_, end_step_;
};

}  // namespace ltmatmul::kernels::hopper
