// A persistent GEMM over groups of rows whose sizes only the device knows.
//
// One warp finds the block's tiles and loads their operands into a ring of stages; a tile's first
// stage also says where it lies. Two warpgroups multiply 64 of its 128 rows each. Where a group
// ends within the first 64, the second rests, so a group wastes 32 rows on average. The two blocks
// of a cluster are always in one group, and each loads a half of the operand that they share.
//
// Boxes read past a group's end, into the next group. Along the rows of the result those sums are
// dropped; along k those lines are cleared in shared memory, so one group's NaN never reaches
// another. Every element is summed along k in one order, wherever its row lies.
//
// One operand of outer products may be gathered through row numbers. Then four warps load, each a
// stage of its own. Their copies reach one block, so a cluster can share only the other operand.
#include "kernels/experts/groups.cuh"
#include "kernels/gemm/hopper/gather.cuh"
#include "kernels/gemm/hopper/grouped.h"
#include "kernels/gemm/hopper/tma.cuh"
#include "kernels/gemm/hopper/wgmma.cuh"
#include "kernels/launch.cuh"

namespace ltmatmul::kernels::hopper {
namespace {

constexpr int kRows = 2 * kProductRows;  // of a tile
constexpr int kColumns = 256;
constexpr int kDepth = kPanelWidth;  // of a stage
constexpr int kStages = 4;
constexpr int kPanelsOfA = kRows / kPanelWidth;
constexpr int kPanelsOfB = kColumns / kPanelWidth;
constexpr int kStageBytes = (kPanelsOfA + kPanelsOfB) * kPanelBytes;

// A warp's results pass through a strip of shared memory in two halves, to be stored as whole
// lines.
constexpr int kHalfColumns = kColumns / 2;
constexpr int kStripBytes = kWarpRows * kHalfColumns * 2;
constexpr int kBufferBytes = kStages * kStageBytes + 2 * kGroupWarps * kStripBytes;
static_assert(kBufferBytes <= kMostBufferBytes && kDepth % kProductDepth == 0);

// The rows of both operands run along k, or those of b alone do not, or neither's do. In the last,
// the groups divide k and each has a result of its own.
enum class Form : uint8_t { kPlain, kTransposed, kOuter };

enum class Gathers : uint8_t { kNothing, kA, kB };

// Two blocks lie one below the other and share b, or else side by side and share a.
__host__ __device__ constexpr bool shares_b(Form form, Gathers gathers) {
  return form == Form::kOuter && gathers != Gathers::kB;
}

struct Grouped {
  CUtensorMap a, b;
  Groups groups;
  int rows;  // of one group's result, in kOuter
  int columns;
  int depth;  // in the other forms
  int cluster;
  const void* bias;
  void* out;
  Gathered gathered;
};

struct Tile {
  int depth;  // 0 for a tile of zeros, and negative after the block's last
  int group, start;
  int row, end_row, column;
};

struct Control {
  Ring stages;
  Tile tiles[kStages];
};
static_assert(sizeof(Control) <= kBufferAlignment);

__host__ __device__ int parts_in(int size, int part) { return (size + part - 1) / part; }

// Down a band of rows, and then across, so that the tiles in flight share operands in L2.
__device__ Corner in_bands(int index, int rows, int columns) {
  constexpr int kBand = 12;
  const int first = index / (kBand * columns) * kBand;
  const int within = index - first * columns;
  const int height = min(kBand, rows - first);
  return {first + within % height, within / height};
}

// A tile that would cross an edge of the weight moves back inside.
__device__ int inside(int tile, int side, int size) {
  return min(tile * side, max(size - side, 0));
}

using Sums = float[kColumns / 2];

// A warp's rows of its last tile, on their way out. Stored at once, they would keep the tensor
// cores waiting, so they leave in rounds under the next tile's products. The left half waits in the
// strip, and the right half in registers. A store takes 16 bytes from each lane, which makes two
// rows.
template <typename T>
class Outbox {
 public:
  __device__ explicit Outbox(uint32_t strip) : strip_(strip) {}

  // Where the rows go, and how many of the rows and columns from there on exist.
  struct Target {
    T* first;
    int ld, rows, columns;
  };

  // The last tile must have left.
  __device__ void put(const Sums& sums, const Target& target) {
    round_half(sums, 0);
    fill_strip();
    round_half(sums, 1);
    target_ = target;
    next_ = 0;
  }

  __device__ void send_round() {
    if (next_ == 2 * kStoresOfHalf) return;
    if (next_ == kStoresOfHalf) fill_strip();
    uint4 pieces[kStoresOfRound];
#pragma unroll
    for (int i = 0; i < kStoresOfRound; ++i) {
      asm volatile("ld.shared.v4.u32 {%0, %1, %2, %3}, [%4];"
                   : "=r"(pieces[i].x), "=r"(pieces[i].y), "=r"(pieces[i].z), "=r"(pieces[i].w)
                   : "r"(in_strip(row_of(next_ + i), lane_index() % 16))
                   : "memory");
    }
#pragma unroll
    for (int i = 0; i < kStoresOfRound; ++i) store(target_, next_ + i, pieces[i]);
    next_ += kStoresOfRound;
  }

  __device__ void flush() {
#pragma unroll 1
    while (next_ < 2 * kStoresOfHalf) send_round();
  }

  __device__ static void store_zeros(const Target& target) {
#pragma unroll 1
    for (int i = 0; i < 2 * kStoresOfHalf; ++i) store(target, i, uint4{});
  }

 private:
  static constexpr int kStoresOfHalf = kWarpRows / 2;
  static constexpr int kStoresOfRound = 4;

  __device__ static int row_of(int store) { return store % kStoresOfHalf * 2 + lane_index() / 16; }

  __device__ static void store(const Target& target, int number, uint4 piece) {
    const int row = row_of(number);
    const int column = number / kStoresOfHalf * kHalfColumns + lane_index() % 16 * 8;
    if (row < target.rows && column < target.columns)
      *reinterpret_cast<uint4*>(target.first + int64_t{row} * target.ld + column) = piece;
  }

  // Pieces are permuted, so that eight rows of one column lie in different banks.
  [[nodiscard]] __device__ uint32_t in_strip(int row, int piece) const {
    return strip_ + row * (kStripBytes / kWarpRows) + (piece ^ row % 8) * 16;
  }

  __device__ void round_half(const Sums& sums, int half) {
#pragma unroll
    for (int i = 0; i < kHalfColumns / 4; ++i) {
      const int first = half * kHalfColumns / 2 + 2 * i;
      held_[i] = pack<T>(sums[first], sums[first + 1]);
    }
  }

  __device__ void fill_strip() const {
    __syncwarp();
#pragma unroll
    for (int i = 0; i < kHalfColumns / 4; i += 4) {
      store_quad(in_strip(lane_index() % 16, i / 2 + lane_index() / 16),
                 {{held_[i], held_[i + 1], held_[i + 2], held_[i + 3]}});
    }
    __syncwarp();
  }

  uint32_t strip_;
  uint32_t held_[kHalfColumns / 4] = {};
  Target target_{};
  int next_ = 2 * kStoresOfHalf;
};

template <typename T, Form kForm, Gathers kGathers>
class GroupedBlock {
 public:
  __device__ GroupedBlock(const Grouped& gemm, void* shared)
      : gemm_(gemm),
        control_(*static_cast<Control*>(shared)),
        buffers_(shared_address(shared) + kBufferAlignment) {}

  __device__ void run() {
    const int warp = warp_index();
    if (threadIdx.x == 0) {
      if (kGathers != Gathers::kA) prefetch_map(gemm_.a);
      if (kGathers != Gathers::kB) prefetch_map(gemm_.b);
      control_.stages.init(kStages, 2 * kGroupWarps * gemm_.cluster);
      Barrier::publish();
    }
    sync_cluster();
    await_previous_kernel();
    if (warp < kGroupWarps) {
      keep_few_registers<kLoaderRegisters>();
      if constexpr (kGathers != Gathers::kNothing) {
        gather_operands(warp);
      } else if (warp == 0) {
        load_operands();
      }
    } else {
      take_many_registers<kLoaderRegisters>();
      compute(warp - kGroupWarps);
    }
  }

 private:
  static constexpr int kLoaderRegisters = kGathers == Gathers::kNothing ? 40 : 56;
  static constexpr int kBoxesOfA = kGathers == Gathers::kA ? 0 : kPanelsOfA;
  static constexpr int kBoxesOfB = kGathers == Gathers::kB ? 0 : kPanelsOfB;

  [[nodiscard]] __device__ int rank() const { return static_cast<int>(blockIdx.x) % gemm_.cluster; }
  [[nodiscard]] __device__ uint32_t stage_at(int index) const {
    return buffers_ + index * kStageBytes;
  }

  // The block's part of a cluster's tile. A whole warp calls this.
  [[nodiscard]] __device__ Tile tile_at(int index) const {
    const Groups& groups = gemm_.groups;
    if constexpr (kForm == Form::kOuter) {
      constexpr bool kSharesB = shares_b(kForm, kGathers);
      const int down = parts_in(gemm_.rows, kRows * (kSharesB ? gemm_.cluster : 1));
      const int across = parts_in(gemm_.columns, kColumns * (kSharesB ? 1 : gemm_.cluster));
      if (index / (down * across) >= groups.count) return {-1};
      const Span span = span_of(groups, index / (down * across));
      const Corner at = in_bands(index % (down * across), down, across);
      return {span.end - span.start,
              span.group,
              span.start,
              inside(kSharesB ? at.row * gemm_.cluster + rank() : at.row, kRows, gemm_.rows),
              gemm_.rows,
              inside(kSharesB ? at.column : at.column * gemm_.cluster + rank(), kColumns,
                     gemm_.columns)};
    } else {
      const int across = parts_in(gemm_.columns, kColumns * gemm_.cluster);
      const Span span = find_tile<kRows>(groups, index / across);
      if (span.group < 0) return {-1};
      const Corner at = in_bands(span.tile * across + index % across, span.tiles(kRows), across);
      return {span.group == groups.count ? 0 : gemm_.depth,
              span.group,
              span.start,
              span.start + at.row * kRows,
              span.end,
              inside(at.column * gemm_.cluster + rank(), kColumns, gemm_.columns)};
    }
  }

  [[nodiscard]] __device__ static int boxes_of_a(const Tile& tile) {
    return kForm == Form::kOuter || tile.end_row - tile.row > kProductRows ? kBoxesOfA : 1;
  }

  __device__ static void expect_boxes(const Tile& tile, const Barrier& filled) {
    filled.arrive_expecting((boxes_of_a(tile) + kBoxesOfB) * kPanelBytes);
  }

  [[nodiscard]] __device__ uint16_t sharers() const { return gemm_.cluster == 1 ? 0 : 0b11; }

  __device__ void load_boxes(const Tile& tile, int k, uint32_t a, const Barrier& filled) const
    requires(kForm == Form::kOuter)
  {
    constexpr bool kSharesB = shares_b(kForm, kGathers);
    const uint16_t blocks = sharers();
    const uint32_t b = a + kPanelsOfA * kPanelBytes;
#pragma unroll
    for (int i = 0; kSharesB && i < kBoxesOfA; ++i)
      load_box(a + i * kPanelBytes, gemm_.a, {tile.start + k, tile.row + i * kPanelWidth}, filled);
#pragma unroll 1
    for (int i = rank(); i < (kSharesB ? kPanelsOfB : kPanelsOfA); i += gemm_.cluster) {
      load_box_for(blocks, (kSharesB ? b : a) + i * kPanelBytes, kSharesB ? gemm_.b : gemm_.a,
                   {tile.start + k, (kSharesB ? tile.column : tile.row) + i * kPanelWidth}, filled);
    }
  }

  __device__ void load_boxes(const Tile& tile, int k, uint32_t a, const Barrier& filled) const
    requires(kForm != Form::kOuter)
  {
    const uint32_t b = a + kPanelsOfA * kPanelBytes;
    const int matrix = tile.group - gemm_.groups.first;
#pragma unroll 1
    for (int i = rank(); i < boxes_of_a(tile); i += gemm_.cluster)
      load_box_for(sharers(), a + i * kPanelBytes, gemm_.a, {tile.row + i * kProductRows, k},
                   filled);
    if constexpr (kForm == Form::kPlain) {
      load_box(b, gemm_.b, {matrix * gemm_.columns + tile.column, k}, filled);
    } else {
#pragma unroll
      for (int i = 0; i < kPanelsOfB; ++i) {
        load_box(b + i * kPanelBytes, gemm_.b,
                 {matrix * gemm_.depth + k, tile.column + i * kPanelWidth}, filled);
      }
    }
  }

  // A tile without products still takes a stage, and so does the end.
  __device__ void load_operands() {
    const Ring& ring = control_.stages;
    const bool leads = is_elected();
    Cursor stage{kStages};
    for (int index = static_cast<int>(blockIdx.x) / gemm_.cluster;;
         index += static_cast<int>(gridDim.x) / gemm_.cluster) {
      const Tile tile = tile_at(index);
      if (leads) {
        ring.await_free(stage);
        control_.tiles[stage.index] = tile;
        if (tile.depth <= 0) {
          ring.filled[stage.index].arrive();
          stage.advance();
        }
#pragma unroll 1
        for (int k = 0; k < tile.depth; k += kDepth, stage.advance()) {
          ring.await_free(stage);
          expect_boxes(tile, ring.filled[stage.index]);
          load_boxes(tile, k, stage_at(stage.index), ring.filled[stage.index]);
        }
      }
      __syncwarp();
      if (tile.depth < 0) break;
    }
    // The block must outlive the other's arrivals at its barriers.
    for (int i = 1; leads && i < kStages; ++i, stage.advance()) ring.await_free(stage);
  }

  // A whole warp calls this. The one arrival comes last, maybe after the boxes' bytes.
  __device__ void gather_stage(const Tile& tile, int k, const Cursor& stage, bool leads) {
    constexpr bool kOfA = kGathers == Gathers::kA;
    const Gather<(kOfA ? kPanelsOfA : kPanelsOfB)> gather(
        gemm_.gathered, {tile.start + k, kOfA ? tile.row : tile.column}, tile.start + tile.depth);
    const Barrier& filled = control_.stages.filled[stage.index];
    control_.stages.await_free(stage);
    if (leads) {
      load_boxes(tile, k, stage_at(stage.index), filled);
      if (k == 0) control_.tiles[stage.index] = tile;
    }
    __syncwarp();
    gather.copy_to(stage_at(stage.index) + kBoxesOfA * kPanelBytes);
    __syncwarp();
    if (leads) expect_boxes(tile, filled);
  }

  // Each warp goes through the stages of load_operands, and fills only its own. So it can wait for
  // its copies and fence them while the others' are in flight, and it finds the next tile and row
  // numbers while its stage is in use.
  __device__ void gather_operands(int warp) {
    static_assert(kForm == Form::kOuter && kStages == kGroupWarps);
    const Ring& ring = control_.stages;
    const bool leads = is_elected();
    Cursor stage{kStages};
    for (int index = static_cast<int>(blockIdx.x) / gemm_.cluster;;
         index += static_cast<int>(gridDim.x) / gemm_.cluster) {
      Tile tile = tile_at(index);
      tile.depth = __shfl_sync(~0U, tile.depth, 0);  // as in `compute`
      if (tile.depth <= 0) {
        if (stage.index == warp) ring.await_free(stage);
        __syncwarp();
        if (leads && stage.index == warp) {
          control_.tiles[warp] = tile;
          ring.filled[warp].arrive();
        }
        stage.advance();
      }
      if (tile.depth < 0) break;
#pragma unroll 1
      for (int k = 0; k < tile.depth; k += kDepth, stage.advance()) {
        if (stage.index == warp) gather_stage(tile, k, stage, leads);
      }
    }
    for (int i = 1; i < kStages; ++i, stage.advance()) {
      if (stage.index == warp) ring.await_free(stage);
    }
  }

  __device__ void release(int stage) const {
    __syncwarp();
    if (lane_index() < gemm_.cluster) control_.stages.used[stage].arrive_in_block(lane_index());
  }

  // From line `first` to the end of its product. Both warpgroups clear all of b, so that neither
  // waits for the other. A gathered operand has its zeros already.
  __device__ void clear_lines(uint32_t stage, int half, int first) const {
    const int thread = static_cast<int>(threadIdx.x % kGroupThreads);
    const auto clear = [&](uint32_t panel) {
      asm volatile("st.shared.v4.u32 [%0], {%1, %1, %1, %1};" ::"r"(panel + first * kPanelRowBytes +
                                                                    thread * 16),
                   "r"(0)
                   : "memory");
    };
    if (first % kProductDepth + thread / 8 < kProductDepth) {
      if (kForm == Form::kOuter && kBoxesOfA > 0) clear(stage + half * kPanelBytes);
#pragma unroll
      for (int i = 0; i < kBoxesOfB; ++i) clear(stage + (kPanelsOfA + i) * kPanelBytes);
    }
    publish_box();
    asm volatile("bar.sync %0, %1;" ::"r"(1 + half), "n"(kGroupThreads) : "memory");
  }

  // Product `i` of a stage.
  __device__ void multiply_slice(Sums& sums, uint32_t stage, int half, int i) const {
    const auto operand = [&](uint32_t address, bool along_k) {
      return along_k ? operand_after(operand_at(address), i * kProductDepth * int{sizeof(T)})
                     : operand_after(operand_at(address, kPanelBytes),
                                     i * kProductDepth * kPanelRowBytes);
    };
    multiply_add<T, kForm != Form::kPlain, kForm == Form::kOuter>(
        sums, operand(stage + half * kPanelBytes, kForm != Form::kOuter),
        operand(stage + kPanelsOfA * kPanelBytes, kForm == Form::kPlain));
  }

  __device__ void multiply(Sums& sums, Cursor& stage, int depth, int half,
                           Outbox<T>& outbox) const {
#pragma unroll
    for (float& sum : sums) sum = 0;
    pin(sums);
    // In kPlain, the loads have filled a last stage up with zeros.
    const int rest = kForm == Form::kPlain ? 0 : depth % kDepth;
    int previous = -1;
    __builtin_assume(depth > 0);
#pragma unroll 1
    for (int k = 0; k < depth - rest; k += kDepth, stage.advance()) {
      control_.stages.await_filled(stage);
      begin_products();
#pragma unroll
      for (int i = 0; i < kDepth / kProductDepth; ++i)
        multiply_slice(sums, stage_at(stage.index), half, i);
      commit_products();
      await_products<1>();
      if (previous >= 0) release(previous);
      previous = stage.index;
      outbox.send_round();
    }
    if (rest > 0) {
      control_.stages.await_filled(stage);
      if (rest % kProductDepth != 0) clear_lines(stage_at(stage.index), half, rest);
#pragma unroll 1
      for (int i = 0; i * kProductDepth < rest; ++i) {
        begin_products();
        multiply_slice(sums, stage_at(stage.index), half, i);
        commit_products();
      }
      await_products<1>();
      if (previous >= 0) release(previous);
      previous = stage.index;
      stage.advance();
    }
    outbox.flush();
    await_products<0>();
    pin(sums);
    release(previous);
  }

  __device__ void add_bias(Sums& sums, const Tile& tile) const {
    const int first = tile.column + lane_index() % 4 * 2;
    const T* bias = static_cast<const T*>(gemm_.bias) + int64_t{tile.group} * gemm_.columns + first;
#pragma unroll
    for (int i = 0; i < kColumns / 8; ++i) {
      const bool present = first + 8 * i < gemm_.columns;
      const float2 pair = unpack<T>(present ? *reinterpret_cast<const uint32_t*>(bias + 8 * i) : 0);
#pragma unroll
      for (int j = 0; j < 4; ++j) sums[4 * i + j] += j % 2 == 0 ? pair.x : pair.y;
    }
  }

  [[nodiscard]] __device__ typename Outbox<T>::Target target_of(const Tile& tile, int warp) const {
    const int row = tile.row + warp * kWarpRows;
    const int64_t rows_before = kForm == Form::kOuter ? int64_t{tile.group} * gemm_.rows : 0;
    return {static_cast<T*>(gemm_.out) + (rows_before + row) * gemm_.columns + tile.column,
            gemm_.columns, tile.end_row - row, gemm_.columns - tile.column};
  }

  __device__ void compute(int warp) {
    const int half = warp / kGroupWarps;
    Cursor stage{kStages};
    Outbox<T> outbox(stage_at(kStages) + warp * kStripBytes);
    while (true) {
      control_.stages.await_filled(stage);
      const Tile tile = control_.tiles[stage.index];
      // The shuffles tell the compiler that a warp agrees.
      const int depth = __shfl_sync(~0U, tile.depth, 0);
      const int rows = __shfl_sync(~0U, tile.end_row - tile.row, 0);
      if (depth < 0) break;
      if (depth == 0 || rows <= half * kProductRows) {
#pragma unroll 1
        for (int k = 0; k < max(depth, 1); k += kDepth, stage.advance()) {
          control_.stages.await_filled(stage);
          release(stage.index);
          outbox.send_round();
        }
        if (depth == 0) Outbox<T>::store_zeros(target_of(tile, warp));
        continue;
      }
      Sums sums;
      multiply(sums, stage, depth, half, outbox);
      if (kForm != Form::kOuter && gemm_.bias != nullptr) add_bias(sums, tile);
      outbox.put(sums, target_of(tile, warp));
    }
    outbox.flush();
  }

  const Grouped& gemm_;
  Control& control_;
  uint32_t buffers_;
};

template <typename T, Form kForm, Gathers kGathers>
__global__ void __launch_bounds__(3 * kGroupThreads, 1)
    grouped_kernel(const __grid_constant__ Grouped gemm) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  GroupedBlock<T, kForm, kGathers>(gemm, dynamic_shared()).run();
#endif
}

// Of an odd number of tiles along the side where two make a cluster, one is computed twice.
template <Form kForm, Gathers kGathers = Gathers::kNothing>
cudaError_t run(Grouped gemm, Dtype dtype, const Queue& queue) {
  constexpr bool kOuter = kForm == Form::kOuter;
  const int64_t down = kOuter ? parts_in(gemm.rows, kRows) : most_tiles(gemm.groups, kRows);
  const int64_t across = parts_in(gemm.columns, kColumns);
  const auto [paired, others] =
      shares_b(kForm, kGathers) ? std::pair(down, across) : std::pair(across, down);
  gemm.cluster = queue.multiprocessors > 1 && (paired % 2 == 0 || paired > 8) ? 2 : 1;
  const int64_t tiles = ceil_div(paired, gemm.cluster) * others * (kOuter ? gemm.groups.count : 1);
  if (tiles > kLargestSize) return cudaErrorInvalidConfiguration;
  const int64_t clusters = std::min<int64_t>(tiles, queue.multiprocessors / gemm.cluster);
  const auto kernel = dtype == Dtype::kHalf ? grouped_kernel<__half, kForm, kGathers>
                                            : grouped_kernel<__nv_bfloat16, kForm, kGathers>;
  return launch_clusters(reinterpret_cast<const void*>(kernel),
                         {clusters * gemm.cluster, gemm.cluster, 3 * kGroupThreads, kBufferBytes},
                         queue, &gemm);
}

CUtensorMap map_dense(Mapper& mapper, const void* data, Shape shape, int box_rows = kPanelWidth) {
  return mapper.map({const_cast<void*>(data), shape.columns}, shape, {box_rows, kPanelWidth});
}

// A gathered operand has none.
CUtensorMap map_rows(Mapper& mapper, const void* data, Shape shape, Sources sources) {
  return sources.numbers == nullptr ? map_dense(mapper, data, shape) : CUtensorMap{};
}

}  // namespace

cudaError_t grouped_product(const GroupedProduct& args, const Queue& queue) {
  const Groups& groups = args.groups;
  const int64_t matrices = std::min(groups.last, groups.count) - groups.first;
  Mapper mapper;
  const Grouped gemm{
      .a = map_dense(mapper, args.input, {groups.rows, args.k}),
      .b = args.transposed ? map_dense(mapper, args.weight, {matrices * args.k, args.n})
                           : map_dense(mapper, args.weight, {matrices * args.n, args.k}, kColumns),
      .groups = groups,
      .columns = static_cast<int>(args.n),
      .depth = static_cast<int>(args.k),
      .bias = args.bias,
      .out = args.out};
  if (mapper.status() != cudaSuccess) return mapper.status();
  return args.transposed ? run<Form::kTransposed>(gemm, args.dtype, queue)
                         : run<Form::kPlain>(gemm, args.dtype, queue);
}

cudaError_t grouped_product(const OuterProducts& args, Sources left, Sources right,
                            const Queue& queue) {
  const bool of_right = right.numbers != nullptr;
  Mapper mapper;
  const Grouped gemm{.a = map_rows(mapper, args.left, {args.groups.rows, args.n}, left),
                     .b = map_rows(mapper, args.right, {args.groups.rows, args.k}, right),
                     .groups = args.groups,
                     .rows = static_cast<int>(args.n),
                     .columns = static_cast<int>(args.k),
                     .out = args.out,
                     .gathered = of_right ? Gathered{right, args.right, static_cast<int>(args.k)}
                                          : Gathered{left, args.left, static_cast<int>(args.n)}};
  if (mapper.status() != cudaSuccess) return mapper.status();
  if (of_right) return run<Form::kOuter, Gathers::kB>(gemm, args.dtype, queue);
  return left.numbers != nullptr ? run<Form::kOuter, Gathers::kA>(gemm, args.dtype, queue)
                                 : run<Form::kOuter>(gemm, args.dtype, queue);
}

}  // namespace ltmatmul::kernels::hopper
