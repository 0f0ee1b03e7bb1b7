// Device helpers for FP8 values and their scales.
#pragma once

#include <cuda_fp16.h>
#include <cuda_fp8.h>

#include <cfloat>
#include <type_traits>

#include "kernels/fp8/fp8_kernels.h"

namespace ltmatmul::kernels {

__device__ inline float& scale_at(const Scales& scales, int64_t row, int64_t column) {
  return scales.data[(row >> scales.row_shift) * scales.row_stride +
                     column / kScaleBlock * scales.block_stride];
}

// Magnitudes are compared by their bits, which order as the values do and put NaN above all.
__device__ inline unsigned magnitude(float value) { return __float_as_uint(value) & 0x7FFFFFFFU; }

// The floor keeps the reciprocal finite for zeros and for tiny values.
__device__ inline float scale_for(unsigned largest_magnitude, bool e5m2) {
  const float scale = __uint_as_float(largest_magnitude) / (e5m2 ? 57344.0F : 448.0F);
  return scale < FLT_MIN ? FLT_MIN : scale;
}

// A quotient with the bits of a true division, which matter at the ties of FP8's rounding. An
// infinity becomes NaN here, so that saturation cannot hide it.
struct Divisor {
  float value, reciprocal;

  __device__ float divide(float x) const {
    const float estimate = x * reciprocal;
    return fmaf(-fmaf(estimate, value, -x), reciprocal, estimate);  // these signs keep a -0
  }
};

template <__nv_fp8_interpretation_t kFormat>
__device__ unsigned four_to_fp8(const float* values) {
  const unsigned low = __nv_cvt_float2_to_fp8x2({values[0], values[1]}, __NV_SATFINITE, kFormat);
  const unsigned high = __nv_cvt_float2_to_fp8x2({values[2], values[3]}, __NV_SATFINITE, kFormat);
  return low | high << 16U;
}

__device__ inline uint2 eight_to_fp8(const float* values, bool e5m2) {
  if (e5m2) return {four_to_fp8<__NV_E5M2>(values), four_to_fp8<__NV_E5M2>(values + 4)};
  return {four_to_fp8<__NV_E4M3>(values), four_to_fp8<__NV_E4M3>(values + 4)};
}

// The two FP8 values in the low half of `bits`. Every one of them is exact in fp16 and in bf16.
__device__ inline __half2 pair_from_fp8(unsigned bits, bool e5m2) {
  const auto pair = static_cast<__nv_fp8x2_storage_t>(bits);
  return e5m2 ? __nv_cvt_fp8x2_to_halfraw2(pair, __NV_E5M2)
              : __nv_cvt_fp8x2_to_halfraw2(pair, __NV_E4M3);
}

// Two e4m3 values as a pair of 16-bit ones.
template <typename T>
__device__ unsigned widen(unsigned two_bytes) {
  const __half2 pair = pair_from_fp8(two_bytes, false);
  if constexpr (std::is_same_v<T, __half>) return *reinterpret_cast<const unsigned*>(&pair);
  const float2 wide = __half22float2(pair);
  return __byte_perm(__float_as_uint(wide.x), __float_as_uint(wide.y), 0x7632);
}

}  // namespace ltmatmul::kernels
