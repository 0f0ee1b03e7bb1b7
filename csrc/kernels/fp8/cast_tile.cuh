// A 128x128 tile of the values that are cast. Each of a block's threads holds 8x8 of them in
// registers, so it can write them along either dimension.
#pragma once

#include "kernels/fp8/fp8.cuh"
#include "kernels/fp8/producers.cuh"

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

  [[nodiscard]] __device__ bool holds(int i, const Extent& extent) const {
    return row(i) < extent.rows && width > 0;
  }
};

// Values outside the matrix are zero.
template <typename T, bool kAligned, Producer kProducer>
struct Tile {
  using C = Chunk<T, kAligned>;
  using In = Operands<T, kAligned, kProducer>;
  static constexpr int kOutputs = In::kOutputs;
  static constexpr int kRowsInFlight = In::kReadsY ? 4 : kChunk;  // as many as the registers hold

  C values[kOutputs][kChunk];

  __device__ Tile(const Cast& args, const TilePlace& place) {
#pragma unroll
    for (int first = 0; first < kChunk; first += kRowsInFlight) {
      In operands[kRowsInFlight] = {};
#pragma unroll
      for (int i = 0; i < kRowsInFlight; ++i) {
        if (place.holds(first + i, args.extent))
          operands[i].load(args, place.row(first + i), place);
      }
      In::with_functor(args, [&]<typename F>() {
#pragma unroll
        for (int i = 0; i < kRowsInFlight * kOutputs; ++i) {
          values[i % kOutputs][first + i / kOutputs] =
              operands[i / kOutputs].template produce<F>(i % kOutputs);
        }
      });
    }
  }
};

__device__ inline void store_eight(uint2 bytes, const Rows& rows, int64_t row, int64_t column) {
  if (column >= rows.ld) return;
  *reinterpret_cast<uint2*>(static_cast<uint8_t*>(rows.data) + row * rows.ld + column) = bytes;
}

// Shared memory for what runs along a tile's columns. All of the block's threads call each method,
// with a function that gives the thread's part of its column j.
struct TileExchange {
  uint2 transposed[kTile][kLanes];
  float sums[kLanes][kTile];

  // Each row of the target gets 128 bytes at once. The exclusive or spreads a half warp over all
  // banks.
  template <typename Bytes>
  __device__ void write_transposed(Bytes bytes_of, const Extent& extent, const Rows& rows,
                                   const TilePlace& place) {
#pragma unroll
    for (int j = 0; j < kChunk; ++j)
      transposed[place.x * kChunk + j][place.y ^ place.x] = bytes_of(j);
    __syncthreads();
#pragma unroll
    for (int j = 0; j < kChunk; ++j) {
      const int line = place.y * kChunk + j;
      const int64_t row = place.tile_column * kTile + line;
      if (row >= extent.columns) break;
      store_eight(transposed[line][place.x ^ place.y], rows, row,
                  place.tile_row * kTile + int64_t{place.x} * kChunk);
    }
  }

  template <typename Sum>
  __device__ void write_sums(Sum sum_of, const Extent& extent, float* partials,
                             const TilePlace& place) {
#pragma unroll
    for (int j = 0; j < kChunk; ++j) sums[place.y][place.x * kChunk + j] = sum_of(j);
    __syncthreads();
    const int64_t column = place.tile_column * kTile + threadIdx.x;
    if (threadIdx.x >= kTile || column >= extent.columns) return;
    float sum = 0;
#pragma unroll
    for (int i = 0; i < kLanes; ++i) sum += sums[i][threadIdx.x];
    partials[place.tile_row * extent.columns + column] = sum;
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
