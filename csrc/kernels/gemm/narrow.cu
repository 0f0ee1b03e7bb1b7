// The kernels without tensor cores. `kCount` is the narrow size, rounded up to 1, 2, 4 or 8.
#include "kernels/gemm/narrow.h"
#include "kernels/pointwise/column_sums.cuh"

namespace ltmatmul::kernels {
namespace {

constexpr int kRowsAtOnce = 4;
constexpr unsigned kFewestLanes = 4;

// Up to kCount elements of a, from (row, column) on in one direction. Zeros fill up the rest.
template <typename T, int kCount>
struct Factors {
  float values[kCount];

  __device__ void load(const Narrow& args, int64_t line, bool along_row, int64_t count) {
    const bool dense = along_row != args.a_is_transposed;
    const T* first = static_cast<const T*>(args.a.data) + line * (dense ? args.a.ld : 1);
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      values[i] = i < count ? static_cast<float>(first[i * (dense ? 1 : args.a.ld)]) : 0;
    }
  }
};

// blockDim.x threads share kRowsAtOnce rows of a, and every block reads all of b.
template <typename T, int kCount>
__global__ void __launch_bounds__(kThreads) narrow_n_kernel(Narrow args) {
  using C = Chunk<T, true>;
  constexpr int kSums = kRowsAtOnce * kCount;
  __shared__ float parts[kThreads / kFewestLanes][kSums];
  const auto [m, n, dtype] = args.extent;
  const int64_t first_row = int64_t{blockIdx.x} * blockDim.y * kRowsAtOnce;
  await_previous_kernel();

  float sums[kSums] = {};
  const unsigned first = threadIdx.x * kChunk;
#pragma unroll(kCount <= 2 ? 2 : 1)
  for (int64_t at = first; at < args.k; at += static_cast<int64_t>(blockDim.x * kChunk)) {
    C rows[kRowsAtOnce];
    C columns[kCount];
#pragma unroll
    for (int i = 0; i < kRowsAtOnce; ++i) {
      const unsigned own = threadIdx.y * kRowsAtOnce;
      rows[i].load(args.a, min(first_row + own + i, m - 1), {at, kChunk});
    }
#pragma unroll
    for (int j = 0; j < kCount; ++j) {
      columns[j].load_through_l1(args.b, min(int64_t{j}, n - 1), {at, kChunk});
    }
#pragma unroll
    for (int e = 0; e < kChunk; ++e) {
#pragma unroll
      for (int s = 0; s < kSums; ++s) sums[s] += rows[s / kCount][e] * columns[s % kCount][e];
    }
  }

  const unsigned lanes = min(blockDim.x, unsigned{kWarp});
  const unsigned thread = threadIdx.y * blockDim.x + threadIdx.x;
  for (unsigned step = lanes / 2; step > 0; step /= 2) {
#pragma unroll
    for (float& sum : sums) sum += __shfl_xor_sync(~0U, sum, static_cast<int>(step));
  }
  if (thread % lanes == 0) {
#pragma unroll
    for (int s = 0; s < kSums; ++s) parts[thread / lanes][s] = sums[s];
  }
  __syncthreads();

  const unsigned warps = blockDim.x / lanes;
  for (unsigned i = thread; i < blockDim.y * kSums; i += kThreads) {
    const int64_t row = first_row + i / kCount;
    const int64_t column = i % kCount;
    if (row >= m || column >= n) continue;
    float sum = 0;
    for (unsigned warp = 0; warp < warps; ++warp) sum += parts[i / kSums * warps + warp][i % kSums];
    if (args.bias != nullptr) sum += static_cast<float>(static_cast<const T*>(args.bias)[column]);
    store_sum<T>({args.out.data, args.wide_out}, row * n + column, sum);
  }
}

// A thread holds its columns of b, and writes them for several rows.
template <typename T, int kCount>
__global__ void __launch_bounds__(kThreads) narrow_k_kernel(Narrow args, Tiling tiling) {
  const Place place(args.extent, tiling);
  await_previous_kernel();

  Chunk<T, true> rows[kCount] = {};
#pragma unroll
  for (int j = 0; j < kCount; ++j) {
    if (j < args.k && place.width > 0) rows[j].load_through_l1(args.b, j, place);
  }
  place.for_each_row<kRowsAtOnce>(
      [&](int64_t row) {
        Factors<T, kCount> factors;
        factors.load(args, row, /*along_row=*/true, args.k);
        return factors;
      },
      [&](int64_t row, const Factors<T, kCount>& factors) {
        float sums[kChunk] = {};
#pragma unroll
        for (int j = 0; j < kCount; ++j) {
#pragma unroll
          for (int e = 0; e < kChunk; ++e) sums[e] += factors.values[j] * rows[j][e];
        }
        if (args.wide_out) {
          Chunk<float, true>::store(sums, args.out, row, place);
        } else {
          Chunk<T, true>::store(sums, args.out, row, place);
        }
      });
}

__host__ __device__ Extent extent_of_b(const Narrow& args) {
  return {args.k, args.extent.columns, args.extent.dtype};
}

// Each row of out is b's column sums, weighted by a row of a.
template <typename T, int kCount>
__global__ void __launch_bounds__(kThreads) narrow_m_kernel(Narrow args, Tiling tiling) {
  struct Loaded {
    Chunk<T, true> row;
    Factors<T, kCount> factors;
  };
  const auto [m, n, dtype] = args.extent;
  const Place place(extent_of_b(args), tiling);
  await_previous_kernel();

  float sums[kCount][kChunk] = {};
  place.for_each_row<kRowsAtOnce>(
      [&](int64_t row) {
        Loaded loaded;
        loaded.row.load(args.b, row, place);
        loaded.factors.load(args, row, /*along_row=*/false, args.extent.rows);
        return loaded;
      },
      [&](int64_t /*row*/, const Loaded& loaded) {
#pragma unroll
        for (int i = 0; i < kCount; ++i) {
#pragma unroll
          for (int e = 0; e < kChunk; ++e) sums[i][e] += loaded.factors.values[i] * loaded.row[e];
        }
      });
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
    if (i >= m) break;
    if (i > 0) __syncthreads();
    sum_over_block<T>({args.out.data, args.wide_out, args.scratch, n, m, i}, tiling, place,
                      sums[i]);
  }
}

// A few rows finish soonest with a thread for each chunk. Many should spend less on their sums.
dim3 threads_for_n(const Narrow& args, const Queue& queue) {
  const auto chunks = static_cast<unsigned>(std::min<int64_t>(args.k / kChunk, kThreads));
  unsigned lanes = std::max(std::bit_ceil(chunks), kFewestLanes);
  const int64_t enough = int64_t{queue.multiprocessors} * 4 * kThreads;
  while (lanes > 8 && args.extent.rows / kRowsAtOnce * (lanes / 2) >= enough) lanes /= 2;
  return {lanes, kThreads / lanes};
}

template <typename T, int kCount>
cudaError_t launch_narrow(const Narrow& args, const Queue& queue) {
  const auto [m, n, dtype] = args.extent;
  if (args.size == NarrowSize::kN) {
    if constexpr (sizeof(T) == 2 && kCount > 2) {  // the kernel above would wait for its arithmetic
      return narrow_tiles(args, queue);
    } else {
      const dim3 threads = threads_for_n(args, queue);
      return launch(narrow_n_kernel<T, kCount>, ceil_div(m, int64_t{threads.y} * kRowsAtOnce),
                    threads, queue, args);
    }
  }
  if (args.size == NarrowSize::kK) {
    const Tiling tiling(args.extent, 32, m * n >= 1 << 24 ? 2 * kRowsAtOnce : kRowsAtOnce);
    return launch(narrow_k_kernel<T, kCount>, tiling.blocks(), tiling.threads, queue, args, tiling);
  }
  const Tiling tiling = summing_tiling(extent_of_b(args), queue);
  const cudaError_t status =
      launch(narrow_m_kernel<T, kCount>, tiling.blocks(), tiling.threads, queue, args, tiling);
  if (status != cudaSuccess || tiling.slabs == 1) return status;
  return sum_slabs({{tiling.slabs, m * n, dtype}, args.scratch, args.out.data, args.wide_out},
                   queue);
}

}  // namespace

size_t narrow_scratch_bytes(const Narrow& args, const Queue& queue) {
  if (args.size != NarrowSize::kM) return 0;
  return args.extent.rows * column_sum_scratch_bytes(extent_of_b(args), queue);
}

cudaError_t narrow_gemm(const Narrow& args, const Queue& queue) {
  const int64_t sizes[] = {args.extent.rows, args.k, args.extent.columns};
  const int64_t count = sizes[static_cast<int>(args.size)];
  if (args.size == NarrowSize::kTokens) return narrow_tiles(args, queue);
  return with_type(args.extent.dtype, [&]<typename T>() {
    if constexpr (std::is_same_v<T, double>) {
      return cudaErrorInvalidValue;
    } else {
      if (count == 1) return launch_narrow<T, 1>(args, queue);
      if (count == 2) return launch_narrow<T, 2>(args, queue);
      return count <= 4 ? launch_narrow<T, 4>(args, queue) : launch_narrow<T, 8>(args, queue);
    }
  });
}

}  // namespace ltmatmul::kernels
