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

#include "kernels/fragments.cuh"
#include "kernels/lora/mask.cuh"
#include "kernels/pointwise/tiling.cuh"

namespace ltmatmul::kernels {
namespace {

constexpr int kColumns = 32 * kWarps;
constexpr int kStep = 16;
constexpr int kSkew = 8;  // after each row that ldmatrix reads, against bank conflicts

enum Side : uint8_t { kGate, kUp, kLast };  // the last one's operand is the gradient

// Ranks are filled up with zeros to kRank.
template <int kRank, bool kBackward>
struct Shared {
  static constexpr int kOperands = kBackward ? 3 : 2;
  static constexpr int kRowSums = kBackward ? 2 : 1;
  static constexpr int kBlocks = kRank <= 16 || !kBackward ? 2 : 1;  // on an SM at once

  // Each thread has slots of its own. Loading two steps ahead is no faster on an H100.
  uint4 next[kOperands][2][kThreads];
  uint16_t factors[3][kRank][kColumns + kSkew];

  // Steps take turns with two of each, so that one barrier a step is enough.
  float4 row_sums[2][kWarps][kRowSums * kRank / 8][32];
  uint16_t lows[2][kOperands][kStep][kRank + kSkew];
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
    const int first = i % 2 * 2;
    result.at[i / 2][i % 2] = pack<T>(values[i / 2][first], values[i / 2][first + 1]);
  }
  return result;
}

__device__ Packed masked(Packed values, const Packed& kept) {
#pragma unroll
  for (int i = 0; i < 8; ++i) values.at[i / 2][i % 2] &= kept.at[i / 2][i % 2];
  return values;
}

// Copies 16 bytes, or writes zeros and reads nothing.
// NOLINTNEXTLINE(misc-const-correctness): the PTX writes the target
__device__ void start_copy_if(bool copies, uint4* target, const void* source) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(shared_address(target)),
               "l"(source), "r"(copies ? 16 : 0)
               : "memory");
}

// Rows and strides fit 32 bits, as they do for the GEMMs, which makes this one multiplication.
template <typename T>
__device__ T* element(const Rows& rows, unsigned row, unsigned column) {
  return static_cast<T*>(rows.data) + (uint64_t{row} * static_cast<unsigned>(rows.ld) + column);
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
        column_(tile_ * kColumns + 32 * warp_ + lane_ % 4 * 8) {
    const int64_t steps = ceil_div(args.extent.rows, kStep);
    first_row_ = steps * slab_ / args.slabs * kStep;
    end_row_ = min(args.extent.rows, steps * (slab_ + 1) / args.slabs * kStep);
  }

  __device__ void run() {
    if (!is_gated()) fill_with_ones();
    start_copy(first_row_);
    const MaskBits mask(args_.mask, args_.extent.columns);
    const Lows first_lows = load_lows(first_row_);
    load_factors();
    store_lows(first_lows, turn_);
    __syncthreads();

    for (unsigned row = first_row_; row < end_row_; row += kStep) {
      const Lows next_lows = load_lows(row + kStep);
      Packed results[S::kRowSums];
      if constexpr (kBackward) {
        backward(row, mask, results);
      } else {
        forward(row, mask, results[0]);
      }
#pragma unroll
      for (int i = 0; i < S::kRowSums; ++i) sum_over_columns(i, results[i]);
      store_lows(next_lows, 1 - turn_);
      __syncthreads();
      write_low_parts(row);
      turn_ = 1 - turn_;
    }
    __pipeline_wait_prior(0);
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

  [[nodiscard]] __device__ unsigned columns() const { return args_.extent.columns; }
  [[nodiscard]] __device__ bool is_gated() const { return args_.up.data != nullptr; }
  [[nodiscard]] __device__ bool drops() const { return args_.mask.seed != nullptr; }

  [[nodiscard]] __device__ bool is_inside(unsigned row) const {
    return row < end_row_ && column_ < columns();
  }

  __device__ void fill_with_ones() {
    const unsigned ones = pack<T>(1, 1);
    for (auto& slots : shared_.next[kUp]) slots[threadIdx.x] = {ones, ones, ones, ones};
  }

  __device__ void start_copy(unsigned first_row) {
#pragma unroll
    for (int i = 0; i < 2 * S::kOperands; ++i) {
      if (i / 2 == kUp && !is_gated()) continue;
      const unsigned row = first_row + i % 2 * 8 + lane_ / 4;
      start_copy_if(is_inside(row), &shared_.next[i / 2][i % 2][threadIdx.x],
                    element<T>(operand(i / 2), row, column_));
    }
    __pipeline_commit();
  }

  [[nodiscard]] __device__ Packed kept_at(const MaskBits& mask, unsigned first_row) const {
    Packed kept;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const Kept row = mask.at(first_row + 8 * half + lane_ / 4, column_);
#pragma unroll
      for (int i = 0; i < 4; ++i) kept.at[i][half] = row.pairs[i];
    }
    return kept;
  }

  __device__ void unpack(Values& values, int side) const {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const Chunk<T, true> chunk{{shared_.next[side][half][threadIdx.x]}};
#pragma unroll
      for (int i = 0; i < kChunk; ++i) values[i / 2][2 * half + i % 2] = chunk[i];
    }
  }

  // As an assignment, nvcc 13.0 splits this into four stores.
  __device__ void store(const Packed& values, const Rows& rows, unsigned first_row) const {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const unsigned row = first_row + 8 * half + lane_ / 4;
      if (!is_inside(row)) continue;
      asm volatile("st.global.v4.b32 [%0], {%1,%2,%3,%4};" ::"l"(element<T>(rows, row, column_)),
                   "r"(values.at[0][half]), "r"(values.at[1][half]), "r"(values.at[2][half]),
                   "r"(values.at[3][half]));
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
#pragma unroll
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

  [[nodiscard]] __device__ Lows load_lows(unsigned first_row) const {
    const unsigned row = first_row + threadIdx.x / 16;
    Lows lows;
#pragma unroll
    for (int i = 0; i < S::kOperands * kTiles; ++i) {
      const HiddenAdapter& of = adapter(i / kTiles);
      const int rank = i % kTiles * 16 + lane_ % 16;
      lows.at[i / kTiles][i % kTiles] =
          row < end_row_ && rank < of.rank ? *element<uint16_t>(of.low, row, rank) : 0;
    }
    return lows;
  }

  __device__ void store_lows(const Lows& lows, int turn) {
#pragma unroll
    for (int i = 0; i < S::kOperands * kTiles; ++i) {
      shared_.lows[turn][i / kTiles][threadIdx.x / 16][i % kTiles * 16 + lane_ % 16] =
          lows.at[i / kTiles][i % kTiles];
    }
  }

  template <bool kTransposed>
  [[nodiscard]] __device__ Quad low_tile(int side, int tile) const {
    return load_quad<kTransposed>(
        shared_address(&shared_.lows[turn_][side][lane_ % 16][16 * tile + lane_ / 16 * 8]));
  }

  // Eight ranks of the warp's columns.
  template <bool kTransposed>
  [[nodiscard]] __device__ Quad factor_strip(int side, int strip) const {
    return load_quad<kTransposed>(
        shared_address(&shared_.factors[side][8 * strip + lane_ % 8][32 * warp_ + lane_ / 8 * 8]));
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
      shared_.row_sums[turn_][warp_][index * kRank / 8 + strip][lane_] = {sums[0], sums[1], sums[2],
                                                                          sums[3]};
    }
  }

  // A thread adds up two neighbouring ranks of one row over the warps.
  __device__ void write_low_parts(unsigned first_row) const {
    constexpr unsigned kPairsOfSide = kRank / 8 * 64;
    constexpr unsigned kPairs = S::kRowSums * kPairsOfSide;
#pragma unroll
    for (unsigned first = 0; first < kPairs; first += kThreads) {
      const unsigned pair = first + threadIdx.x;
      if (pair >= kPairs) return;
      float2 sum{};
#pragma unroll
      for (int warp = 0; warp < kWarps; ++warp) {
        const float2 part = reinterpret_cast<const float2*>(shared_.row_sums[turn_][warp])[pair];
        sum = {sum.x + part.x, sum.y + part.y};
      }
      const bool is_up = pair >= kPairsOfSide;
      const HiddenAdapter& of = adapter(kBackward ? kGate : kLast);
      const unsigned ranks = is_up ? args_.of_up.rank : of.rank;
      const unsigned row = first_row + pair % 2 * 8 + pair / 8 % 8;
      const unsigned rank = pair / 64 % (kRank / 8) * 8 + pair / 2 % 4 * 2;
      if (row >= end_row_ || rank >= ranks) continue;
      float* target = (is_up ? args_.of_up.low_parts : of.low_parts) +
                      (tile_ * args_.extent.rows + row) * ranks + rank;
      if (ranks % 2 == 0) {
        asm volatile("st.global.v2.f32 [%0], {%1,%2};" ::"l"(target), "f"(sum.x), "f"(sum.y));
      } else {
        target[0] = sum.x;
        if (rank + 1 < ranks) target[1] = sum.y;
      }
    }
  }

  __device__ void write_factor_parts(int side) const {
    const HiddenAdapter& of = adapter(side);
    if (int64_t{column_} >= args_.extent.columns) return;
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

  // The thread's slots are free after this, and start to fill again.
  __device__ void adapted(Values& gate, Values& up, unsigned row) {
    unpack(gate, kGate);
    unpack(up, kUp);
    start_copy(row + kStep);
    add_adapter(gate, kGate);
    add_adapter(up, kUp);
  }

  __device__ void forward(unsigned row, const MaskBits& mask, Packed& hidden) {
    Values gate;
    Values up;
    __pipeline_wait_prior(0);
    adapted(gate, up, row);
    with_activation<T>(args_.activation, [&]<typename F>() {
      for_each_value([&](int pair, int i) { up[pair][i] *= F::value(gate[pair][i]); });
    });
    hidden = packed<T>(up);
    store(hidden, args_.out, row);
    if (drops()) hidden = masked(hidden, kept_at(mask, row));
  }

  __device__ void backward(unsigned row, const MaskBits& mask, Packed* grads) {
    Values grad = {};
    add_adapter(grad, kLast);
    unsigned bits = 0;  // the mask in one register, until it is needed again
    if (drops()) {
      const Packed kept = kept_at(mask, row);
      for_each_value([&](int pair, int i) {
        const unsigned word = kept.at[pair][i / 2];
        if ((word >> i % 2 * 16 & 1U) == 0) grad[pair][i] = 0;
        if (i % 2 == 0) bits |= word & 0x10001U << (2 * pair + i / 2);
      });
    }
    Values gate;
    Values up;
    __pipeline_wait_prior(0);
    unpack(up, kLast);
    for_each_value([&](int pair, int i) { grad[pair][i] += up[pair][i]; });
    adapted(gate, up, row);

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
    Packed hidden = packed<T>(up);
    if (drops()) {
#pragma unroll
      for (int i = 0; i < 8; ++i) hidden.at[i / 2][i % 2] &= (bits >> i & 0x10001U) * 0xFFFFU;
    }
    store(grads[kGate], args_.out, row);
    if (is_gated()) store(grads[kUp], args_.out_up, row);
    sum_over_rows(kGate, grads[kGate]);
    sum_over_rows(kUp, grads[kUp]);
    sum_over_rows(kLast, hidden);
  }

  const AdaptedHidden& args_;
  S& shared_;
  int lane_, warp_;
  unsigned tile_, slab_;
  unsigned column_;  // the first of the lane's eight
  unsigned first_row_, end_row_;
  int turn_ = 0;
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
  static_assert(kMostRankInActivation == 32);
  const int rank = std::max({args.of_gate.rank, args.of_up.rank, args.of_last.rank});
  const auto by_rank = [&]<bool kBackward>() {
    if (rank <= 16) return visit.template operator()<16, kBackward>();
    return visit.template operator()<32, kBackward>();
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
