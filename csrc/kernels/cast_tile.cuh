// A 128x128 tile of the values that are cast. Each of a block's threads holds 8x8 of them in
// registers, so it can write them along either dimension.
#pragma once

#include "kernels/fp8.cuh"
#include "kernels/tiling.cuh"

namespace ltmatmul::kernels {

inline constexpr int kTile = kScaleBlock;
inline constexpr int kLanes = kTile / kChunk;  // threads along each side

struct TilePlace : Columns {
  int x, y;  // of the thread
  int64_t tile_row, tile_column;

  __device__ TilePlace(const Extent& extent, unsigned tile)
      : x(static_cast<int>(threadIdx.x % kLanes)), y(static_cast<int>(threadIdx.x / kLanes)) {
    const auto across = static_cast<unsigned>(ceil_div(extent.columns, kTile));
    tile_row = tile / across;
    tile_column = tile % across;
    column = tile_column * kTile + int64_t{x} * kChunk;
    width = static_cast<int>(min(int64_t{kChunk}, extent.columns - column));
  }

  [[nodiscard]] __device__ int64_t row(int i) const {
    return tile_row * kTile + int64_t{y} * kChunk + i;
  }
};

// Values outside the matrix are zero.
template <typename T, bool kAligned, Producer kProducer>
struct Tile {
  using C = Chunk<T, kAligned>;
  static constexpr int kOutputs = kProducer == Producer::kGateBackward ? 2 : 1;
  static constexpr bool kReadsY = kProducer >= Producer::kGate;
  static constexpr bool kReadsZ = kProducer == Producer::kGateBackward;
  static constexpr int kRowsInFlight = kReadsY ? 4 : kChunk;  // as many as the registers hold

  C values[kOutputs][kChunk];

  __device__ Tile(const Cast& args, const TilePlace& place) {
#pragma unroll
    for (int i = kRowsInFlight; i < kChunk; ++i) {
      if (place.row(i) < args.extent.rows && place.width > 0)
        Operands::prefetch(args, place.row(i), place);
    }
#pragma unroll
    for (int first = 0; first < kChunk; first += kRowsInFlight) {
      Operands operands[kRowsInFlight] = {};
#pragma unroll
      for (int i = 0; i < kRowsInFlight; ++i) {
        const int64_t row = place.row(first + i);
        if (row < args.extent.rows && place.width > 0) operands[i].load(args, row, place);
      }
      const auto produce_rows = [&]<typename F>() {
#pragma unroll
        for (int i = 0; i < kRowsInFlight; ++i) produce<F>(operands[i], first + i);
      };
      with_activation<T>(kProducer == Producer::kCopy ? Activation::kNone : args.activation,
                         produce_rows);
    }
  }

 private:
  struct Operands {
    C x, y, z;

    __device__ static void prefetch(const Cast& args, int64_t row, const TilePlace& place) {
      const auto one = [&](const Rows& rows) {
        asm volatile("prefetch.global.L2 [%0];" ::"l"(C::address(rows, row, place)));
      };
      one(args.x);
      if constexpr (kReadsY) one(args.y);
      if constexpr (kReadsZ) one(args.z);
    }

    __device__ void load(const Cast& args, int64_t row, const TilePlace& place) {
      x.load(args.x, row, place);
      if constexpr (kReadsY) y.load(args.y, row, place);
      if constexpr (kReadsZ) z.load(args.z, row, place);
    }
  };

  template <typename F>
  __device__ static float first_value(const Operands& in, int j) {
    if constexpr (kProducer == Producer::kGate) return F::value(in.x[j]) * in.y[j];
    if constexpr (kProducer == Producer::kDerivative) return F::backward(in.x[j], in.y[j]);
    if constexpr (kReadsZ) return F::backward(in.x[j] * in.z[j], in.y[j]);
    return F::value(in.x[j]);
  }

  template <typename F>
  __device__ void produce(const Operands& in, int row) {
    if constexpr (kProducer == Producer::kCopy) {
      values[0][row] = in.x;
    } else {
      float results[kChunk];
#pragma unroll
      for (int j = 0; j < kChunk; ++j) results[j] = first_value<F>(in, j);
      values[0][row] = C::rounded(results);
      if constexpr (kReadsZ) {
#pragma unroll
        for (int j = 0; j < kChunk; ++j) results[j] = in.x[j] * F::value(in.y[j]);
        values[1][row] = C::rounded(results);
      }
    }
  }
};

// Makes the compiler forget values that it has widened to float. Kept from one pass over a tile to
// the next, they would double its registers.
template <typename C>
__device__ void keep_packed(C (&values)[kChunk]) {
#pragma unroll
  for (int i = 0; i < kChunk * C::kWords; ++i) {
    uint4& word = values[i / C::kWords].words[i % C::kWords];  // NOLINT(misc-const-correctness)
    asm volatile("" : "+r"(word.x), "+r"(word.y), "+r"(word.z), "+r"(word.w));
  }
}

// The largest magnitudes of a tile, in shared memory.
struct Maxima {
  unsigned of_rows[kTile];
  unsigned of_columns[kChunk][kLanes];  // this order keeps the atomics off each other's banks
  unsigned of_tile;

  [[nodiscard]] __device__ unsigned of_column(int column) const {
    return of_columns[column % kChunk][column / kChunk];
  }

  // All of the block's threads call this. It ends with a barrier.
  template <typename C>
  __device__ void find(const C (&values)[kChunk], const TilePlace& place, bool of_lines) {
    if (place.y < kChunk) of_columns[place.y][place.x] = 0;
    if (threadIdx.x == 0) of_tile = 0;
    __syncthreads();
    unsigned columns[kChunk] = {};
#pragma unroll
    for (int i = 0; i < kChunk; ++i) {
      unsigned row = 0;
#pragma unroll
      for (int j = 0; j < kChunk; ++j) {
        const unsigned size = magnitude(values[i][j]);
        columns[j] = max(columns[j], size);
        row = max(row, size);
      }
      if (of_lines) store_row(row, place, i);
    }
    unsigned all = 0;
#pragma unroll
    for (int j = 0; j < kChunk; ++j) {
      all = max(all, columns[j]);
      if (of_lines) atomicMax(&of_columns[j][place.x], columns[j]);
    }
    all = __reduce_max_sync(~0U, all);
    if (threadIdx.x % warpSize == 0) atomicMax(&of_tile, all);
    __syncthreads();
  }

 private:
  __device__ void store_row(unsigned size, const TilePlace& place, int i) {
#pragma unroll
    for (int lanes = kLanes / 2; lanes > 0; lanes /= 2) {
      size = max(size, __shfl_xor_sync(~0U, size, lanes));
    }
    if (place.x == 0) of_rows[place.y * kChunk + i] = size;
  }
};

}  // namespace ltmatmul::kernels
