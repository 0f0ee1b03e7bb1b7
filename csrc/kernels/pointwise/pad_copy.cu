// The target is written as one flat run of aligned 16-byte vectors. Each is cut out of the two
// aligned source vectors that it straddles, so an odd row length costs no narrow accesses, except
// where a vector crosses the end of a row.
#include <cstring>

#include "kernels/launch.cuh"
#include "kernels/pointwise/pointwise.h"

namespace ltmatmul::kernels {
namespace {

using Unit = uint16_t;  // all element types are copied as runs of these
constexpr int kUnits = sizeof(uint4) / sizeof(Unit);
constexpr int kVectorsPerThread = 2;

__device__ uint4 zero_bytes;

// The 16 bytes that start `offset` bytes into `low`.
__device__ uint4 cut(uint4 low, uint4 high, unsigned offset) {
  unsigned w[] = {low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w};
#pragma unroll
  for (int i = 0; i < 6; ++i) w[i] = (offset & 8U) != 0 ? w[i + 2] : w[i];
#pragma unroll
  for (int i = 0; i < 5; ++i) w[i] = (offset & 4U) != 0 ? w[i + 1] : w[i];
  const unsigned bits = (offset & 3U) * 8;
  return {__funnelshift_r(w[0], w[1], bits), __funnelshift_r(w[1], w[2], bits),
          __funnelshift_r(w[2], w[3], bits), __funnelshift_r(w[3], w[4], bits)};
}

// A position in the target.
struct Cursor {
  int64_t batch, row, column;

  __device__ Cursor(const PadCopy& args, int64_t index) {
    row = index / args.target_columns;
    column = index - row * args.target_columns;
    batch = args.batch == 1 ? 0 : row / args.target_rows;
    row -= batch * args.target_rows;
  }

  // Null where the target holds a zero.
  __device__ const Unit* source(const PadCopy& args) const {
    const bool inside =
        batch < args.batch && row < args.source_rows && column < args.source_columns;
    const int64_t offset = batch * args.source_batch_stride + row * args.source.ld + column;
    return inside ? static_cast<const Unit*>(args.source.data) + offset : nullptr;
  }

  __device__ void advance(const PadCopy& args) {
    const bool next_row = ++column == args.target_columns;
    column = next_row ? 0 : column;
    row += next_row ? 1 : 0;
    const bool next_batch = row == args.target_rows;
    row = next_batch ? 0 : row;
    batch += next_batch ? 1 : 0;
  }
};

// A warp waits for its slowest lane, so this has no branches and all its loads fly together.
__device__ uint4 gather(const PadCopy& args, Cursor cursor) {
  const Unit* sources[kUnits];
#pragma unroll
  for (const Unit*& source : sources) {
    source = cursor.source(args);
    source = source != nullptr ? source : reinterpret_cast<const Unit*>(&zero_bytes);
    cursor.advance(args);
  }
  Unit units[kUnits];
#pragma unroll
  for (int i = 0; i < kUnits; ++i) units[i] = *sources[i];
  uint4 vector;
  memcpy(&vector, units, sizeof(vector));
  return vector;
}

// Sizes and strides are in units.
__global__ void __launch_bounds__(kThreads) pad_copy_kernel(PadCopy args) {
  const int64_t total = args.batch * args.target_rows * args.target_columns;
  const int64_t first = (int64_t{blockIdx.x} * kThreads * kVectorsPerThread + threadIdx.x) * kUnits;
  await_previous_kernel();

  uint4 low[kVectorsPerThread] = {};
  uint4 high[kVectorsPerThread] = {};
  unsigned offsets[kVectorsPerThread] = {};
#pragma unroll
  for (int i = 0; i < kVectorsPerThread; ++i) {
    const int64_t index = first + int64_t{i} * kThreads * kUnits;
    if (index >= total) break;
    const Cursor cursor(args, index);
    const Unit* source = cursor.source(args);
    const unsigned shift = reinterpret_cast<uintptr_t>(source) / sizeof(Unit) % kUnits;
    // Whole vectors are read only from inside the row, so nothing beyond the source is touched.
    const int64_t start = cursor.column - shift;
    if (source != nullptr && start >= 0 && cursor.column + kUnits <= args.target_columns &&
        start + int64_t{shift == 0 ? 1 : 2} * kUnits <= args.source_columns) {
      const auto* vectors = reinterpret_cast<const uint4*>(source - shift);
      low[i] = vectors[0];
      if (shift != 0) high[i] = vectors[1];
      offsets[i] = shift * sizeof(Unit);
    } else {
      low[i] = gather(args, cursor);
    }
  }
#pragma unroll
  for (int i = 0; i < kVectorsPerThread; ++i) {
    const int64_t index = first + int64_t{i} * kThreads * kUnits;
    Unit* target = static_cast<Unit*>(args.target) + index;
    const uint4 vector = cut(low[i], high[i], offsets[i]);
    if (index + kUnits <= total) {
      *reinterpret_cast<uint4*>(target) = vector;
    } else if (index < total) {
      Unit units[kUnits];
      memcpy(units, &vector, sizeof(vector));
#pragma unroll
      for (int j = 0; j < kUnits; ++j) {
        if (index + j < total) target[j] = units[j];
      }
    }
  }
}

}  // namespace

cudaError_t pad_copy(const PadCopy& args, const Queue& queue) {
  PadCopy in_units = args;
  for (int64_t* size : {&in_units.source.ld, &in_units.source_columns,
                        &in_units.source_batch_stride, &in_units.target_columns}) {
    *size = *size * args.element_bytes / static_cast<int64_t>(sizeof(Unit));
  }
  const int64_t total = in_units.batch * in_units.target_rows * in_units.target_columns;
  return launch(pad_copy_kernel, ceil_div(total, kThreads * kVectorsPerThread * kUnits),
                dim3(kThreads), queue, in_units);
}

cudaError_t device_zero(void** address) { return cudaGetSymbolAddress(address, zero_bytes); }

}  // namespace ltmatmul::kernels
