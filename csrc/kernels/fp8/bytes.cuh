// Reads FP8 values for a pointwise kernel.
#pragma once

#include "kernels/pointwise/tiling.cuh"

namespace ltmatmul::kernels {

template <bool kAligned>
__device__ uint2 load_bytes(const Rows& rows, int64_t row, const Columns& place) {
  const uint8_t* source = static_cast<const uint8_t*>(rows.data) + row * rows.ld + place.column;
  uint2 words;
  if constexpr (kAligned) {
    words = *reinterpret_cast<const uint2*>(source);
  } else {
    uint8_t bytes[kChunk];
#pragma unroll
    for (int i = 0; i < kChunk; ++i) bytes[i] = i < place.width ? source[i] : 0;
    memcpy(&words, bytes, sizeof(words));
  }
  return words;
}

}  // namespace ltmatmul::kernels
