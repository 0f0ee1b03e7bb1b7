// A block's hidden layer with its adapters, bound by moving each hidden-sized tensor once.
//
// A block of threads owns 256 columns, whose factors stay in shared memory, and walks down a slab
// of rows, 16 at a step. A warp has 32 of the columns. The order of columns within a product is
// free as long as both operands agree, so a lane's 16-byte access of eight columns is its share of
// four 8x8 matrices, and the data never leaves the registers between the products.
//
// Sums over rows stay in registers until the slab ends. Sums over columns are added across the
// warps at each step. Both leave as parts, which sum_parts adds in a fixed order.
#include <cuda_pipeline_primitives.h>

#include "kernels/lora/fragments.cuh"
#include "kernels/lora/mask.cuh"
#include "kernels/pointwise/tiling.cuh"

namespace ltmatmul::kernels {
namespace {

constexpr int kWarps = kThreads / 32;
constexpr int kColumns = 32 * kWarps;
constexpr int kStep = 16;
constexpr int kSkew = 8;  // after each row that ldmatrix reads, against bank conflicts

enum Side : uint8_t { kGate, kUp, kLast };  // the last one's operand is the gradient

// Ranks are filled up with zeros to kRank.
template <int kRank, bool kBackward>
struct Shared {
  static constexpr int kOperands = kBackward ? 3 : 2;
  static constexpr int kRowSums = kBackward ? 2 : 1;
  static constexpr int kStages = 2;
  static constexpr int kBlocks = kRank <= (kBackward ? 16 : 32) ? 2 : 1;  // on an SM at once

  uint4 ring[kStages][kOperands][2][kThreads];  // each thread has slots of its own
  float4 row_sums[kWarps][kRowSums * kRank / 8][32];
  uint16_t factors[3][kRank][kColumns + kSkew];
  uint16_t lows[kOperands][kStep][kRank + kSkew];
};

// A lane's part of a step: four pairs of columns, in row lane / 4 and then 8 rows further down.
using Values = float[4][4];
struct Packed {
  unsigned at[4][2];
};

template <typename T>
__device__ Packed packed(const Values& values) {
  Packed result;
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    const float* pair = &values[i / 2][i % 2 * 2];
    result.at[i / 2][i % 2] = rounded_pair<T>({pair[0], pair[1]});
  }
  return result;
}

// `kept` has a bit for each of the upper row's eight columns, and then for the lower row's.
__device__ bool is_kept(unsigned kept, int pair, int i) {
  return (kept >> (i / 2 * 8 + 2 * pair + i % 2) & 1U) != 0;
}

template <typename Function>
__device__ void for_each_value(Function function) {
#pragma unroll
  for (int i = 0; i < 16; ++i) function(i / 4, i % 4);
}

template <typename T, int kRank, bool kBackward>
class Walk {
  using S = Shared<kRank, kBackward>;
  static constexpr int kTiles = kRank / 16;
  using ColumnSums = Values[kTiles];
  struct Lows {
    uint16_t at[S::kOperands][kTiles];
  };

 public:
  __device__ Walk(const AdaptedHidden& args, S& shared, unsigned tiles)
      : args_(args),
        shared_(shared),
        lane_(static_cast<int>(threadIdx.x % 32)),
        warp_(static_cast<int>(threadIdx.x / 32)),
        tile_(blockIdx.x % tiles),
        slab_(blockIdx.x / tiles),
        column_(int64_t{tile_} * kColumns + 32 * warp_ + lane_ % 4 * 8) {
    const int64_t steps = ceil_div(args.extent.rows, kStep);
    first_row_ = steps * slab_ / args.slabs * kStep;
    end_row_ = min(args.extent.rows, steps * (slab_ + 1) / args.slabs * kStep);
  }

  __device__ void run() {
#pragma unroll
    for (int i = 0; i < S::kStages; ++i) start_copy(i, first_row_ + int64_t{i} * kStep);
    const MaskBits mask(args_.mask, args_.extent.columns);
    store_lows(load_lows(first_row_));
    load_factors();
    __syncthreads();

    int stage = 0;
    for (int64_t row = first_row_; row < end_row_; row += kStep) {
      const Lows next_lows = load_lows(row + kStep);
      const int64_t upper = row + lane_ / 4;
      const unsigned kept = args_.mask.seed == nullptr
                                ? ~0U
                                : mask.at(upper, column_) | mask.at(upper + 8, column_) << 8U;
      __pipeline_wait_prior(S::kStages - 1);
      Packed results[S::kRowSums];
      if constexpr (kBackward) {
        backward(stage, row, kept, results);
      } else {
        forward(stage, row, kept, results[0]);
      }
      stage = (stage + 1) % S::kStages;

      __syncthreads();  // this step's lows and the last step's sums have been read
#pragma unroll
      for (int i = 0; i < S::kRowSums; ++i) sum_over_columns(i, results[i]);
      store_lows(next_lows);
      __syncthreads();
      write_low_parts(row);
    }
    if constexpr (kBackward) {
#pragma unroll
      for (int side = 0; side < 3; ++side) write_factor_parts(side);
    }
  }

 private:
  [[nodiscard]] __device__ const HiddenAdapter& adapter(int side) const {
    if (side == kLast) return args_.of_last;
    return side == kGate ? args_.of_gate : args_.of_up;
  }

  [[nodiscard]] __device__ const Rows& operand(int side) const {
    if (side == kLast) return args_.grad;
    return side == kGate ? args_.gate : args_.up;
  }

  [[nodiscard]] __device__ bool is_inside(int64_t row) const {
    return row < end_row_ && column_ < args_.extent.columns;
  }

  __device__ void start_copy(int stage, int64_t first_row) {
#pragma unroll
    for (int i = 0; i < 2 * S::kOperands; ++i) {
      const Rows& rows = operand(i / 2);
      const int64_t row = first_row + i % 2 * 8 + lane_ / 4;
      uint4* target = &shared_.ring[stage][i / 2][i % 2][threadIdx.x];
      if (rows.data != nullptr && is_inside(row)) {
        __pipeline_memcpy_async(target, static_cast<const T*>(rows.data) + row * rows.ld + column_,
                                sizeof(uint4));
      } else {
        *target = {};
      }
    }
    __pipeline_commit();
  }

  __device__ void unpack(Values& values, int stage, int side) const {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const Chunk<T, true> chunk{{shared_.ring[stage][side][half][threadIdx.x]}};
#pragma unroll
      for (int i = 0; i < kChunk; ++i) values[i / 2][2 * half + i % 2] = chunk[i];
    }
  }

  __device__ void store(const Packed& values, const Rows& rows, int64_t first_row) const {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int64_t row = first_row + 8 * half + lane_ / 4;
      if (!is_inside(row)) continue;
      *reinterpret_cast<uint4*>(static_cast<T*>(rows.data) + row * rows.ld + column_) = {
          values.at[0][half], values.at[1][half], values.at[2][half], values.at[3][half]};
    }
  }

  // A thread has a column, and puts it where the lane that loads that column will look for it.
  __device__ void load_factors() {
    const int64_t column = int64_t{tile_} * kColumns + threadIdx.x;
    const int place = 32 * warp_ + lane_ % 8 / 2 * 8 + lane_ / 8 * 2 + lane_ % 2;
#pragma unroll
    for (int side = 0; side < 3; ++side) {
      const HiddenAdapter& of = adapter(side);
      const int rank = column < args_.extent.columns ? of.rank : 0;
      const auto* source = static_cast<const uint16_t*>(of.factor) + column * of.column_stride;
#pragma unroll 1
      for (int first = 0; first < kRank; first += 16) {
        uint16_t loaded[16];
#pragma unroll
        for (int i = 0; i < 16; ++i)
          loaded[i] = first + i < rank ? source[(first + i) * of.rank_stride] : 0;
#pragma unroll
        for (int i = 0; i < 16; ++i) shared_.factors[side][first + i][place] = loaded[i];
      }
    }
  }

  [[nodiscard]] __device__ Lows load_lows(int64_t first_row) const {
    const int64_t row = first_row + threadIdx.x / 16;
    Lows lows;
#pragma unroll
    for (int i = 0; i < S::kOperands * kTiles; ++i) {
      const HiddenAdapter& of = adapter(i / kTiles);
      const int rank = i % kTiles * 16 + lane_ % 16;
      lows.at[i / kTiles][i % kTiles] =
          row < end_row_ && rank < of.rank
              ? static_cast<const uint16_t*>(of.low.data)[row * of.low.ld + rank]
              : 0;
    }
    return lows;
  }

  __device__ void store_lows(const Lows& lows) {
#pragma unroll
    for (int i = 0; i < S::kOperands * kTiles; ++i) {
      shared_.lows[i / kTiles][threadIdx.x / 16][i % kTiles * 16 + lane_ % 16] =
          lows.at[i / kTiles][i % kTiles];
    }
  }

  template <bool kTransposed>
  [[nodiscard]] __device__ Quad low_tile(int side, int tile) const {
    return load_quad<kTransposed>(&shared_.lows[side][lane_ % 16][16 * tile + lane_ / 16 * 8]);
  }

  // Eight ranks of the warp's columns.
  template <bool kTransposed>
  [[nodiscard]] __device__ Quad factor_strip(int side, int strip) const {
    return load_quad<kTransposed>(
        &shared_.factors[side][8 * strip + lane_ % 8][32 * warp_ + lane_ / 8 * 8]);
  }

  // values += low @ factor
  __device__ void add_adapter(Values& values, int side) const {
#pragma unroll
    for (int tile = 0; tile < kTiles; ++tile) {
      const Quad low = low_tile<false>(side, tile);
      const Quad upper = factor_strip<true>(side, 2 * tile);
      const Quad lower = factor_strip<true>(side, 2 * tile + 1);
#pragma unroll
      for (int i = 0; i < 4; ++i) multiply_add<T>(values[i], low, upper.at[i], lower.at[i]);
    }
  }

  // sums += low.T @ values
  __device__ void sum_over_rows(int side, const Packed& values) {
    Packed turned;
#pragma unroll
    for (int i = 0; i < 8; ++i) turned.at[i / 2][i % 2] = transposed(values.at[i / 2][i % 2]);
#pragma unroll
    for (int tile = 0; tile < kTiles; ++tile) {
      const Quad each = low_tile<true>(side, tile);
      const Quad low{{each.at[0], each.at[2], each.at[1], each.at[3]}};
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        multiply_add<T>(column_sums_[side][tile][i], low, turned.at[i][0], turned.at[i][1]);
      }
    }
  }

  // values @ factor.T over the warp's columns: for gate or up in backward, or for the last layer.
  __device__ void sum_over_columns(int index, const Packed& values) {
    const auto& at = values.at;
#pragma unroll
    for (int strip = 0; strip < kRank / 8; ++strip) {
      const Quad factor = factor_strip<false>(kBackward ? index : kLast, strip);
      float sums[4] = {};
      multiply_add<T>(sums, {{at[0][0], at[0][1], at[1][0], at[1][1]}}, factor.at[0], factor.at[1]);
      multiply_add<T>(sums, {{at[2][0], at[2][1], at[3][0], at[3][1]}}, factor.at[2], factor.at[3]);
      shared_.row_sums[warp_][index * kRank / 8 + strip][lane_] = {sums[0], sums[1], sums[2],
                                                                   sums[3]};
    }
  }

  // Each warp adds up some strips, or half of one where there are too few to go round.
  __device__ void write_low_parts(int64_t first_row) const {
    for (int i = warp_; i < 2 * S::kRowSums * kRank / 8; i += kWarps) {
      const int strip = i / 2;
      float2 sum{};
#pragma unroll
      for (int warp = 0; warp < kWarps; ++warp) {
        const float2 part =
            reinterpret_cast<const float2*>(&shared_.row_sums[warp][strip][lane_])[i % 2];
        sum = {sum.x + part.x, sum.y + part.y};
      }
      const bool is_up = strip >= kRank / 8;
      const int ranks = is_up ? args_.of_up.rank : adapter(kBackward ? kGate : kLast).rank;
      float* parts = is_up ? args_.of_up.low_parts : adapter(kBackward ? kGate : kLast).low_parts;
      const int64_t row = first_row + i % 2 * 8 + lane_ / 4;
      const int rank = strip % (kRank / 8) * 8 + lane_ % 4 * 2;
      const int64_t index = (tile_ * args_.extent.rows + row) * ranks + rank;
      if (row >= end_row_ || rank >= ranks) continue;
      if (ranks % 2 == 0) {
        *reinterpret_cast<float2*>(parts + index) = sum;
      } else {
        parts[index] = sum.x;
        if (rank + 1 < ranks) parts[index + 1] = sum.y;
      }
    }
  }

  __device__ void write_factor_parts(int side) const {
    const HiddenAdapter& of = adapter(side);
    if (column_ >= args_.extent.columns) return;
    float* parts = of.factor_parts + slab_ * of.slab_stride + column_ * of.column_stride;
#pragma unroll
    for (int tile = 0; tile < kTiles; ++tile) {
      for_each_value([&](int pair, int i) {
        const int rank = 16 * tile + i / 2 * 8 + lane_ / 4;
        if (rank >= of.rank) return;
        parts[(2 * pair + i % 2) * of.column_stride + rank * of.rank_stride] =
            column_sums_[side][tile][pair][i];
      });
    }
  }

  __device__ void adapted(Values& gate, Values& up, int stage) const {
    unpack(gate, stage, kGate);
    unpack(up, stage, kUp);
    add_adapter(gate, kGate);
    add_adapter(up, kUp);
    if (args_.up.data == nullptr) for_each_value([&](int pair, int i) { up[pair][i] = 1; });
  }

  __device__ static Packed masked(Packed values, unsigned kept) {
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      values.at[i / 2][i % 2] &= (is_kept(kept, i / 2, i % 2 * 2) ? 0xFFFFU : 0U) |
                                 (is_kept(kept, i / 2, i % 2 * 2 + 1) ? 0xFFFF0000U : 0U);
    }
    return values;
  }

  __device__ void forward(int stage, int64_t row, unsigned kept, Packed& hidden) {
    Values gate;
    Values up;
    adapted(gate, up, stage);
    start_copy(stage, row + int64_t{S::kStages} * kStep);
    with_activation<T>(args_.activation, [&]<typename F>() {
      for_each_value([&](int pair, int i) { up[pair][i] *= F::value(gate[pair][i]); });
    });
    hidden = packed<T>(up);
    store(hidden, args_.out, row);
    if (args_.mask.seed != nullptr) hidden = masked(hidden, kept);
  }

  __device__ void backward(int stage, int64_t row, unsigned kept, Packed* grads) {
    Values grad;
    unpack(grad, stage, kLast);
    if (args_.mask.seed == nullptr) {
      add_adapter(grad, kLast);
    } else {
      Values extra = {};
      add_adapter(extra, kLast);
      for_each_value(
          [&](int pair, int i) { grad[pair][i] += is_kept(kept, pair, i) ? extra[pair][i] : 0; });
    }
    Values gate;
    Values up;
    adapted(gate, up, stage);
    start_copy(stage, row + int64_t{S::kStages} * kStep);

    // In place, the three become the gradient of gate, the hidden layer and the gradient of up.
    with_activation<T>(args_.activation, [&]<typename F>() {
      for_each_value([&](int pair, int i) {
        const float value = F::value(gate[pair][i]);
        gate[pair][i] = F::backward(grad[pair][i] * up[pair][i], gate[pair][i]);
        up[pair][i] *= value;
        grad[pair][i] *= value;
      });
    });
    grads[kGate] = packed<T>(gate);
    grads[kUp] = packed<T>(grad);
    const Packed hidden = packed<T>(up);
    store(grads[kGate], args_.out, row);
    if (args_.up.data != nullptr) store(grads[kUp], args_.out_up, row);
    sum_over_rows(kGate, grads[kGate]);
    sum_over_rows(kUp, grads[kUp]);
    sum_over_rows(kLast, args_.mask.seed == nullptr ? hidden : masked(hidden, kept));
  }

  const AdaptedHidden& args_;
  S& shared_;
  int lane_, warp_;
  unsigned tile_, slab_;
  int64_t column_;  // the first of the lane's eight
  int64_t first_row_, end_row_;
  ColumnSums column_sums_[3] = {};
};

template <typename T, int kRank, bool kBackward>
__global__ void __launch_bounds__(kThreads, Shared<kRank, kBackward>::kBlocks)
    adapted_hidden_kernel(AdaptedHidden args, unsigned tiles) {
  extern __shared__ uint4 shared[];
  Walk<T, kRank, kBackward> walk(args, *reinterpret_cast<Shared<kRank, kBackward>*>(shared), tiles);
  await_previous_kernel();
  walk.run();
}

// Calls visit.operator()<kRank, kBackward>().
template <typename Visitor>
auto with_form(const AdaptedHidden& args, Visitor visit) {
  static_assert(kMostRankInActivation == 64);
  const int rank = std::max({args.of_gate.rank, args.of_up.rank, args.of_last.rank});
  const auto by_rank = [&]<bool kBackward>() {
    if (rank <= 16) return visit.template operator()<16, kBackward>();
    if (rank <= 32) return visit.template operator()<32, kBackward>();
    return visit.template operator()<64, kBackward>();
  };
  return args.grad.data == nullptr ? by_rank.template operator()<false>()
                                   : by_rank.template operator()<true>();
}

}  // namespace

int64_t hidden_tiles(const Extent& extent) { return ceil_div(extent.columns, kColumns); }

size_t hidden_shared_bytes(const AdaptedHidden& args) {
  return with_form(args,
                   [&]<int kRank, bool kBackward>() { return sizeof(Shared<kRank, kBackward>); });
}

// Each slab loads the factors again and adds a part to their gradients, so there are as few as
// keep the GPU's last wave of blocks mostly full.
int64_t hidden_slabs(const AdaptedHidden& args, const Queue& queue) {
  const int64_t tiles = hidden_tiles(args.extent);
  const int64_t wave =
      int64_t{queue.multiprocessors} * with_form(args, [&]<int kRank, bool kBackward>() {
        return Shared<kRank, kBackward>::kBlocks;
      });
  int64_t room = wave;
  while (room % tiles * 5 > room) room += wave;
  return std::min(room / tiles, ceil_div(args.extent.rows, 2 * kStep));
}

cudaError_t adapted_hidden(const AdaptedHidden& args, const Queue& queue) {
  return with_form(args, [&]<int kRank, bool kBackward>() {
    constexpr size_t kBytes = sizeof(Shared<kRank, kBackward>);
    const auto kernel = args.extent.dtype == Dtype::kHalf
                            ? adapted_hidden_kernel<__half, kRank, kBackward>
                            : adapted_hidden_kernel<__nv_bfloat16, kRank, kBackward>;
    const cudaError_t status =
        cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, kBytes);
    if (status != cudaSuccess) return status;
    const int64_t tiles = hidden_tiles(args.extent);
    return launch<kBytes>(kernel, tiles * args.slabs, dim3(kThreads), queue, args,
                          static_cast<unsigned>(tiles));
  });
}

}  // namespace ltmatmul::kernels
