// The forms in which this folder's pointwise kernels are compiled.
#pragma once

#include "kernels/pointwise/tiling.cuh"

namespace ltmatmul::kernels {

// Calls visit.operator()<T, kAligned>(). Only 16-bit types have an aligned form.
template <typename Visitor>
cudaError_t with_chunks(const Extent& extent, std::initializer_list<Rows> operands, Visitor visit) {
  return with_type(extent.dtype, [&]<typename T>() {
    if constexpr (sizeof(T) == 2) {
      if (is_aligned<T>(extent, operands)) return visit.template operator()<T, true>();
    }
    return visit.template operator()<T, false>();
  });
}

__device__ inline Columns columns_from(int64_t column, int64_t end) {
  return {column, static_cast<int>(min(int64_t{kChunk}, end - column))};
}

}  // namespace ltmatmul::kernels
