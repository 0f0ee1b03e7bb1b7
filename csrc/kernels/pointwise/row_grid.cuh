// How a kernel finds a row of a RowGrid, and reads factors that may be fp32 beside 16-bit data.
#pragma once

#include "kernels/pointwise/norm.h"
#include "kernels/pointwise/tiling.cuh"

namespace ltmatmul::kernels {

// Divides numbers below 2^31 with one multiplication (Granlund and Montgomery).
class Divisor {
 public:
  explicit Divisor(int64_t value)
      : value_(static_cast<unsigned>(std::max<int64_t>(value, 1))),
        shift_(std::bit_width(value_ - 1)),
        magic_(static_cast<unsigned>((((uint64_t{1} << shift_) - value_) << 32U) / value_ + 1)) {}

  [[nodiscard]] __device__ unsigned value() const { return value_; }
  [[nodiscard]] __device__ unsigned quotient(unsigned n) const {
    return (__umulhi(n, magic_) + n) >> shift_;
  }

 private:
  unsigned value_, shift_, magic_;
};

struct GridIndex {
  unsigned outer, middle, inner;

  // The row's first element.
  template <typename T>
  [[nodiscard]] __device__ T* in(const GridRows& rows) const {
    return static_cast<T*>(rows.data) +
           (outer * rows.strides[0] + middle * rows.strides[1] + inner * rows.strides[2]);
  }
};

struct RowFinder {
  unsigned rows;
  Divisor middle, inner;

  explicit RowFinder(const RowGrid& grid)
      : rows(static_cast<unsigned>(grid.rows())), middle(grid.sizes[1]), inner(grid.sizes[2]) {}

  __device__ GridIndex operator()(unsigned row) const {
    const unsigned line = inner.quotient(row);
    const unsigned outer = middle.quotient(line);
    return {outer, line - outer * middle.value(), row - line * inner.value()};
  }
};

template <typename T>
__device__ Chunk<T, true> chunk_at(T* address) {
  Chunk<T, true> chunk;
  chunk.load({address}, 0, {});
  return chunk;
}

// In PTX, because nvcc 13.0 splits some of the rotary kernel's stores into words.
template <typename T>
__device__ void store_chunk(const Wide<T> (&values)[kChunk], T* address) {
  const auto chunk = Chunk<T, true>::rounded(values);
#pragma unroll
  for (int i = 0; i < Chunk<T, true>::kWords; ++i) {
    const uint4 word = chunk.words[i];
    asm volatile("st.global.v4.u32 [%0], {%1, %2, %3, %4};"
                 :
                 : "l"(reinterpret_cast<uint4*>(address) + i), "r"(word.x), "r"(word.y),
                   "r"(word.z), "r"(word.w)
                 : "memory");
  }
}

// Unlike chunk_at, this goes through L1, where the other rows of the block find it.
template <typename F>
__device__ void load_factors(const F* address, float (&values)[kChunk]) {
  Chunk<F, true> chunk;
#pragma unroll
  for (int i = 0; i < Chunk<F, true>::kWords; ++i)
    chunk.words[i] = reinterpret_cast<const uint4*>(address)[i];
#pragma unroll
  for (int i = 0; i < kChunk; ++i) values[i] = chunk[i];
}

// Calls visit.operator()<F>() with the type of the factors. A branch that a whole grid takes alike
// costs less than twice the kernels would.
template <typename T, typename Visitor>
__device__ __forceinline__ void with_factor_type(bool is_float, Visitor visit) {
  if (sizeof(T) == 2 && is_float) {
    visit.template operator()<float>();
  } else {
    visit.template operator()<T>();
  }
}

template <typename T>
__device__ Wide<T> factor_at(const void* data, int64_t index, bool is_float) {
  if (sizeof(T) == 2 && is_float) return static_cast<const float*>(data)[index];
  return static_cast<Wide<T>>(static_cast<const T*>(data)[index]);
}

}  // namespace ltmatmul::kernels
