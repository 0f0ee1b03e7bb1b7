// What came with cuBLASLt 12.9. Older headers have no names for it.
#pragma once

#include <algorithm>

#include "lt/problem.h"

namespace ltmatmul::lt {

inline constexpr int64_t kScaleForEachRow = 3;
inline constexpr int64_t kScaleFor1x128 = 4;
inline constexpr int64_t kScaleFor128x128 = 5;
inline constexpr auto kComputeBf16x9 = static_cast<cublasComputeType_t>(78);

// Such a problem has no algorithm, so a layer multiplies dequantised operands.
inline bool is_too_new(const Problem& problem, size_t library_version) {
  const int64_t mode = std::max(problem.a_scale, problem.b_scale) - 1;
  return library_version < 120900 &&
         (mode >= kScaleForEachRow || problem.compute == kComputeBf16x9);
}

}  // namespace ltmatmul::lt
