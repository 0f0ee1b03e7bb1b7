// The RMS norm and the rotary embedding. Both compute in fp32 (fp64 for fp64).
#pragma once

#include <array>
#include <cstddef>
#include <limits>

#include "kernels/kernels.h"

namespace ltmatmul::kernels {

// Batch, position and head, in whatever order memory has them.
inline constexpr int kLevels = 3;
using Levels = std::array<int64_t, kLevels>;  // the outermost first

inline constexpr int64_t kMostGridRows = std::numeric_limits<int32_t>::max();

// The rows that a kernel visits: at most kMostGridRows.
struct RowGrid {
  Levels sizes{1, 1, 1};
  int64_t columns = 0;
  Dtype dtype = Dtype::kFloat;

  [[nodiscard]] int64_t rows() const { return sizes[0] * sizes[1] * sizes[2]; }
};

// An operand's dense rows, with a stride for each level of the grid.
struct GridRows {
  void* data = nullptr;
  Levels strides{};
};

// Whether the norm takes rows of this width 16 bytes at a time. Then every row of every operand
// must start at a multiple of 16 bytes: the order of a row's sum never depends on its address.
bool rms_norm_needs_alignment(int64_t columns, Dtype dtype);

struct RmsNorm {
  RowGrid grid;
  GridRows input;
  void* weight = nullptr;     // may be absent
  bool float_weight = false;  // or it has the grid's dtype
  double eps = 0, offset = 0;
  void* out = nullptr;  // dense, in the grid's order
};
cudaError_t rms_norm(const RmsNorm& args, const Queue& queue);

// Works each row's norm out again, which costs no memory traffic.
struct RmsNormBackward {
  RmsNorm norm;  // `out` receives the input's gradient, and may be absent
  GridRows grad;
  void* grad_weight = nullptr;  // has the weight's dtype, and may be absent
  void* scratch = nullptr;      // of rms_norm_scratch_bytes, if there is a grad_weight
};
cudaError_t rms_norm_backward(const RmsNormBackward& args, const Queue& queue);
size_t rms_norm_scratch_bytes(const RowGrid& grid, const Queue& queue);

struct Rotary {
  RowGrid grid;
  GridRows input, cos, sin, out;
  int64_t rotated = 0;        // columns; the rest are copied
  bool float_tables = false;  // or cos and sin have the grid's dtype
  bool interleaved = false;
  bool transposed = false;  // applies the transposed map, which takes a gradient back
};
cudaError_t rotary(const Rotary& args, const Queue& queue);

}  // namespace ltmatmul::kernels
