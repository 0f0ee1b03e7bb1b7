// How a kernel finds its group, whose rows only the device knows.
#pragma once

#include <algorithm>

#include "kernels/experts/experts.h"

namespace ltmatmul::kernels {

struct Span {
  int group = -1;  // for none
  int start = 0, end = 0;
  int tile = 0;  // counted within the group

  [[nodiscard]] __device__ int tiles(int tile_rows) const {
    return (end - start + tile_rows - 1) / tile_rows;
  }
};

__device__ inline Span span_of(const Groups& groups, int group) {
  const int start = group == 0 ? 0 : min(max(groups.ends[group - 1], 0), groups.rows);
  const int end = group == groups.count ? groups.rows : groups.ends[group];
  return {group, start, min(max(end, start), groups.rows)};
}

// Each group is cut into tiles of kRows, and these are numbered through. A whole warp calls this,
// and each lane looks at a run of groups.
template <int kRows>
__device__ Span find_tile(const Groups& groups, int tile) {
  const int lane = static_cast<int>(threadIdx.x % 32);
  const int run = (groups.last - groups.first + 31) / 32;
  const int first = groups.first + lane * run;
  const int last = min(first + run, groups.last);
  int own = 0;
  for (int group = first; group < last; ++group) own += span_of(groups, group).tiles(kRows);
  int through = own;
#pragma unroll
  for (int distance = 1; distance < 32; distance *= 2) {
    const int lower = __shfl_up_sync(~0U, through, distance);
    if (lane >= distance) through += lower;
  }
  Span found;
  int remaining = tile - (through - own);
  for (int group = first; group < last && remaining >= 0 && tile < through; ++group) {
    found = span_of(groups, group);
    found.tile = remaining;
    remaining -= found.tiles(kRows);
  }
  const int owner = max(__ffs(static_cast<int>(__ballot_sync(~0U, found.group >= 0))) - 1, 0);
  return {__shfl_sync(~0U, found.group, owner), __shfl_sync(~0U, found.start, owner),
          __shfl_sync(~0U, found.end, owner), __shfl_sync(~0U, found.tile, owner)};
}

// However the rows fall among the groups.
inline int64_t most_tiles(const Groups& groups, int tile_rows) {
  const int64_t ragged = std::min(groups.last - groups.first, groups.rows);
  return ragged + (groups.rows - ragged) / tile_rows;
}

__device__ inline float scale_at(const StackScales& scales, int group, int64_t row,
                                 int64_t column) {
  return scales.data[group * scales.group_stride + (row >> scales.row_shift) * scales.row_stride +
                     (column >> scales.column_shift) * scales.column_stride];
}

}  // namespace ltmatmul::kernels
