// Sixteen rows of a are one operand of the tensor cores, and eight columns of b the other. Both go
// straight to registers. The warps of such rows split k, and their sums are added in a fixed order.
#include <utility>

#include "kernels/gemm/narrow.h"
#include "kernels/pointwise/column_sums.cuh"

namespace ltmatmul::kernels {
namespace {

constexpr unsigned kTileRows = 16, kTileColumns = 8;
constexpr int kLoads = 4;                   // of each row, in flight together
constexpr int kSpan = kLoads * 4 * kChunk;  // of k: four lanes share a row
constexpr unsigned kFewestWarps = 4, kMostWarps = 16, kMostThreads = kMostWarps * kWarp;

// The calling warp's share of k, for its tiles from `corner` on. Rows and columns past the end
// repeat the last one, and their sums are dropped.
template <typename T, int kTiles>
__device__ void multiply_spans(float (&sums)[kTiles][4], const Narrow& args, Extent corner) {
  using C = Chunk<T, true>;
  const int64_t line = threadIdx.x / 4;
  const auto row = [&](int64_t half) {
    return min(corner.rows + half * 8 + line, args.extent.rows - 1);
  };
  const auto column = [&](int64_t tile) {
    return min(corner.columns + tile * kTileColumns + line, args.extent.columns - 1);
  };
  for (int64_t start = int64_t{threadIdx.y} * kSpan; start < args.k;
       start += int64_t{blockDim.y} * kSpan) {
    C rows[kLoads][2] = {};
    C columns[kLoads][kTiles] = {};
#pragma unroll
    for (int i = 0; i < kLoads; ++i) {
      const Columns place{start + int64_t{4 * i + threadIdx.x % 4} * kChunk, kChunk};
      if (place.column >= args.k) continue;
#pragma unroll
      for (int half = 0; half < 2; ++half) rows[i][half].load(args.a, row(half), place);
#pragma unroll
      for (int j = 0; j < kTiles; ++j) columns[i][j].load_through_l1(args.b, column(j), place);
    }
    __syncwarp();  // or the compiler moves each load to its product, and they wait in turn
#pragma unroll
    for (int i = 0; i < kLoads; ++i) {
#pragma unroll
      for (int j = 0; j < kTiles; ++j)
        multiply_chunks<T>(sums[j], rows[i][0].words[0], rows[i][1].words[0],
                           columns[i][j].words[0]);
    }
  }
}

// Adds up one tile of the warps that share it. Neighbouring threads write neighbouring elements.
template <typename T>
__device__ void store_tile(const float (&sums)[4], const Narrow& args, Extent corner) {
  __shared__ float parts[kMostWarps][kTileRows][kTileColumns + 1];
  const auto [m, n, dtype] = args.extent;
  const bool is_transposed = args.size == NarrowSize::kTokens;
  auto* own = &parts[size_t{threadIdx.z} * blockDim.y];
#pragma unroll
  for (int i = 0; i < 4; ++i)
    own[threadIdx.y][i / 2 * 8 + threadIdx.x / 4][threadIdx.x % 4 * 2 + i % 2] = sums[i];
  __syncthreads();

#pragma unroll 1
  for (unsigned i = threadIdx.y * kWarp + threadIdx.x; i < kTileRows * kTileColumns;
       i += blockDim.y * kWarp) {
    const unsigned down = is_transposed ? i % kTileRows : i / kTileColumns;
    const unsigned across = is_transposed ? i / kTileRows : i % kTileColumns;
    const int64_t row = corner.rows + down;
    const int64_t column = corner.columns + across;
    if (row >= m || column >= n) continue;
    float sum = 0;
#pragma unroll 4
    for (unsigned warp = 0; warp < blockDim.y; ++warp) sum += own[warp][down][across];
    if (const auto* bias = static_cast<const T*>(args.bias))
      sum += static_cast<float>(bias[is_transposed ? row : column]);
    store_sum<T>({args.out.data, args.wide_out},
                 is_transposed ? column * m + row : row * n + column, sum);
  }
}

// A block has blockDim.y warps for each of blockDim.z times 16 rows. Blocks that share rows run
// side by side, so the later ones find them in L2.
template <typename T, int kTiles>
__global__ void __launch_bounds__(kMostThreads, 1) narrow_tiles_kernel(Narrow args) {
  constexpr int64_t kColumns = int64_t{kTiles} * kTileColumns;
  const auto across = static_cast<unsigned>(ceil_div(args.extent.columns, kColumns));
  Extent corner{(int64_t{blockIdx.x / across} * blockDim.z + threadIdx.z) * kTileRows,
                blockIdx.x % across * kColumns};
  await_previous_kernel();

  float sums[kTiles][4] = {};
  multiply_spans<T>(sums, args, corner);
#pragma unroll
  for (int j = 0; j < kTiles; ++j, corner.columns += kTileColumns) {
    if (j > 0) __syncthreads();
    store_tile<T>(sums[j], args, corner);
  }
}

// A few rows finish soonest with a warp for each span. Many should spend less on their sums.
unsigned warps_along_k(int64_t k, int64_t tiles, const Queue& queue) {
  const int64_t most = tiles <= queue.multiprocessors ? kMostWarps : kMostWarps / 2;
  unsigned warps = std::bit_ceil(static_cast<unsigned>(std::min(ceil_div(k, kSpan), most)));
  while (warps > 1 && tiles * (warps / 2) >= int64_t{32} * queue.multiprocessors) warps /= 2;
  return warps;
}

template <typename T, int kTiles>
cudaError_t launch_tiles(const Narrow& args, const Queue& queue) {
  const int64_t down = ceil_div(args.extent.rows, kTileRows);
  const int64_t across = ceil_div(args.extent.columns, int64_t{kTiles} * kTileColumns);
  const unsigned warps = warps_along_k(args.k, down * across, queue);
  const dim3 threads(kWarp, warps, std::max(kFewestWarps / warps, 1U));
  return launch(narrow_tiles_kernel<T, kTiles>, ceil_div(down, threads.z) * across, threads, queue,
                args);
}

// A second tile spares reading a's rows again, but leaves a small product fewer blocks.
template <typename T>
cudaError_t launch_tiles(const Narrow& args, const Queue& queue) {
  const int64_t across = ceil_div(args.extent.columns, kTileColumns);
  const bool single =
      across == 1 || across * ceil_div(args.extent.rows, kTileRows) <= queue.multiprocessors;
  return single ? launch_tiles<T, 1>(args, queue) : launch_tiles<T, 2>(args, queue);
}

}  // namespace

cudaError_t narrow_tiles(Narrow args, const Queue& queue) {
  if (args.size == NarrowSize::kTokens) {  // they become the columns, of the transposed product
    std::swap(args.extent.rows, args.extent.columns);
    std::swap(args.a, args.b);
  }
  if (args.extent.dtype == Dtype::kHalf) return launch_tiles<__half>(args, queue);
  if (args.extent.dtype == Dtype::kBFloat16) return launch_tiles<__nv_bfloat16>(args, queue);
  return cudaErrorInvalidValue;
}

}  // namespace ltmatmul::kernels
