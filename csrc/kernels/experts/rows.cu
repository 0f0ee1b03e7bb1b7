// The passes over rows around the grouped products, but for the gate.
#include "kernels/experts/chunks.cuh"
#include "kernels/experts/groups.cuh"
#include "kernels/fp8/bytes.cuh"
#include "kernels/fp8/fp8.cuh"

namespace ltmatmul::kernels {
namespace {

constexpr int kWidestChunks = 64;    // of a block that moves rows
constexpr int kCompletedRows = 32;   // by a block
constexpr int kBlocksToClear = 64;   // a group's result
constexpr int kDequantizedRows = 8;  // by a thread

template <bool kAligned>
constexpr int kInFlight = kAligned ? 4 : 1;  // of a thread's loads

template <typename T, bool kAligned>
struct Term {
  Chunk<T, kAligned> values{};
  Wide<T> weight = 0;

  __device__ void add_to(Wide<T> (&sums)[kChunk]) const {
#pragma unroll
    for (int i = 0; i < kChunk; ++i) sums[i] += weight * values[i];
  }
};

template <typename T, bool kAligned>
__device__ Term<T, kAligned> picked(const CombineRows& args, int64_t at, const Columns& place) {
  Term<T, kAligned> term;
  const int row = args.places[at];
  if (row < 0 || row >= args.input_rows) return term;
  term.values.load(args.input, row, place);
  if (args.weights == nullptr) {
    term.weight = 1;
  } else {
    term.weight = args.wide_weights ? static_cast<const Wide<T>*>(args.weights)[at]
                                    : static_cast<Wide<T>>(static_cast<const T*>(args.weights)[at]);
  }
  return term;
}

// Each token is read once. Read for each of its rows, it would have left L2 in between.
template <typename T, bool kAligned>
__global__ void __launch_bounds__(kThreads) gather_slots_kernel(GatherRows args, Tiling tiling) {
  const Place place(args.extent, tiling);
  await_previous_kernel();
  if (place.first_row >= place.end_row) return;
  Chunk<T, kAligned> token;
  token.load(args.input, place.first_row, place);
  Wide<T> values[kChunk];
#pragma unroll
  for (int i = 0; i < kChunk; ++i) values[i] = token[i];
  const Wide<T> zeros[kChunk] = {};
  // There are as many rows as slots, so the slots' numbers also share out the tail.
  for (int64_t slot = place.first_row * args.top; slot < (place.first_row + 1) * args.top; ++slot) {
    const int row = args.places[slot];
    if (args.sources[slot] < 0) Chunk<T, kAligned>::store(zeros, args.out, slot, place);
    if (row >= 0 && row < args.extent.rows * args.top)
      Chunk<T, kAligned>::store(values, args.out, row, place);
  }
}

template <typename T, bool kAligned>
__global__ void __launch_bounds__(kThreads) combine_slots_kernel(CombineRows args, Tiling tiling) {
  constexpr int kTerms = kInFlight<kAligned>;
  const Place place(args.extent, tiling);
  await_previous_kernel();
  if (place.first_row >= place.end_row) return;
  Wide<T> sums[kChunk] = {};
  for (int first = 0; first < args.top; first += kTerms) {
    Term<T, kAligned> terms[kTerms];
#pragma unroll
    for (int i = 0; i < kTerms; ++i) {
      if (first + i < args.top)
        terms[i] = picked<T, kAligned>(args, place.first_row * args.top + first + i, place);
    }
#pragma unroll
    for (int i = 0; i < kTerms; ++i) terms[i].add_to(sums);
  }
  Chunk<T, kAligned>::store(sums, args.out, place.first_row, place);
}

// A block has 32 chunks of one group, and its warps take the rows in turn.
template <typename T, bool kAligned>
__global__ void __launch_bounds__(kThreads) group_sums_kernel(GroupSums args, unsigned across) {
  constexpr int kTerms = kInFlight<kAligned>;
  __shared__ Wide<T> partial[kWarps][kChunk][32];
  const int warp = static_cast<int>(threadIdx.x / 32);
  const unsigned lane = threadIdx.x % 32;
  const Columns place =
      columns_from((int64_t{blockIdx.x % across} * 32 + lane) * kChunk, args.extent.columns);
  await_previous_kernel();

  const Span span = span_of(args.groups, static_cast<int>(blockIdx.x / across));
  const auto* const factors = static_cast<const Wide<T>*>(args.factors);
  Wide<T> sums[kChunk] = {};
  for (int first = span.start + warp; first < span.end && place.width > 0;
       first += kTerms * kWarps) {
    Term<T, kAligned> terms[kTerms];
#pragma unroll
    for (int i = 0; i < kTerms; ++i) {
      const int row = first + i * kWarps;
      if (row >= span.end) continue;
      terms[i].values.load(args.input, row, place);
      terms[i].weight = factors == nullptr ? 1 : factors[row];
    }
#pragma unroll
    for (int i = 0; i < kTerms; ++i) terms[i].add_to(sums);
  }
#pragma unroll
  for (int i = 0; i < kChunk; ++i) partial[warp][i][lane] = sums[i];
  __syncthreads();
  if (warp != 0 || place.width <= 0) return;
  for (int other = 1; other < kWarps; ++other) {
#pragma unroll
    for (int i = 0; i < kChunk; ++i) sums[i] += partial[other][i][lane];
  }
  Chunk<T, kAligned>::store(sums, args.out, span.group, place);
}

template <typename T, bool kAligned>
__global__ void __launch_bounds__(kThreads)
    complete_rows_kernel(Groups groups, Rows out, Rows bias) {
  await_previous_kernel();
  const Span span = find_tile<kCompletedRows>(groups, static_cast<int>(blockIdx.x));
  if (span.group < 0) return;
  const int first = span.start + span.tile * kCompletedRows;
  const int end = min(first + kCompletedRows, span.end);
  for (int row = first + static_cast<int>(threadIdx.x / 32); row < end; row += kWarps) {
    for (int64_t column = int64_t{threadIdx.x % 32} * kChunk; column < out.ld;
         column += 32 * kChunk) {
      const Columns place = columns_from(column, out.ld);
      Wide<T> sums[kChunk] = {};
      if (span.group < groups.count) {
        Chunk<T, kAligned> product;
        Chunk<T, kAligned> addend;
        product.load(out, row, place);
        addend.load(bias, span.group, place);
#pragma unroll
        for (int i = 0; i < kChunk; ++i) sums[i] = product[i] + addend[i];
      }
      Chunk<T, kAligned>::store(sums, out, row, place);
    }
  }
}

// Each group's result is one row of `out`.
template <typename T, bool kAligned>
__global__ void __launch_bounds__(kThreads) clear_empty_groups_kernel(Groups groups, Rows out) {
  await_previous_kernel();
  const Span span = span_of(groups, static_cast<int>(blockIdx.x / kBlocksToClear));
  if (span.start < span.end) return;
  const Wide<T> zeros[kChunk] = {};
  for (int64_t column = int64_t{blockIdx.x % kBlocksToClear * kThreads + threadIdx.x} * kChunk;
       column < out.ld; column += kBlocksToClear * kThreads * kChunk) {
    Chunk<T, kAligned>::store(zeros, out, span.group, columns_from(column, out.ld));
  }
}

template <typename T, bool kAligned>
__global__ void __launch_bounds__(kThreads)
    dequantize_stack_kernel(DequantizeStack args, unsigned across, unsigned slabs) {
  const auto [rows, columns, dtype] = args.extent;
  const int matrix = static_cast<int>(blockIdx.x / across / slabs);
  const int64_t first_row = int64_t{blockIdx.x / across % slabs} * kWarps * kDequantizedRows;
  const Columns place =
      columns_from((int64_t{blockIdx.x % across} * 32 + threadIdx.x % 32) * kChunk, columns);
  await_previous_kernel();
  const Span span = span_of(args.groups, args.groups.first + matrix);
  if (span.start == span.end || place.width <= 0) return;

  const bool one_scale = args.scales.column_shift != 0 || args.scales.column_stride == 0;
  const auto row_at = [&](int i) { return first_row + int64_t{i} * kWarps + threadIdx.x / 32; };
  uint2 words[kDequantizedRows];
  float scales[kDequantizedRows];
#pragma unroll
  for (int i = 0; i < kDequantizedRows; ++i) {
    const int64_t row = min(row_at(i), rows - 1);
    words[i] = load_bytes<kAligned>({const_cast<void*>(args.data), columns},
                                    span.group * rows + row, place);
    scales[i] = scale_at(args.scales, span.group, row, place.column);
  }
#pragma unroll(kAligned ? kDequantizedRows : 1)
  for (int i = 0; i < kDequantizedRows; ++i) {
    if (row_at(i) >= rows) break;
    Wide<T> values[kChunk];
#pragma unroll
    for (int j = 0; j < kChunk; j += 2) {
      const float2 pair =
          __half22float2(pair_from_fp8((j < 4 ? words[i].x : words[i].y) >> j % 4 * 8, false));
      values[j] = pair.x;
      values[j + 1] = pair.y;
    }
    if (one_scale) {
#pragma unroll
      for (int j = 0; j < kChunk; ++j) values[j] *= scales[i];
    } else {
#pragma unroll
      for (int j = 0; j < kChunk; ++j)
        values[j] *=
            scale_at(args.scales, span.group, row_at(i), min(place.column + j, columns - 1));
    }
    Chunk<T, kAligned>::store(values, {args.out, columns}, matrix * rows + row_at(i), place);
  }
}

unsigned blocks_across(int64_t columns) {
  return static_cast<unsigned>(ceil_div(columns, 32 * kChunk));
}

}  // namespace

cudaError_t gather_rows(const GatherRows& args, const Queue& queue) {
  return with_chunks(args.extent, {args.input, args.out}, [&]<typename T, bool kAligned>() {
    const Tiling tiling(args.extent, kWidestChunks, 1);
    return launch(gather_slots_kernel<T, kAligned>, tiling.blocks(), tiling.threads, queue, args,
                  tiling);
  });
}

cudaError_t combine_rows(const CombineRows& args, const Queue& queue) {
  return with_chunks(args.extent, {args.input, args.out}, [&]<typename T, bool kAligned>() {
    const Tiling tiling(args.extent, kWidestChunks, 1);
    return launch(combine_slots_kernel<T, kAligned>, tiling.blocks(), tiling.threads, queue, args,
                  tiling);
  });
}

cudaError_t group_sums(const GroupSums& args, const Queue& queue) {
  return with_chunks(args.extent, {args.input, args.out}, [&]<typename T, bool kAligned>() {
    const unsigned across = blocks_across(args.extent.columns);
    return launch(group_sums_kernel<T, kAligned>, int64_t{across} * args.groups.count,
                  dim3(kThreads), queue, args, across);
  });
}

cudaError_t complete_product(const GroupedProduct& args, const Queue& queue) {
  Groups groups = args.groups;
  if (args.bias == nullptr) groups.first = std::min(groups.count, groups.last);
  const Rows out{args.out, args.n};
  const Rows bias{const_cast<void*>(args.bias), args.n};
  return with_chunks(
      {groups.rows, args.n, args.dtype}, {out, bias}, [&]<typename T, bool kAligned>() {
        return launch(complete_rows_kernel<T, kAligned>, most_tiles(groups, kCompletedRows),
                      dim3(kThreads), queue, groups, out, bias);
      });
}

cudaError_t complete_product(const OuterProducts& args, const Queue& queue) {
  const Rows out{args.out, args.n * args.k};
  return with_chunks({args.groups.count, out.ld, args.dtype}, {out},
                     [&]<typename T, bool kAligned>() {
                       return launch(clear_empty_groups_kernel<T, kAligned>,
                                     int64_t{args.groups.count} * kBlocksToClear, dim3(kThreads),
                                     queue, args.groups, out);
                     });
}

cudaError_t dequantize_stack(const DequantizeStack& args, const Queue& queue) {
  const int64_t columns = args.extent.columns;
  const int matrices = std::min(args.groups.last, args.groups.count) - args.groups.first;
  const unsigned across = blocks_across(columns);
  const auto slabs = static_cast<unsigned>(ceil_div(args.extent.rows, kWarps * kDequantizedRows));
  const std::initializer_list<Rows> operands{{args.out, columns},
                                             {const_cast<void*>(args.data), 0}};
  return with_chunks(args.extent, operands, [&]<typename T, bool kAligned>() {
    return launch(dequantize_stack_kernel<T, kAligned>, int64_t{across} * slabs * matrices,
                  dim3(kThreads), queue, args, across, slabs);
  });
}

}  // namespace ltmatmul::kernels
