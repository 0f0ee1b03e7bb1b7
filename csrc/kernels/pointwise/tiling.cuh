// How the pointwise kernels walk a matrix. A thread owns a chunk of eight columns, which is one
// 16-byte access of a 16-bit type and one byte of a ReLU mask, and visits it in several rows.
#pragma once

#include <algorithm>
#include <bit>
#include <cstring>
#include <initializer_list>

#include "kernels/fragments.cuh"
#include "kernels/launch.cuh"
#include "kernels/pointwise/functors.cuh"

namespace ltmatmul::kernels {

inline constexpr int kChunk = 8;

// Rows whose loads are in flight together: 64 bytes a thread for each operand.
template <typename T, bool kAligned>
inline constexpr int kUnroll = kAligned ? 8 / sizeof(T) : 1;

// A block covers `threads.x` chunks of a slab of rows. Neighbouring blocks lie side by side.
// Slabs are taken last first: the GEMM before left its last rows in L2, and the next starts on top.
struct Tiling {
  dim3 threads;
  unsigned tiles = 0;  // across
  int64_t slab_rows = 0;
  int64_t slabs = 0;

  Tiling(const Extent& extent, int64_t widest, int64_t rows_per_thread) {
    const int64_t chunks = ceil_div(extent.columns, kChunk);
    const auto across = static_cast<unsigned>(std::clamp<int64_t>(chunks, 1, widest));
    threads = dim3(std::bit_ceil(across), kThreads / std::bit_ceil(across));
    tiles = static_cast<unsigned>(ceil_div(chunks, threads.x));
    slab_rows = threads.y * rows_per_thread;
    slabs = std::max<int64_t>(1, ceil_div(extent.rows, slab_rows));
  }

  [[nodiscard]] int64_t blocks() const { return tiles * slabs; }
};

// The calling thread's chunk.
struct Columns {
  int64_t column = 0;
  int width = 0;  // how many of its columns exist
};

// The calling thread's part of the matrix: rows first_row, first_row + blockDim.y, and so on.
struct Place : Columns {
  int64_t slab, first_row, end_row;

  __device__ Place(const Extent& extent, const Tiling& tiling)
      : slab(tiling.slabs - 1 - blockIdx.x / tiling.tiles),
        first_row(slab * tiling.slab_rows + threadIdx.y) {
    column = (int64_t{blockIdx.x % tiling.tiles} * blockDim.x + threadIdx.x) * kChunk;
    width = static_cast<int>(min(int64_t{kChunk}, extent.columns - column));
    end_row = width > 0 ? min(extent.rows, (slab + 1) * tiling.slab_rows) : 0;
  }

  __device__ uint8_t& mask_byte(const Rows& mask, int64_t row) const {
    return static_cast<uint8_t*>(mask.data)[row * mask.ld + column / kChunk];
  }

  // Calls `load(row)` for several rows, and only then `use(row, loaded)` for each.
  template <int kRows, typename Load, typename Use>
  __device__ void for_each_row(Load load, Use use) const {
    const int64_t step = blockDim.y;
    for (int64_t row = first_row; row < end_row; row += kRows * step) {
      decltype(load(row)) loaded[kRows];
#pragma unroll
      for (int i = 0; i < kRows; ++i) {
        if (row + i * step < end_row) loaded[i] = load(row + i * step);
      }
#pragma unroll
      for (int i = 0; i < kRows; ++i) {
        if (row + i * step < end_row) use(row + i * step, loaded[i]);
      }
    }
  }
};

__device__ inline unsigned part_of(uint4 word, int i) {
  if (i < 2) return i == 0 ? word.x : word.y;
  return i == 2 ? word.z : word.w;
}

// Eight elements, held as words so that two 16-bit ones share a register.
template <typename T, bool kAligned>
struct Chunk {
  static constexpr int kWords = kChunk * sizeof(T) / sizeof(uint4);
  static constexpr bool kBypassesL1 = kAligned && kWords == 1;  // no sector is read twice
  uint4 words[kWords];

  __device__ static T* address(const Rows& rows, int64_t row, const Columns& place) {
    return static_cast<T*>(rows.data) + row * rows.ld + place.column;
  }

  // For aligned data.
  __device__ void load_through_l1(const Rows& rows, int64_t row, const Columns& place) {
    const auto* source = reinterpret_cast<const uint4*>(address(rows, row, place));
#pragma unroll
    for (int i = 0; i < kWords; ++i) words[i] = source[i];
  }

  __device__ void load(const Rows& rows, int64_t row, const Columns& place) {
    const T* source = address(rows, row, place);
    if constexpr (kBypassesL1) {
      words[0] = __ldcg(reinterpret_cast<const uint4*>(source));
    } else if constexpr (kAligned) {
      load_through_l1(rows, row, place);
    } else {
      T elements[kChunk];
#pragma unroll
      for (int i = 0; i < kChunk; ++i) elements[i] = i < place.width ? source[i] : T(0.0F);
      memcpy(words, elements, sizeof(words));
    }
  }

  // For the last reading of aligned data, whose room in L2 is better spent on what is being
  // written.
  __device__ void load_once(const Rows& rows, int64_t row, const Columns& place) {
#if __CUDA_ARCH__ >= 800
    if constexpr (kBypassesL1) {
      uint64_t policy;
      uint4& word = words[0];  // NOLINT(misc-const-correctness)
      asm("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(policy));
      asm volatile("ld.global.cg.L2::cache_hint.v4.u32 {%0, %1, %2, %3}, [%4], %5;"
                   : "=r"(word.x), "=r"(word.y), "=r"(word.z), "=r"(word.w)
                   : "l"(address(rows, row, place)), "l"(policy));
      return;
    }
#endif
    load(rows, row, place);
  }

  // 16-bit elements are picked by name. Through a copied array they give the same machine code,
  // but the FP8 casts take half as long again to compile.
  __device__ Wide<T> operator[](int i) const {
    if constexpr (std::is_same_v<T, __half>) {
      const unsigned pair = part_of(words[0], i / 2);
      return __half2float(__ushort_as_half(i % 2 == 0 ? pair : pair >> 16U));
    } else if constexpr (sizeof(T) == 2) {  // one instruction, where the cast takes two
      const unsigned pair = part_of(words[0], i / 2);
      return __uint_as_float(i % 2 == 0 ? pair << 16U : pair & 0xFFFF0000U);
    } else {
      T elements[kChunk];
      memcpy(elements, words, sizeof(words));
      return elements[i];
    }
  }

  // 16-bit values are rounded in pairs: a single conversion runs on the slow unit that exp2 needs.
  __device__ static Chunk rounded(const Wide<T> (&values)[kChunk]) {
    Chunk chunk;
    if constexpr (sizeof(T) == 2) {
      unsigned pairs[kChunk / 2];
#pragma unroll
      for (int i = 0; i < kChunk; i += 2) pairs[i / 2] = pack<T>(values[i], values[i + 1]);
      memcpy(chunk.words, pairs, sizeof(words));
    } else {
      memcpy(chunk.words, values, sizeof(words));
    }
    return chunk;
  }

  __device__ static void store(const Wide<T> (&values)[kChunk], const Rows& rows, int64_t row,
                               const Columns& place) {
    T* target = address(rows, row, place);
    if constexpr (kAligned) {
      const Chunk chunk = rounded(values);
#pragma unroll
      for (int i = 0; i < kWords; ++i) reinterpret_cast<uint4*>(target)[i] = chunk.words[i];
    } else {
#pragma unroll
      for (int i = 0; i < kChunk; ++i) {
        if (i < place.width) target[i] = static_cast<T>(values[i]);
      }
    }
  }
};

// Whether all chunks of all operands are whole and start at a multiple of 16 bytes.
template <typename T>
bool is_aligned(const Extent& extent, std::initializer_list<Rows> operands) {
  return extent.columns % kChunk == 0 &&
         std::all_of(operands.begin(), operands.end(), [](const Rows& rows) {
           return (reinterpret_cast<uintptr_t>(rows.data) | rows.ld * sizeof(T)) % 16 == 0;
         });
}

}  // namespace ltmatmul::kernels
