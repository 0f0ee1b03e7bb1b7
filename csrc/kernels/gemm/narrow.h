// Products with one small size, as a head with a few outputs has them forward and backward. Each
// reads or writes one large matrix once, so memory sets its time.
#pragma once

#include <cstddef>

#include "kernels/kernels.h"

namespace ltmatmul::kernels {

inline constexpr int64_t kMostNarrow = 7;
inline constexpr int64_t kMostNarrowInTiles = 32;  // for a forward in 16 bits, on tensor cores

// kN and kTokens are the N and the M of a forward, whose a and b both have their lines along K.
enum class NarrowSize : uint8_t { kM, kK, kN, kTokens };

// out = a @ b + bias, summed in float32 in a fixed order. The long lines of the operands are
// multiples of 8 elements, and start on 16 bytes.
struct Narrow {
  NarrowSize size = NarrowSize::kN;
  Extent extent;  // of out, with the dtype of a and b, which is not kDouble
  int64_t k = 0;
  Rows a;
  bool a_is_transposed = false;  // never in a forward
  Rows b;                        // in a forward, its transpose
  const void* bias = nullptr;    // only in a forward
  Rows out;                      // contiguous
  bool wide_out = false;         // out is float32
  void* scratch = nullptr;       // of narrow_scratch_bytes
};
cudaError_t narrow_gemm(const Narrow& args, const Queue& queue);
size_t narrow_scratch_bytes(const Narrow& args, const Queue& queue);

// The part of narrow_gemm that runs on tensor cores: for kN and kTokens, in 16 bits.
cudaError_t narrow_tiles(Narrow args, const Queue& queue);

}  // namespace ltmatmul::kernels
