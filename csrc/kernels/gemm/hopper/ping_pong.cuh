// A persistent GEMM whose epilogue runs under the next tile's products.
//
// A block has three warpgroups. In the first, one thread loads operands into a ring of stages, and
// another moves the epilogue's boxes through a ring of slots. The other two take tiles in turn: one
// multiplies while the other finishes its tile, a chunk to a slot. The blocks of a cluster have
// tiles above each other, and each loads a part of b for all.
//
// Every element is summed along k in one order, whatever the tile's place or width.
//
// A `Work` says what is computed. It has
//   Element, kColumns, kOutputs      the type, a tile's width, and the outputs that this gives
//   kRowsAlongN                      how b is stored
//   kChunks, kSlotBytes              a tile's pieces, and the room that one needs
//   a                                the tensor map of the left operand
//   load_b(target, filled, tile, k, part, blocks)   one of kParts of a stage's b
//   start(sums, tile)                the sums' first values
//   fetch(slot, filled, tile, chunk) readies a slot, and arrives at `filled`
//   finish(slot, rounded, tile, chunk, hand_over)   turns the rounded sums into a slot's boxes,
//                                    and then calls hand_over()
//   store(slot, tile, chunk)
// Only `Tiles` knows where tiles lie, and only the work how they map to memory.
#pragma once

#include "kernels/gemm/hopper/tma.cuh"
#include "kernels/gemm/hopper/wgmma.cuh"
#include "kernels/launch.cuh"

namespace ltmatmul::kernels::hopper {

inline constexpr int kHalves = 2;  // of a tile's rows
inline constexpr int kTileRows = kHalves * kProductRows;
inline constexpr int kStageDepth = kPanelWidth;
inline constexpr int kParts = 2;
inline constexpr int kBytesOfA = kTileRows * kPanelRowBytes;

template <typename Work>
inline constexpr int kStageBytes = kBytesOfA + Work::kColumns * kPanelRowBytes;

// The order of the clusters' tiles: down a band of rows, whose part of `a` stays in L2, then
// across. Every other band runs backwards, and so starts on the part of b that is still there.
//
// A tile that would cross an edge moves back inside, and computes some of its neighbour's bits
// again.
struct Tiles {
  int rows, columns;  // counted in tiles; a row is a whole cluster's
  int band;
  int cluster;
  int width;  // of a tile
  Corner last;

  [[nodiscard]] __device__ int count() const { return rows * columns; }
  [[nodiscard]] __device__ int rank() const { return static_cast<int>(blockIdx.x) % cluster; }
  [[nodiscard]] __device__ int first() const { return static_cast<int>(blockIdx.x) / cluster; }
  [[nodiscard]] __device__ int stride() const { return static_cast<int>(gridDim.x) / cluster; }

  [[nodiscard]] __device__ Corner at(int index) const {
    const int bands_before = index / (band * columns);
    const int within = index % (band * columns);
    const int height = min(band, rows - bands_before * band);
    const int column = within / height;
    const int row = (bands_before * band + within % height) * cluster + rank();
    return {min(row * kTileRows, last.row),
            min((bands_before % 2 == 0 ? column : columns - 1 - column) * width, last.column)};
  }
};

template <typename Work>
struct PingPong {
  Work work;
  Tiles tiles;
  int steps;  // along k
  int stages, slots;
};

struct PingPongBarriers {
  Ring stages, slots;
  Barrier may_multiply[2], may_finish[2];  // for each of the two warpgroups
};
static_assert(sizeof(PingPongBarriers) <= kBufferAlignment);

template <typename Work>
class PingPongBlock {
 public:
  __device__ PingPongBlock(const PingPong<Work>& gemm, void* shared)
      : gemm_(gemm),
        barriers_(*static_cast<PingPongBarriers*>(shared)),
        buffers_(shared_address(shared) + kBufferAlignment) {}

  __device__ void run() {
    const int warp = warp_index();
    if (threadIdx.x == 0) init();
    sync_cluster();
    await_previous_kernel();
    if (warp < kGroupWarps) {
      keep_few_registers();
      if (warp == 0 && is_elected()) load_operands();
      if (warp == 1 && is_elected()) move_chunks();
    } else {
      take_many_registers();
      compute(warp / kGroupWarps - 1);
    }
  }

 private:
  using T = typename Work::Element;
  using Sums = float[kHalves][Work::kColumns / 2];
  using Rounded = uint32_t[kHalves][Work::kColumns / 4];

  [[nodiscard]] __device__ uint32_t stage_at(int index) const {
    return buffers_ + index * kStageBytes<Work>;
  }

  [[nodiscard]] __device__ uint32_t slot_at(int index) const {
    return stage_at(gemm_.stages) + index * Work::kSlotBytes;
  }

  __device__ void init() {
    prefetch_map(gemm_.work.a);
    barriers_.stages.init(gemm_.stages, kGroupWarps * gemm_.tiles.cluster);
    barriers_.slots.init(gemm_.slots, kGroupWarps);
    for (const Barrier& turn : barriers_.may_multiply) turn.init(kGroupWarps);
    for (const Barrier& turn : barriers_.may_finish) turn.init(kGroupWarps);
    Barrier::publish();
  }

  __device__ void load_operands() {
    const Tiles& tiles = gemm_.tiles;
    const int rank = tiles.rank();
    const uint16_t blocks = tiles.cluster == 1 ? 0 : 0b11;
    Cursor stage{gemm_.stages};
    for (int index = tiles.first(); index < tiles.count(); index += tiles.stride()) {
      const Corner tile = tiles.at(index);
#pragma unroll 1
      for (int step = 0; step < gemm_.steps; ++step, stage.advance()) {
        barriers_.stages.await_free(stage);
        Barrier& filled = barriers_.stages.filled[stage.index];
        const uint32_t target = stage_at(stage.index);
        const int k = step * kStageDepth;
        filled.arrive_expecting(kStageBytes<Work>);
        load_box(target, gemm_.work.a, {tile.row, k}, filled);
#pragma unroll 1
        for (int part = rank; part < kParts; part += tiles.cluster)
          gemm_.work.load_b(target + kBytesOfA, filled, tile, k, part, blocks);
      }
    }
    // The block must outlive the other's arrivals at its barriers.
    for (int i = 0; i < gemm_.stages; ++i, stage.advance()) barriers_.stages.await_free(stage);
  }

  // Walks through the chunks of the block's tiles.
  struct Chunks {
    const Tiles& tiles;
    Cursor slot;
    int index = tiles.first();
    int chunk = 0;
    Corner tile = tiles.at(index);  // no cluster is without a tile

    [[nodiscard]] __device__ bool remain() const { return index < tiles.count(); }

    __device__ void advance() {
      slot.advance();
      if (++chunk < Work::kChunks) return;
      chunk = 0;
      index += tiles.stride();
      if (remain()) tile = tiles.at(index);
    }
  };

  __device__ void move_chunks() {
    Chunks fetched{gemm_.tiles, {gemm_.slots}};
    const auto fetch = [&] {
      if (!fetched.remain()) return;
      const int slot = fetched.slot.index;
      gemm_.work.fetch(slot_at(slot), barriers_.slots.filled[slot], fetched.tile, fetched.chunk);
      fetched.advance();
    };
    // With slots to spare, one store is still reading its slot while the next starts.
    const bool overlap = gemm_.slots >= 4;
#pragma unroll 1
    for (int i = overlap ? 1 : 0; i < gemm_.slots; ++i) fetch();
    for (Chunks stored{gemm_.tiles, {gemm_.slots}}; stored.remain(); stored.advance()) {
      barriers_.slots.await_used(stored.slot);
      gemm_.work.store(slot_at(stored.slot.index), stored.tile, stored.chunk);
      overlap ? await_stores_read<1>() : await_stores_read<0>();
      fetch();
    }
    await_stores_written();
  }

  __device__ void release(int stage) {
    if (lane_index() < gemm_.tiles.cluster)
      barriers_.stages.used[stage].arrive_in_block(lane_index());
  }

  __device__ void multiply_stage(Sums& sums, uint32_t stage) {
    constexpr int kStepOfA = kProductDepth * sizeof(T);
    constexpr int kStepOfB = Work::kRowsAlongN ? kProductDepth * kPanelRowBytes : kStepOfA;
    const uint64_t a = operand_at(stage);
    const uint64_t b = Work::kRowsAlongN
                           ? operand_at(stage + kBytesOfA, kStageDepth * kPanelRowBytes)
                           : operand_at(stage + kBytesOfA);
    begin_products();
#pragma unroll
    for (int i = 0; i < kStageDepth / kProductDepth; ++i) {
#pragma unroll
      for (int half = 0; half < kHalves; ++half) {
        multiply_add<T, Work::kRowsAlongN>(
            sums[half], operand_after(a, half * kBytesOfA / kHalves + i * kStepOfA),
            operand_after(b, i * kStepOfB));
      }
    }
    commit_products();
  }

  __device__ void multiply(Sums& sums, Cursor& stage, Barrier& next_turn) {
    for (auto& half : sums) pin(half);
    int previous = 0;
    // A path around the loop would make ptxas move sums, and then wait after every product.
    __builtin_assume(gemm_.steps > 0);
#pragma unroll 1
    for (int step = 0; step < gemm_.steps; ++step, stage.advance()) {
      barriers_.stages.await_filled(stage);
      multiply_stage(sums, stage_at(stage.index));
      await_products<1>();
      if (step > 0) release(previous);
      previous = stage.index;
    }
    next_turn.arrive_as_warp();
    await_products<0>();
    for (auto& half : sums) pin(half);
    release(previous);
  }

  __device__ void finish(const Rounded& rounded, Corner tile, Cursor& slot) {
    // Unrolled, this would hold a copy of each activation for each chunk.
#pragma unroll 1
    for (int chunk = 0; chunk < Work::kChunks; ++chunk, slot.advance()) {
      barriers_.slots.await_filled(slot);
      gemm_.work.finish(slot_at(slot.index), rounded, tile, chunk, [&] {
        publish_box();
        barriers_.slots.used[slot.index].arrive_as_warp();
      });
    }
  }

  // The turns also keep each warpgroup within one lap of both rings.
  __device__ void compute(int group) {
    const Tiles& tiles = gemm_.tiles;
    Cursor stage{gemm_.stages};
    Cursor slot{gemm_.slots};
    const auto skip_tile = [&] {
      stage.skip(gemm_.steps);
      slot.skip(Work::kChunks);
    };
    if (group == 1) skip_tile();
    uint32_t turn = group == 0 ? 1 : 0;
    for (int index = tiles.first() + group * tiles.stride(); index < tiles.count();
         index += 2 * tiles.stride(), turn ^= 1U) {
      Sums sums;
      const Corner tile = tiles.at(index);
      gemm_.work.start(sums, tile);
      barriers_.may_multiply[group].wait(turn);
      multiply(sums, stage, barriers_.may_multiply[1 - group]);

      // Rounding first frees half the registers, and gives the values of a GEMM and then a kernel.
      Rounded rounded;
#pragma unroll
      for (int i = 0; i < kHalves * Work::kColumns / 4; ++i) {
        const int pair = i / kHalves;
        rounded[i % kHalves][pair] =
            pack<T>(sums[i % kHalves][2 * pair], sums[i % kHalves][2 * pair + 1]);
      }
      for (auto& half : rounded) pin(half);
      barriers_.may_finish[group].wait(turn);
      finish(rounded, tile, slot);
      barriers_.may_finish[1 - group].arrive_as_warp();
      skip_tile();
    }
  }

  const PingPong<Work>& gemm_;
  PingPongBarriers& barriers_;
  uint32_t buffers_;
};

template <typename Work>
__global__ void __launch_bounds__(3 * kGroupThreads, 1)
    ping_pong_kernel(const __grid_constant__ PingPong<Work> gemm) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  PingPongBlock<Work>(gemm, dynamic_shared()).run();
#endif
}

// `cluster` is 1 or 2, and changes no bit of the result.
template <typename Work>
cudaError_t launch_ping_pong(const Work& work, Shape out, int64_t k, int cluster,
                             const Queue& queue) {
  constexpr int kStages = 5;  // the slots get the rest of shared memory
  constexpr int kBand = 8;
  const auto narrow = [](int64_t value) { return static_cast<int>(std::max<int64_t>(value, 0)); };
  const int rows = narrow(ceil_div(ceil_div(out.rows, kTileRows), cluster));
  const Tiles tiles{rows,
                    narrow(ceil_div(out.columns, Work::kOutputs)),
                    std::min(kBand, rows),
                    cluster,
                    Work::kOutputs,
                    {narrow(out.rows - kTileRows), narrow(out.columns - Work::kOutputs)}};
  const int stage_bytes = kStages * kStageBytes<Work>;
  const int slots =
      std::min((kMostBufferBytes - stage_bytes) / Work::kSlotBytes, int{Ring::kMostBuffers});
  const int steps = narrow(ceil_div(k, kStageDepth));
  const PingPong<Work> gemm{work, tiles, steps, kStages, slots};
  const int64_t clusters =
      std::min(tiles.rows * tiles.columns, std::max(1, queue.multiprocessors / cluster));
  return launch_clusters(
      reinterpret_cast<const void*>(ping_pong_kernel<Work>),
      {clusters * cluster, cluster, 3 * kGroupThreads, stage_bytes + slots * Work::kSlotBytes},
      queue, &gemm);
}

}  // namespace ltmatmul::kernels::hopper
