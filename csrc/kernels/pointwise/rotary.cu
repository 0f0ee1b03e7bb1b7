// A pair (a, b) becomes (a * cos_a - b * sin_a, b * cos_b + a * sin_b). The transposed map has
// (-sin_b, -sin_a) for its sines. Both kernels round alike, so alignment changes no bit.
#include "kernels/pointwise/row_grid.cuh"

namespace ltmatmul::kernels {
namespace {

constexpr int kBlock = 128;  // five such blocks fit a multiprocessor's registers

// Rows that a thread turns with one reading of cos and sin: 128 bytes in flight.
template <typename T>
constexpr int kGroup = 8 / sizeof(T);

// Splits a level along which cos and sin repeat, usually the heads, into groups of rows.
struct Groups {
  int level = 0;
  unsigned rows = 1;  // in a whole group
  unsigned level_size = 0;
  int64_t input_step = 0, out_step = 0;

  // Leaves `args` with a grid of groups.
  Groups(Rotary& args, int most) {
    for (int i = 0; i < kLevels; ++i) {
      if (args.grid.sizes[i] == 1 || args.cos.strides[i] != 0 || args.sin.strides[i] != 0) continue;
      level = i;
      rows = most;
    }
    level_size = static_cast<unsigned>(args.grid.sizes[level]);
    input_step = args.input.strides[level];
    out_step = args.out.strides[level];
    args.grid.sizes[level] = ceil_div(args.grid.sizes[level], rows);
    args.input.strides[level] *= rows;
    args.out.strides[level] *= rows;
  }

  [[nodiscard]] __device__ unsigned rows_at(const GridIndex& index) const {
    const unsigned inside = level == 1 ? index.middle : index.inner;
    return min(rows, level_size - rows * (level == 0 ? index.outer : inside));
  }
};

// Where pair p lies in a thread's two chunks.
template <bool kInterleaved>
struct Pair {
  int a_chunk, a, b_chunk, b;

  __device__ constexpr explicit Pair(int p)
      : a_chunk(kInterleaved ? 2 * p / kChunk : 0),
        a(kInterleaved ? 2 * p % kChunk : p),
        b_chunk(kInterleaved ? a_chunk : 1),
        b(kInterleaved ? a + 1 : p) {}
};

// Makes each sine the factor of its feature's partner.
template <bool kInterleaved>
__device__ void sign_sines(float (&sin)[2][kChunk], bool transposed) {
#pragma unroll
  for (int p = 0; p < kChunk; ++p) {
    const Pair<kInterleaved> at(p);
    const float of_a = -sin[at.a_chunk][at.a];
    const float of_b = sin[at.b_chunk][at.b];
    sin[at.a_chunk][at.a] = transposed ? of_b : of_a;
    sin[at.b_chunk][at.b] = transposed ? of_a : of_b;
  }
}

// A thread owns two chunks, half of the rotated columns apart or half of the others.
template <typename T, bool kInterleaved>
__global__ void __launch_bounds__(kBlock, 5)
    rotary_kernel(Rotary args, RowFinder find, Groups groups) {
  const unsigned group = (gridDim.x - 1 - blockIdx.x) * blockDim.y + threadIdx.y;
  const auto half = static_cast<int>(args.rotated / 2);
  const auto lane_column = static_cast<int>(threadIdx.x * kChunk);
  const bool turns = lane_column < half;
  const int column = turns ? lane_column : lane_column + half;
  const int apart = turns ? half : static_cast<int>(args.grid.columns / 2) - half;
  await_previous_kernel();
  if (group >= find.rows) return;

  const GridIndex index = find(group);
  const auto rows = static_cast<int>(groups.rows_at(index));
  T* const source = index.in<T>(args.input) + column;
  T* const target = index.in<T>(args.out) + column;
  Chunk<T, true> x[kGroup<T>][2];  // load_once is up to 5% slower here on an H100
#pragma unroll
  for (int r = 0; r < kGroup<T>; ++r) {
    if (r >= rows) continue;
    x[r][0] = chunk_at(source + r * groups.input_step);
    x[r][1] = chunk_at(source + r * groups.input_step + apart);
  }

  float cos[2][kChunk] = {};
  float sin[2][kChunk] = {};
  if (turns) {
    with_factor_type<T>(args.float_tables, [&]<typename F>() {
#pragma unroll
      for (int k = 0; k < 2; ++k) {
        load_factors(index.in<F>(args.cos) + column + k * apart, cos[k]);
        load_factors(index.in<F>(args.sin) + column + k * apart, sin[k]);
      }
    });
  }
  sign_sines<kInterleaved>(sin, args.transposed);

#pragma unroll
  for (int r = 0; r < kGroup<T>; ++r) {
    if (r >= rows) continue;
    float values[2][kChunk];
#pragma unroll
    for (int p = 0; p < kChunk; ++p) {
      const Pair<kInterleaved> at(p);
      const float a = x[r][at.a_chunk][at.a];
      const float b = x[r][at.b_chunk][at.b];
      values[at.a_chunk][at.a] =
          turns ? fma(a, cos[at.a_chunk][at.a], b * sin[at.a_chunk][at.a]) : a;
      values[at.b_chunk][at.b] =
          turns ? fma(b, cos[at.b_chunk][at.b], a * sin[at.b_chunk][at.b]) : b;
    }
    store_chunk(values[0], target + r * groups.out_step);
    store_chunk(values[1], target + r * groups.out_step + apart);
  }
}

// A thread owns a pair, or a column that is copied.
template <typename T>
__global__ void __launch_bounds__(kBlock) rotary_any_width_kernel(Rotary args, RowFinder find) {
  using W = Wide<T>;
  const unsigned row = blockIdx.x * blockDim.y + threadIdx.y;
  await_previous_kernel();
  if (row >= find.rows) return;

  const GridIndex index = find(row);
  const T* const x = index.in<T>(args.input);
  T* const out = index.in<T>(args.out);
  const int64_t half = args.rotated / 2;
  with_factor_type<T>(args.float_tables, [&]<typename F>() {
    const F* const cos = index.in<F>(args.cos);
    const F* const sin = index.in<F>(args.sin);
#pragma unroll 1
    for (int64_t p = threadIdx.x; p < half; p += blockDim.x) {
      const int64_t i = args.interleaved ? 2 * p : p;
      const int64_t j = args.interleaved ? i + 1 : i + half;
      const auto a = static_cast<W>(x[i]);
      const auto b = static_cast<W>(x[j]);
      const W of_a = -static_cast<W>(sin[i]);
      const auto of_b = static_cast<W>(sin[j]);
      const W new_a = fma(a, static_cast<W>(cos[i]), b * (args.transposed ? of_b : of_a));
      const W new_b = fma(b, static_cast<W>(cos[j]), a * (args.transposed ? of_a : of_b));
      out[i] = static_cast<T>(new_a);
      out[j] = static_cast<T>(new_b);
    }
  });
  for (int64_t i = args.rotated + threadIdx.x; i < args.grid.columns; i += blockDim.x)
    out[i] = x[i];
}

bool starts_aligned(const GridRows& rows, size_t element_bytes) {
  const auto strides = static_cast<uintptr_t>(rows.strides[0] | rows.strides[1] | rows.strides[2]);
  return (reinterpret_cast<uintptr_t>(rows.data) | strides * element_bytes) % 16 == 0;
}

template <typename T>
bool fits_chunks(const Rotary& args) {
  const size_t table_bytes = args.float_tables ? sizeof(float) : sizeof(T);
  return (args.grid.columns | args.rotated) % (2 * kChunk) == 0 &&
         args.grid.columns <= 2 * kChunk * kBlock && starts_aligned(args.input, sizeof(T)) &&
         starts_aligned(args.out, sizeof(T)) && starts_aligned(args.cos, table_bytes) &&
         starts_aligned(args.sin, table_bytes);
}

}  // namespace

cudaError_t rotary(const Rotary& args, const Queue& queue) {
  if (args.grid.columns == 0 || args.grid.rows() == 0) return cudaSuccess;
  return with_type(args.grid.dtype, [&]<typename T>() {
    if constexpr (sizeof(T) <= 4) {
      if (fits_chunks<T>(args)) {
        Rotary grouped = args;
        const Groups groups(grouped, kGroup<T>);
        const auto lanes = static_cast<unsigned>(args.grid.columns / (2 * kChunk));
        const dim3 threads(lanes, kBlock / lanes);
        return launch(args.interleaved ? rotary_kernel<T, true> : rotary_kernel<T, false>,
                      ceil_div(grouped.grid.rows(), threads.y), threads, queue, grouped,
                      RowFinder(grouped.grid), groups);
      }
    }
    const auto lanes = static_cast<unsigned>(std::clamp<int64_t>(args.rotated / 2, 8, kBlock));
    const dim3 threads(lanes, kBlock / lanes);
    return launch(rotary_any_width_kernel<T>, ceil_div(args.grid.rows(), threads.y), threads, queue,
                  args, RowFinder(args.grid));
  });
}

}  // namespace ltmatmul::kernels
