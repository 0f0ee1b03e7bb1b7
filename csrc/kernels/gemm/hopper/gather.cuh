// Rows that lie at given numbers, which boxes cannot follow. They are copied in pieces of 16 bytes
// to where a box would put them.
#pragma once

#include "kernels/gemm/hopper/tma.cuh"
#include "kernels/gemm/hopper/wgmma.cuh"

namespace ltmatmul::kernels::hopper {

// Of a square panel, in which rows arrive by a box or by a gather.
inline constexpr int kPanelBytes = kPanelWidth * kPanelRowBytes;

struct Gathered {
  Sources sources;
  const void* data;
  int columns;
};

// A warp's copy of 64 gathered rows, as kPanels panels side by side. Rows from `end` on and
// columns outside the matrix become zeros, but a run of 32 rows that starts there is not written.
template <int kPanels>
class Gather {
 public:
  __device__ Gather(const Gathered& matrix, Corner at, int end)
      : matrix_(matrix), lines_(end - at.row), column_(at.column + lane_index() % 8 * kPiece) {
#pragma unroll
    for (int run = 0; run < kRuns; ++run) {
      const int line = 32 * run + lane_index();
      numbers_[run] = line < lines_ ? matrix.sources.numbers[at.row + line] : -1;
    }
  }

  // Returns when the lane's pieces have arrived, and products can read them.
  __device__ void copy_to(uint32_t target) const {
#pragma unroll
    for (int run = 0; run < kRuns; ++run) {
      if (32 * run < lines_) start_run(target + 32 * run * kPanelRowBytes, numbers_[run]);
    }
    asm volatile("cp.async.wait_all;" ::: "memory");
    publish_box();
  }

 private:
  static constexpr int kRuns = kPanelWidth / 32;
  static constexpr int kPiece = 8;  // elements

  // Eight lanes take a line, so a copy covers four, and the swizzle repeats after two copies.
  __device__ void start_run(uint32_t target, int number) const {
    constexpr int kCopyBytes = 4 * kPanelRowBytes;
    const auto row_bytes = 2 * static_cast<uint32_t>(matrix_.columns);
    const char* first = static_cast<const char*>(matrix_.data) + 2 * int64_t{column_};
    asm("" : "+l"(first));  // or its terms are added again for each row
    const int known = number < matrix_.sources.rows ? number : -1;
    int rows[8];
#pragma unroll
    for (int i = 0; i < 8; ++i) rows[i] = __shfl_sync(~0U, known, 4 * i + lane_index() / 8);
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const uint32_t to = target + i / 2 * 2 * kCopyBytes +
                          swizzled<kPanelRowBytes>(i % 2 * kCopyBytes + lane_index() * 16);
      const char* from = first + uint64_t{row_bytes} * static_cast<uint32_t>(max(rows[i], 0));
#pragma unroll
      for (int panel = 0; panel < kPanels; ++panel) {
        const bool absent = rows[i] < 0 || column_ + panel * kPanelWidth >= matrix_.columns;
        asm volatile(
            "{ .reg .pred p; setp.ne.u32 p, %2, 0; cp.async.cg.shared.global [%0], [%1], 16, p; "
            "}" ::"r"(to + panel * kPanelBytes),
            "l"(from + int64_t{panel} * kPanelRowBytes), "r"(absent ? 1 : 0)
            : "memory");
      }
    }
  }

  const Gathered& matrix_;
  int lines_, column_;
  int numbers_[kRuns];
};

}  // namespace ltmatmul::kernels::hopper
