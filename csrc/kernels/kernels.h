// What the launchers of all our kernels take.
#pragma once

#include <cuda_runtime_api.h>

#include <cstdint>

namespace ltmatmul::kernels {

enum class Dtype : uint8_t { kHalf, kBFloat16, kFloat, kDouble };

struct Queue {
  cudaStream_t stream = nullptr;
  int multiprocessors = 0;
  int compute_capability = 0;  // 90 for Hopper
};

// Rows that are dense and `ld` elements apart. Null data marks an optional operand as absent.
struct Rows {
  void* data = nullptr;
  int64_t ld = 0;
};

struct Extent {
  int64_t rows = 0;
  int64_t columns = 0;
  Dtype dtype = Dtype::kFloat;
};

}  // namespace ltmatmul::kernels
