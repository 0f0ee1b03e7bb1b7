// The host's side of the kernels in this folder, which alone is compiled for sm_90a.
#pragma once

#include <cuda.h>

#include "kernels/kernels.h"

namespace ltmatmul::kernels::hopper {

// Of a dimension or a stride. Places are 32-bit, and a tile may reach past the end.
inline constexpr int64_t kLargestSize = int64_t{1} << 30;

// Whether the GPU is a Hopper, and the build has code for it.
bool is_available(const Queue& queue);

struct Shape {
  int64_t rows = 0, columns = 0;
};

// With numbers, row i of an operand is row numbers[i] of its matrix, or zeros if that is no row.
struct Sources {
  const int32_t* numbers = nullptr;
  int64_t rows = 0;  // of the matrix
};

// Describes matrices to the tensor memory accelerator, and remembers the first failure.
class Mapper {
 public:
  // Rows must start on 16 bytes. A box's rows have 64 or 128 bytes, and are swizzled. An absent
  // matrix gives a map that must not be used.
  CUtensorMap map(const Rows& matrix, Shape shape, Shape box, int element_bytes = 2);

  [[nodiscard]] cudaError_t status() const { return status_; }

 private:
  cudaError_t status_ = cudaSuccess;
};

struct Grid {
  int64_t blocks = 0;
  int cluster = 1;
  int threads = 0;
  int buffer_bytes = 0;
};

// For a kernel with one parameter. Its start overlaps the end of the kernel before it.
cudaError_t launch_clusters(const void* kernel, const Grid& grid, const Queue& queue,
                            const void* parameter);

}  // namespace ltmatmul::kernels::hopper
