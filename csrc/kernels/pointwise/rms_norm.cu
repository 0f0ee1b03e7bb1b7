// A row belongs to blockDim.x threads, which hold it in registers between its sum and its result.
// Rows that are too wide for that, ragged or fp64 are read twice, the second time from cache.
#include "kernels/pointwise/row_grid.cuh"

namespace ltmatmul::kernels {
namespace {

constexpr int kMostThreads = 512;  // which leaves each of them 128 registers

// How many chunks of a row each thread holds, or 0 if the row is read twice.
int chunks_held(int64_t columns, Dtype dtype) {
  if (dtype == Dtype::kDouble || columns % kChunk != 0) return 0;
  if (columns <= 2 * kChunk * kMostThreads) return 2;
  return dtype != Dtype::kFloat && columns <= 4 * kChunk * kMostThreads ? 4 : 0;
}

// A row's threads are a power of two within a warp, or whole warps. They depend on nothing but the
// width and the dtype, so a row has the same bits in any batch.
dim3 block_for(const RowGrid& grid, unsigned threads) {
  const int held = chunks_held(grid.columns, grid.dtype);
  const int64_t wanted = ceil_div(grid.columns, int64_t{kChunk} * std::max(held, 1));
  const auto lanes =
      static_cast<unsigned>(std::clamp<int64_t>(wanted, held == 0 ? kWarp : 1, kMostThreads));
  const auto across =
      static_cast<unsigned>(lanes <= kWarp ? std::bit_ceil(lanes) : round_up(lanes, kWarp));
  return {across, std::max(1U, threads / across)};
}

// Backward's blocks stay on their multiprocessors, so that few partial sums are left to add.
struct BackwardShape {
  int held;
  dim3 threads;
  int64_t blocks, partial_rows;

  BackwardShape(const RowGrid& grid, const Queue& queue)
      : held(chunks_held(grid.columns, grid.dtype)),
        threads(block_for(grid, kMostThreads)),
        blocks(std::min<int64_t>(ceil_div(grid.rows(), threads.y),
                                 int64_t{queue.multiprocessors} * (held == 0 ? 2 : 1))),
        partial_rows(held == 0 ? blocks * threads.y : blocks) {}
};

template <typename W, int kCount>
__device__ void sum_over_lanes(W (&values)[kCount], unsigned lanes) {
#pragma unroll
  for (unsigned distance = kWarp / 2; distance > 0; distance /= 2) {
    if (distance >= lanes) continue;
#pragma unroll
    for (int i = 0; i < kCount; ++i) values[i] += __shfl_xor_sync(~0U, values[i], distance);
  }
}

// Gives each thread its row's sums. The whole block calls it. Calls in a loop alternate `turn`
// between 0 and 1, which spares them a second barrier.
template <typename W, int kCount>
__device__ void sum_over_row(W (&values)[kCount], int turn = 0) {
  __shared__ W of_warps[2][kCount][kMostThreads / kWarp];
  sum_over_lanes(values, blockDim.x);
  if (blockDim.x <= kWarp) return;

  const unsigned warps = blockDim.x / kWarp;
  const unsigned first = threadIdx.y * warps;
  const unsigned lane = threadIdx.x % kWarp;
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
    if (lane == 0) of_warps[turn][i][first + threadIdx.x / kWarp] = values[i];
  }
  __syncthreads();
  constexpr unsigned kMostWarps = kMostThreads / kWarp;
  const unsigned warp = lane % kMostWarps;
#pragma unroll
  for (int i = 0; i < kCount; ++i) values[i] = warp < warps ? of_warps[turn][i][first + warp] : 0;
  sum_over_lanes(values, kMostWarps);
}

// The scalars in the type that is computed in: converting doubles in a kernel is slow.
template <typename W>
struct Scalars {
  W per_column, eps, offset;

  explicit Scalars(const RmsNorm& args)
      : per_column(static_cast<W>(1.0 / static_cast<double>(args.grid.columns))),
        eps(static_cast<W>(args.eps)),
        offset(static_cast<W>(args.offset)) {}

  [[nodiscard]] __device__ W inverse_rms(W squares) const {
    return rsqrt(fma(squares, per_column, eps));
  }
};

__device__ inline int column_of(int chunk) {
  return static_cast<int>((chunk * blockDim.x + threadIdx.x) * kChunk);
}

// offset + weight, for one of the calling thread's chunks, which must exist.
template <typename T>
__device__ void load_gains(const RmsNorm& args, float offset, int chunk, float (&gains)[kChunk]) {
  if (args.weight != nullptr) {
    with_factor_type<T>(args.float_weight, [&]<typename F>() {
      load_factors(static_cast<const F*>(args.weight) + column_of(chunk), gains);
    });
  }
#pragma unroll
  for (int i = 0; i < kChunk; ++i) gains[i] = args.weight != nullptr ? gains[i] + offset : 1;
}

template <typename T>
__device__ Wide<T> gain_at(const RmsNorm& args, Wide<T> offset, int64_t column) {
  return args.weight != nullptr ? factor_at<T>(args.weight, column, args.float_weight) + offset : 1;
}

// Makes the compiler unpack a chunk again, where it would keep twice the registers over a barrier.
template <typename T>
__device__ void keep_packed(Chunk<T, true>& chunk) {
  uint4& word = chunk.words[0];  // NOLINT(misc-const-correctness)
  asm volatile("" : "+r"(word.x), "+r"(word.y), "+r"(word.z), "+r"(word.w));
}

// Rows whose loads are in flight together: 64 bytes a thread.
template <typename T, int kHeld>
constexpr int kRows = 8 / (kHeld * sizeof(T));

// Blocks take the last rows first, for the reason that Tiling gives.
template <typename T, int kHeld>
__global__ void __launch_bounds__(kMostThreads, 2)
    rms_norm_kernel(RmsNorm args, RowFinder find, Scalars<float> scalars) {
  constexpr int kCount = kRows<T, kHeld>;
  const auto columns = static_cast<int>(args.grid.columns);
  const unsigned first_row = (gridDim.x - 1 - blockIdx.x) * kCount * blockDim.y + threadIdx.y;
  await_previous_kernel();

  Chunk<T, true> x[kCount][kHeld] = {};
#pragma unroll
  for (int r = 0; r < kCount; ++r) {
    const unsigned row = first_row + r * blockDim.y;
    T* const source = find(row).in<T>(args.input);
#pragma unroll
    for (int k = 0; k < kHeld; ++k) {
      if (row < find.rows && column_of(k) < columns) x[r][k] = chunk_at(source + column_of(k));
    }
  }

  float scales[kCount] = {};
#pragma unroll
  for (int r = 0; r < kCount; ++r) {
#pragma unroll
    for (int k = 0; k < kHeld; ++k) {
#pragma unroll
      for (int i = 0; i < kChunk; ++i) scales[r] = fma(x[r][k][i], x[r][k][i], scales[r]);
      keep_packed(x[r][k]);
    }
  }
  sum_over_row(scales);
#pragma unroll
  for (int r = 0; r < kCount; ++r) scales[r] = scalars.inverse_rms(scales[r]);

#pragma unroll
  for (int k = 0; k < kHeld; ++k) {
    if (column_of(k) >= columns) continue;
    float gains[kChunk];
    load_gains<T>(args, scalars.offset, k, gains);
#pragma unroll
    for (int r = 0; r < kCount; ++r) {
      const unsigned row = first_row + r * blockDim.y;
      if (row >= find.rows) continue;
      float values[kChunk];
#pragma unroll
      for (int i = 0; i < kChunk; ++i) values[i] = x[r][k][i] * scales[r] * gains[i];
      store_chunk(values, static_cast<T*>(args.out) + int64_t{row} * columns + column_of(k));
    }
  }
}

// Adds up the sums of the block's rows of threads, in order, into the block's row of `partials`.
template <int kHeld>
__device__ void store_partials(const float (&sums)[kHeld][kChunk], float* partials, int columns) {
  __shared__ float4 staged[kMostThreads * kChunk / 4];
  const unsigned thread = threadIdx.y * blockDim.x + threadIdx.x;
  const unsigned span = blockDim.x * kChunk;
#pragma unroll
  for (int k = 0; k < kHeld; ++k) {
    if (k > 0) __syncthreads();
    staged[2 * size_t{thread}] = {sums[k][0], sums[k][1], sums[k][2], sums[k][3]};
    staged[2 * size_t{thread} + 1] = {sums[k][4], sums[k][5], sums[k][6], sums[k][7]};
    __syncthreads();
    for (unsigned i = thread; i < span && k * span + i < columns; i += blockDim.x * blockDim.y) {
      float sum = 0;
#pragma unroll 4
      for (unsigned y = 0; y < blockDim.y; ++y) {
        sum += reinterpret_cast<const float*>(staged)[y * span + i];
      }
      partials[int64_t{blockIdx.x} * columns + (k * span + i)] = sum;
    }
  }
}

// What a thread holds of a row in backward. Zeros stand for whatever does not exist.
template <typename T, int kHeld>
struct HeldRow {
  Chunk<T, true> x[kHeld] = {}, grad[kHeld] = {};

  __device__ HeldRow(const RmsNormBackward& args, const RowFinder& find, unsigned row) {
    const GridIndex index = find(row);
    const Rows inputs{index.in<T>(args.norm.input)};
    const Rows grads{index.in<T>(args.grad)};
#pragma unroll
    for (int k = 0; k < kHeld; ++k) {
      if (row >= find.rows || column_of(k) >= args.norm.grid.columns) continue;
      x[k].load_once(inputs, 0, {column_of(k)});
      grad[k].load_once(grads, 0, {column_of(k)});
    }
  }

  __device__ void keep_all_packed() {
#pragma unroll
    for (int k = 0; k < kHeld; ++k) {
      keep_packed(x[k]);
      keep_packed(grad[k]);
    }
  }

  // Starts a row on its way to L2, which takes no registers.
  __device__ static void announce(const RmsNormBackward& args, const RowFinder& find,
                                  unsigned row) {
    if (row >= find.rows) return;
    const GridIndex index = find(row);
#pragma unroll
    for (int k = 0; k < kHeld; ++k) {
      if (column_of(k) >= args.norm.grid.columns) continue;
      prefetch_to_l2(index.in<T>(args.norm.input) + column_of(k));
      prefetch_to_l2(index.in<T>(args.grad) + column_of(k));
    }
  }
};

// A thread's columns in backward. With n = x * scale and h = grad * gain, the input's gradient is
// scale * (h - n * mean(h * n)), and the weight's is the sum of grad * n over the rows.
template <typename T, int kHeld>
struct HeldColumns {
  static constexpr bool kKeepsGains = kHeld == 2;  // more would spill, so L1 keeps them

  const RmsNorm& args;
  const Scalars<float>& scalars;
  int columns;
  float gains[kHeld][kChunk] = {}, weight_sums[kHeld][kChunk] = {};

  __device__ HeldColumns(const RmsNorm& args, const Scalars<float>& scalars)
      : args(args), scalars(scalars), columns(static_cast<int>(args.grid.columns)) {
#pragma unroll
    for (int k = 0; k < kHeld; ++k) {
      if (kKeepsGains && column_of(k) < columns) load_gains<T>(args, scalars.offset, k, gains[k]);
    }
  }

  // Adds the thread's terms of x * x and of h * x.
  __device__ void add_terms(const HeldRow<T, kHeld>& held, float (&sums)[2]) {
#pragma unroll
    for (int k = 0; k < kHeld; ++k) {
      if constexpr (!kKeepsGains) {
        if (column_of(k) >= columns) continue;
        load_gains<T>(args, scalars.offset, k, gains[k]);
      }
#pragma unroll
      for (int i = 0; i < kChunk; ++i) {
        sums[0] = fma(held.x[k][i], held.x[k][i], sums[0]);
        sums[1] = fma(held.grad[k][i] * gains[k][i], held.x[k][i], sums[1]);
      }
    }
  }

  __device__ void finish(const HeldRow<T, kHeld>& held, const float (&sums)[2], int64_t row) {
    const float scale = scalars.inverse_rms(sums[0]);
    const float mean = sums[1] * scale * scalars.per_column;
#pragma unroll
    for (int k = 0; k < kHeld; ++k) {
      if (column_of(k) >= columns) continue;
      if constexpr (!kKeepsGains) load_gains<T>(args, scalars.offset, k, gains[k]);
      float values[kChunk];
#pragma unroll
      for (int i = 0; i < kChunk; ++i) {
        const float normed = held.x[k][i] * scale;
        weight_sums[k][i] = fma(held.grad[k][i], normed, weight_sums[k][i]);
        values[i] = scale * fma(-normed, mean, held.grad[k][i] * gains[k][i]);
      }
      if (args.out == nullptr) continue;
      store_chunk(values, static_cast<T*>(args.out) + row * columns + column_of(k));
    }
  }
};

template <typename T, int kHeld>
__global__ void __launch_bounds__(kMostThreads, 1)
    rms_norm_backward_kernel(RmsNormBackward args, RowFinder find, Scalars<float> scalars) {
  // Where registers allow, the next row is on its way while this one is worked on.
  constexpr bool kLoadsAhead = kRows<T, kHeld> > 1;
  // On an H100, these blocks alone keep too few bytes in flight for the memory's latency.
  const bool announces = kHeld > 2 || blockDim.x * blockDim.y <= kMostThreads * 3 / 4;
  const unsigned step = gridDim.x * blockDim.y;
  unsigned row = blockIdx.x * blockDim.y + threadIdx.y;
  await_previous_kernel();

  HeldRow<T, kHeld> next(args, find, row);
  HeldColumns<T, kHeld> own(args.norm, scalars);
  for (int turn = 0; row - threadIdx.y < find.rows; row += step, turn ^= 1) {
    HeldRow<T, kHeld> held = next;
    if constexpr (kLoadsAhead) next = {args, find, row + step};
    if (announces) HeldRow<T, kHeld>::announce(args, find, row + (kLoadsAhead ? 2 : 1) * step);
    float sums[2] = {};
    own.add_terms(held, sums);
    held.keep_all_packed();
    sum_over_row(sums, turn);
    if (row < find.rows) own.finish(held, sums, row);
    if constexpr (!kLoadsAhead) next = {args, find, row + step};
  }
  if (args.scratch != nullptr) {
    store_partials(own.weight_sums, static_cast<float*>(args.scratch), own.columns);
  }
}

template <typename T>
__global__ void __launch_bounds__(kMostThreads)
    rms_norm_any_width_kernel(RmsNorm args, RowFinder find, Scalars<Wide<T>> scalars) {
  using W = Wide<T>;
  const unsigned row = blockIdx.x * blockDim.y + threadIdx.y;
  const int64_t columns = row < find.rows ? args.grid.columns : 0;
  const T* const x = find(row).in<T>(args.input);
  await_previous_kernel();

  W squares[1] = {};
#pragma unroll 4
  for (int64_t i = threadIdx.x; i < columns; i += blockDim.x) {
    squares[0] = fma(static_cast<W>(x[i]), static_cast<W>(x[i]), squares[0]);
  }
  sum_over_row(squares);
  const W scale = scalars.inverse_rms(squares[0]);
  for (int64_t i = threadIdx.x; i < columns; i += blockDim.x) {
    static_cast<T*>(args.out)[row * columns + i] =
        static_cast<T>(static_cast<W>(x[i]) * scale * gain_at<T>(args, scalars.offset, i));
  }
}

// Each row of threads has a row of partial sums in memory, and each thread its own columns of it.
template <typename T>
__global__ void __launch_bounds__(kMostThreads, 2)
    rms_norm_any_width_backward_kernel(RmsNormBackward args, RowFinder find,
                                       Scalars<Wide<T>> scalars) {
  using W = Wide<T>;
  const RmsNorm& norm = args.norm;
  const unsigned own_row = blockIdx.x * blockDim.y + threadIdx.y;
  W* const partials = static_cast<W*>(args.scratch) + own_row * norm.grid.columns;
  await_previous_kernel();

  if (args.scratch != nullptr) {
    for (int64_t i = threadIdx.x; i < norm.grid.columns; i += blockDim.x) partials[i] = 0;
  }
  int turn = 0;
  for (unsigned row = own_row; row - threadIdx.y < find.rows; row += gridDim.x * blockDim.y) {
    const int64_t columns = row < find.rows ? norm.grid.columns : 0;
    const T* const x = find(row).in<T>(norm.input);
    const T* const grad = find(row).in<T>(args.grad);
    W sums[2] = {};
#pragma unroll 2
    for (int64_t i = threadIdx.x; i < columns; i += blockDim.x) {
      const auto value = static_cast<W>(x[i]);
      sums[0] = fma(value, value, sums[0]);
      sums[1] = fma(static_cast<W>(grad[i]) * gain_at<T>(norm, scalars.offset, i), value, sums[1]);
    }
    sum_over_row(sums, turn);
    turn ^= 1;
    const W scale = scalars.inverse_rms(sums[0]);
    const W mean = sums[1] * scale * scalars.per_column;
    for (int64_t i = threadIdx.x; i < columns; i += blockDim.x) {
      const W normed = static_cast<W>(x[i]) * scale;
      const auto incoming = static_cast<W>(grad[i]);
      if (args.scratch != nullptr) partials[i] = fma(incoming, normed, partials[i]);
      if (norm.out == nullptr) continue;
      const W gained = incoming * gain_at<T>(norm, scalars.offset, i);
      static_cast<T*>(norm.out)[row * columns + i] =
          static_cast<T>(scale * fma(-normed, mean, gained));
    }
  }
}

}  // namespace

bool rms_norm_needs_alignment(int64_t columns, Dtype dtype) {
  return chunks_held(columns, dtype) != 0;
}

cudaError_t rms_norm(const RmsNorm& args, const Queue& queue) {
  if (args.grid.columns == 0) return cudaSuccess;
  const int held = chunks_held(args.grid.columns, args.grid.dtype);
  const dim3 threads = block_for(args.grid, kThreads);
  return with_type(args.grid.dtype, [&]<typename T>() {
    const auto run = [&](auto kernel, int64_t rows_per_thread) {
      return launch(kernel, ceil_div(args.grid.rows(), rows_per_thread * threads.y), threads, queue,
                    args, RowFinder(args.grid), Scalars<Wide<T>>(args));
    };
    if constexpr (sizeof(T) <= 4) {
      if (held == 2) return run(rms_norm_kernel<T, 2>, kRows<T, 2>);
    }
    if constexpr (sizeof(T) == 2) {
      if (held == 4) return run(rms_norm_kernel<T, 4>, kRows<T, 4>);
    }
    return run(rms_norm_any_width_kernel<T>, 1);
  });
}

size_t rms_norm_scratch_bytes(const RowGrid& grid, const Queue& queue) {
  const size_t bytes = grid.dtype == Dtype::kDouble ? sizeof(double) : sizeof(float);
  return BackwardShape(grid, queue).partial_rows * grid.columns * bytes;
}

cudaError_t rms_norm_backward(const RmsNormBackward& args, const Queue& queue) {
  const RowGrid& grid = args.norm.grid;
  if (grid.columns == 0) return cudaSuccess;
  const BackwardShape shape(grid, queue);
  const cudaError_t status = with_type(grid.dtype, [&]<typename T>() {
    auto kernel = rms_norm_any_width_backward_kernel<T>;
    if constexpr (sizeof(T) <= 4) {
      if (shape.held == 2) kernel = rms_norm_backward_kernel<T, 2>;
    }
    if constexpr (sizeof(T) == 2) {
      if (shape.held == 4) kernel = rms_norm_backward_kernel<T, 4>;
    }
    return launch(kernel, shape.blocks, shape.threads, queue, args, RowFinder(grid),
                  Scalars<Wide<T>>(args.norm));
  });
  if (status != cudaSuccess || args.grad_weight == nullptr) return status;
  return sum_slabs({{shape.partial_rows, grid.columns, grid.dtype},
                    args.scratch,
                    args.grad_weight,
                    args.norm.float_weight},
                   queue);
}

}  // namespace ltmatmul::kernels
