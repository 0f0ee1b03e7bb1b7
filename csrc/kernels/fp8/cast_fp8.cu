// The cast for any scales and layouts; cast_tensor.cu has a quicker one for the commonest.
// Scales that span several tiles take two kernels before the cast: one writes each tile's maxima,
// and one reduces them. Nothing needs zeroing, and nothing is kept between calls.
#include "kernels/fp8/cast_tensor.h"
#include "kernels/fp8/cast_tile.cuh"

namespace ltmatmul::kernels {
namespace {

// Partial maxima [depth, width] that become `width` scales.
struct Reduction {
  unsigned* partials = nullptr;
  int64_t depth = 0, width = 0;
  float* scales = nullptr;
};

// For each output, of the straight and of the transposed target.
struct Scratch {
  Reduction reductions[2][2];
  float* sums[2] = {};
  bool has_maxima = false;
};

struct ScratchLayout {
  Scratch scratch;
  int64_t words = 0;
  int64_t widest = 0;

  explicit ScratchLayout(const Cast& args) {
    const int64_t down = ceil_div(args.extent.rows, kTile);
    const int64_t across = ceil_div(args.extent.columns, kTile);
    const auto take = [&](int64_t count) {
      words += count;
      return args.scratch == nullptr ? nullptr
                                     : static_cast<unsigned*>(args.scratch) + words - count;
    };
    const auto reduction = [&](const Fp8Target& target, int64_t depth, int64_t width) {
      if (!target.dynamic || target.grain > Grain::kRow) return Reduction();
      if (target.grain == Grain::kTensor) depth = down * across, width = 1;
      widest = std::max(widest, width);
      return Reduction{take(depth * width), depth, width, target.scales.data};
    };
    for (int i = 0; i < 2; ++i) {
      const CastOutput& output = args.output(i);
      scratch.reductions[i][0] = reduction(output.straight, across, args.extent.rows);
      scratch.reductions[i][1] = reduction(output.transposed, down, args.extent.columns);
      if (output.sums != nullptr) {
        scratch.sums[i] = reinterpret_cast<float*>(take(down * args.extent.columns));
      }
    }
    scratch.has_maxima = widest > 0;
  }
};

// The first half of a block's threads stand for the tile's rows, the second for its columns.
struct Line {
  bool is_column;
  int index;                // within the tile
  int64_t position, other;  // in the matrix, and the tile's index along the line
  bool exists;

  __device__ Line(const Extent& extent, const TilePlace& place)
      : is_column(threadIdx.x >= kTile),
        index(static_cast<int>(threadIdx.x % kTile)),
        position((is_column ? place.tile_column : place.tile_row) * kTile + index),
        other(is_column ? place.tile_row : place.tile_column),
        exists(position < (is_column ? extent.columns : extent.rows)) {}

  [[nodiscard]] __device__ unsigned largest(const Maxima& maxima) const {
    return is_column ? maxima.of_column(index) : maxima.of_rows[index];
  }
};

__device__ bool computes(const CastOutput& output, Grain grain) {
  return (output.straight.dynamic && output.straight.grain == grain) ||
         (output.transposed.dynamic && output.transposed.grain == grain);
}

constexpr int blocks_per_sm(size_t element_bytes, Producer producer) {
  return element_bytes == 2 && producer == Producer::kCopy ? 3 : 2;
}

template <typename T, bool kAligned, Producer kProducer>
__global__ void __launch_bounds__(kThreads, blocks_per_sm(sizeof(T), kProducer))
    maxima_kernel(const __grid_constant__ Cast args, const __grid_constant__ Scratch scratch) {
  using Values = Tile<T, kAligned, kProducer>;
  __shared__ Maxima maxima[Values::kOutputs];
  // Last tile first: the kernel before left those in L2, and the cast starts where this one ends.
  const unsigned index = gridDim.x - 1 - blockIdx.x;
  const TilePlace place(args.extent, index);
  await_previous_kernel();

  const Values tile(args, place);
  const Line line(args.extent, place);
#pragma unroll
  for (int i = 0; i < Values::kOutputs; ++i) {
    const CastOutput& output = args.output(i);
    maxima[i].find(tile.values[i], place, computes(output, Grain::kRow));
    const Reduction& reduction = scratch.reductions[i][line.is_column ? 1 : 0];
    if (reduction.width == 0) continue;
    if ((line.is_column ? output.transposed : output.straight).grain == Grain::kTensor) {
      if (line.index == 0) reduction.partials[index] = maxima[i].of_tile;
    } else if (line.exists) {
      reduction.partials[line.other * reduction.width + line.position] = line.largest(maxima[i]);
    }
  }
}

constexpr int kScalesPerBlock = 32;
constexpr int kScaleThreads = 512;

__global__ void __launch_bounds__(kScaleThreads)
    scales_kernel(const __grid_constant__ Scratch scratch, unsigned blocks_each, bool e5m2) {
  __shared__ unsigned largest[kScalesPerBlock];
  const unsigned which = blockIdx.x / blocks_each;
  const Reduction& reduction = scratch.reductions[which / 2][which % 2];
  const int64_t first = int64_t{blockIdx.x % blocks_each} * kScalesPerBlock;
  await_previous_kernel();
  if (first >= reduction.width) return;

  const unsigned lanes = reduction.width == 1 ? 1 : kScalesPerBlock;
  const int64_t position = first + threadIdx.x % lanes;
  if (threadIdx.x < kScalesPerBlock) largest[threadIdx.x] = 0;
  unsigned size = 0;
  if (position < reduction.width) {
#pragma unroll 8
    for (int64_t i = threadIdx.x / lanes; i < reduction.depth; i += kScaleThreads / lanes) {
      size = max(size, reduction.partials[i * reduction.width + position]);
    }
  }
  __syncthreads();
  atomicMax(&largest[threadIdx.x % lanes], size);
  __syncthreads();
  if (threadIdx.x < lanes && position < reduction.width) {
    reduction.scales[position] = scale_for(largest[threadIdx.x], e5m2);
  }
}

struct Shared {
  Maxima maxima;
  Divisor divisors[2][kTile];  // of the rows, and of the columns
  TileExchange exchange;
};

// The scale of this thread's line. Block scales are made here; all others are in memory by now.
__device__ float line_scale(const Fp8Target& target, const Line& line, const Maxima& maxima,
                            bool e5m2) {
  if (target.rows.data == nullptr || !line.exists) return 1;
  float& stored = scale_at(target.scales, line.position, line.other * kTile);
  if (!target.dynamic || target.grain <= Grain::kRow) return stored;
  const bool own = target.grain == Grain::k1x128;
  const float scale = scale_for(own ? line.largest(maxima) : maxima.of_tile, e5m2);
  if (own || line.index == 0) stored = scale;
  return scale;
}

template <typename C>
__device__ void write_straight(const C (&values)[kChunk], const Cast& args, const Rows& rows,
                               const TilePlace& place, const Shared& shared) {
#pragma unroll
  for (int i = 0; i < kChunk; ++i) {
    const Divisor divisor = shared.divisors[0][place.y * kChunk + i];
    float scaled[kChunk];
#pragma unroll
    for (int j = 0; j < kChunk; ++j) scaled[j] = divisor.divide(values[i][j]);
    if (place.row(i) < args.extent.rows) {
      store_eight(eight_to_fp8(scaled, args.e5m2), rows, place.row(i), place.column);
    }
  }
}

template <typename C>
__device__ uint2 column_bytes(const C (&values)[kChunk], int j, Divisor divisor, bool e5m2) {
  float scaled[kChunk];
#pragma unroll
  for (int i = 0; i < kChunk; ++i) scaled[i] = divisor.divide(values[i][j]);
  return eight_to_fp8(scaled, e5m2);
}

template <typename C>
__device__ float column_sum(const C (&values)[kChunk], int j) {
  float sum = 0;
#pragma unroll
  for (int i = 0; i < kChunk; ++i) sum += values[i][j];
  return sum;
}

template <typename C>
__device__ void write_output(C (&values)[kChunk], const Cast& args, const Scratch& scratch,
                             int index, const TilePlace& place, Shared& shared) {
  const CastOutput& output = args.output(index);
  float* const sums = scratch.sums[index];
  const bool of_lines = computes(output, Grain::k1x128);
  if (of_lines || computes(output, Grain::k128x128)) shared.maxima.find(values, place, of_lines);
  const Line line(args.extent, place);
  const Fp8Target& target = line.is_column ? output.transposed : output.straight;
  const float scale = line_scale(target, line, shared.maxima, args.e5m2);
  // Columns are stored in the order in which a half warp reads them.
  const int slot = line.is_column ? line.index % kChunk * kLanes + line.index / kChunk : line.index;
  shared.divisors[line.is_column ? 1 : 0][slot] = {scale, 1 / scale};
  __syncthreads();

  keep_packed(values);
  if (output.straight.rows.data != nullptr) {
    write_straight(values, args, output.straight.rows, place, shared);
  }
  keep_packed(values);
  if (output.transposed.rows.data != nullptr) {
    const auto bytes_of = [&](int j) {
      return column_bytes(values, j, shared.divisors[1][j * kLanes + place.x], args.e5m2);
    };
    shared.exchange.write_transposed(bytes_of, args.extent, output.transposed.rows, place);
  }
  keep_packed(values);
  if (sums != nullptr) {
    shared.exchange.write_sums([&](int j) { return column_sum(values, j); }, args.extent, sums,
                               place);
  }
}

template <typename T, bool kAligned, Producer kProducer>
__global__ void __launch_bounds__(kThreads, blocks_per_sm(sizeof(T), kProducer))
    cast_kernel(const __grid_constant__ Cast args, const __grid_constant__ Scratch scratch) {
  using Values = Tile<T, kAligned, kProducer>;
  __shared__ Shared shared;
  const TilePlace place(args.extent, blockIdx.x);
  // The kernel for maxima has waited for the operands, so they can be loaded while it finishes.
  // Not through L1, which may be stale until this kernel has waited too.
  const bool loads_early = scratch.has_maxima && Values::C::kBypassesL1;
  if (!loads_early) await_previous_kernel();
  Values tile(args, place);
  if (loads_early) await_previous_kernel();
  write_output(tile.values[0], args, scratch, 0, place, shared);
  if constexpr (Values::kOutputs == 2) {
    __syncthreads();
    write_output(tile.values[1], args, scratch, 1, place, shared);
  }
}

template <typename T, bool kAligned, Producer kProducer>
cudaError_t cast_by_tiles(const Cast& args, const ScratchLayout& layout, const Queue& queue) {
  const int64_t tiles = ceil_div(args.extent.rows, kTile) * ceil_div(args.extent.columns, kTile);
  if (layout.scratch.has_maxima) {
    cudaError_t status = launch(maxima_kernel<T, kAligned, kProducer>, tiles, dim3(kThreads), queue,
                                args, layout.scratch);
    if (status != cudaSuccess) return status;
    const int64_t blocks_each = ceil_div(layout.widest, kScalesPerBlock);
    status = launch(scales_kernel, 2 * Tile<T, kAligned, kProducer>::kOutputs * blocks_each,
                    dim3(kScaleThreads), queue, layout.scratch, static_cast<unsigned>(blocks_each),
                    args.e5m2);
    if (status != cudaSuccess) return status;
  }
  return launch(cast_kernel<T, kAligned, kProducer>, tiles, dim3(kThreads), queue, args,
                layout.scratch);
}

cudaError_t cast(const Cast& args, const ScratchLayout& layout, const Queue& queue) {
  if (has_one_scale(args)) {
    TensorScratch scratch;
    for (int i = 0; i < 2; ++i) {
      const auto& [straight, transposed] = layout.scratch.reductions[i];
      scratch.maxima[i] = straight.width > 0 ? straight.partials : transposed.partials;
      scratch.sums[i] = layout.scratch.sums[i];
    }
    return cast_with_one_scale(args, scratch, queue);
  }
  return with_producer(args, [&]<typename T, Producer kProducer>() {
    if (is_aligned<T>(args.extent, {args.x, args.y, args.z})) {
      return cast_by_tiles<T, true, kProducer>(args, layout, queue);
    }
    if constexpr (kProducer == Producer::kCopy) {
      return cast_by_tiles<T, false, kProducer>(args, layout, queue);
    }
    return cudaErrorInvalidValue;
  });
}

}  // namespace

size_t cast_scratch_bytes(const Cast& args) { return ScratchLayout(args).words * sizeof(unsigned); }

bool can_produce(const Cast& args) {
  return args.producer == Producer::kCopy ||
         (args.extent.dtype <= Dtype::kBFloat16 &&
          is_aligned<__half>(args.extent, {args.x, args.y, args.z}));
}

cudaError_t cast_fp8(const Cast& args, const Queue& queue) {
  const ScratchLayout layout(args);
  const Extent partials{ceil_div(args.extent.rows, kTile), args.extent.columns, args.extent.dtype};
  cudaError_t status = cast(args, layout, queue);
  for (int i = 0; i < 2 && status == cudaSuccess; ++i) {
    if (void* const sums = args.output(i).sums) {
      status = sum_slabs({partials, layout.scratch.sums[i], sums, args.wide_sums}, queue);
    }
  }
  return status;
}

}  // namespace ltmatmul::kernels
