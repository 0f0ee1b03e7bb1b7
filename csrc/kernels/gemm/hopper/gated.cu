#include "kernels/gemm/hopper/chunks.cuh"
#include "kernels/gemm/hopper/gated.h"
#include "kernels/pointwise/functors.cuh"

namespace ltmatmul::kernels::hopper {
namespace {

constexpr int kWideTile = 192;
constexpr int kNarrowTile = 128;

template <int kCount>
__device__ void clear(float (&sums)[kHalves][kCount]) {
#pragma unroll
  for (int i = 0; i < kHalves * kCount; ++i) sums[i % kHalves][i / kHalves] = 0;
}

// With up, the left half of a tile is the gate's, and the right half the same columns of up. A
// thread therefore holds both factors of its outputs.
template <typename T, int kFactors, int kTileColumns, int kWidth>
struct Forward {
  using Element = T;
  static constexpr bool kHasUp = kFactors == 2;
  static constexpr int kColumns = kTileColumns;
  static constexpr int kOutputs = kColumns / kFactors;
  using Chunk = Chunking<kOutputs, kWidth>;
  static constexpr bool kRowsAlongN = false;
  static constexpr int kChunks = Chunk::kChunks;
  static constexpr int kSlotBytes = (1 + kFactors) * Chunk::kBoxBytes;
  static constexpr int kPartColumns = kColumns / kParts;

  CUtensorMap a, weights[kParts], hidden, kept[kParts];
  const T* biases[kParts];
  int columns;
  Activation activation;
  bool keeps;

  static cudaError_t run(const GatedForward& args, int cluster, const Queue& queue) {
    const Shape out{args.extent.rows, args.extent.columns};
    const Shape weight{out.columns, args.k};
    Mapper mapper;
    const Forward work{
        mapper.map(args.input, {out.rows, args.k}, {kTileRows, kStageDepth}),
        {mapper.map(args.gate_weight, weight, {kPartColumns, kStageDepth}),
         mapper.map(args.up_weight, weight, {kPartColumns, kStageDepth})},
        mapper.map(args.hidden, out, Chunk::kBox),
        {mapper.map(args.gate, out, Chunk::kBox), mapper.map(args.up, out, Chunk::kBox)},
        {static_cast<const T*>(args.gate_bias), static_cast<const T*>(args.up_bias)},
        static_cast<int>(out.columns),
        args.activation,
        args.gate.data != nullptr};
    if (mapper.status() != cudaSuccess) return mapper.status();
    return launch_ping_pong(work, out, args.k, cluster, queue);
  }

  __device__ void load_b(uint32_t target, const Barrier& filled, Corner tile, int k, int part,
                         uint16_t blocks) const {
    load_box_for(blocks, target + part * kPartColumns * kPanelRowBytes, weights[kHasUp ? part : 0],
                 {tile.column + (kHasUp ? 0 : part * kPartColumns), k}, filled);
  }

  // Starting from the bias hides its loads in the wait for the turn.
  __device__ void start(float (&sums)[kHalves][kColumns / 2], Corner tile) const {
    if (biases[0] == nullptr && biases[1] == nullptr) {
      clear(sums);
      return;
    }
    const int first = tile.column + lane_index() % 4 * 2;
#pragma unroll
    for (int i = 0; i < kColumns / 8; ++i) {
      const T* bias = biases[i / (kOutputs / 8)];
      const int column = first + i % (kOutputs / 8) * 8;
      const bool present = bias != nullptr && column < columns;
      const float2 pair =
          unpack<T>(present ? *reinterpret_cast<const uint32_t*>(bias + column) : 0);
#pragma unroll
      for (int j = 0; j < 4 * kHalves; ++j)
        sums[j / 4][4 * i + j % 4] = j % 2 == 0 ? pair.x : pair.y;
    }
  }

  __device__ void fetch(uint32_t /*slot*/, Barrier& filled, Corner /*tile*/, int /*chunk*/) const {
    filled.arrive();
  }

  __device__ void finish(uint32_t slot, const uint32_t (&rounded)[kHalves][kColumns / 4],
                         Corner /*tile*/, int chunk, auto hand_over) const {
    typename Chunk::Pairs gate, up, product;
    Chunk::template select<0>(gate, rounded, chunk);
    if constexpr (kHasUp) Chunk::template select<kOutputs>(up, rounded, chunk);
    if (keeps) {
      Chunk::write(slot + Chunk::kBoxBytes, gate);
      if constexpr (kHasUp) Chunk::write(slot + 2 * Chunk::kBoxBytes, up);
    }
    with_activation<T>(activation, [&]<typename F>() {
#pragma unroll
      for (int i = 0; i < Chunk::kPairs; ++i) {
        const float2 x = unpack<T>(gate[i]);
        const float2 factor = kHasUp ? unpack<T>(up[i]) : float2{1, 1};
        product[i] = pack<T>(F::value(x.x) * factor.x, F::value(x.y) * factor.y);
      }
    });
    Chunk::write(slot, product);
    hand_over();
  }

  __device__ void store(uint32_t slot, Corner tile, int chunk) const {
    const Corner at = Chunk::corner(tile, chunk);
    store_box(hidden, at, slot);
    if (!keeps) return;
    store_box(kept[0], at, slot + Chunk::kBoxBytes);
    if constexpr (kHasUp) store_box(kept[1], at, slot + 2 * Chunk::kBoxBytes);
  }
};

// A slot receives gate and up, and their gradients take their places.
template <typename T, int kFactors, int kTileColumns, int kWidth>
struct Backward {
  using Element = T;
  static constexpr bool kHasUp = kFactors == 2;
  static constexpr int kColumns = kTileColumns;
  static constexpr int kOutputs = kColumns;
  using Chunk = Chunking<kOutputs, kWidth>;
  static constexpr bool kRowsAlongN = true;
  static constexpr int kChunks = Chunk::kChunks;
  static constexpr int kSlotBytes = kFactors * Chunk::kBoxBytes;
  static constexpr int kPartDepth = kStageDepth / kParts;

  CUtensorMap a, weight, kept[2], grads[2];
  Activation activation;
  float* partial_sums;
  int rows, columns;

  static cudaError_t run(const GatedBackward& args, int cluster, const Queue& queue) {
    const Shape out{args.extent.rows, args.extent.columns};
    Mapper mapper;
    const auto boxed = [&](const Rows& matrix) { return mapper.map(matrix, out, Chunk::kBox); };
    const Backward work{
        mapper.map(args.grad, {out.rows, args.k}, {kTileRows, kStageDepth}),
        mapper.map(args.down_weight, {args.k, out.columns}, {kPartDepth, kPanelWidth}),
        {boxed(args.gate), boxed(args.up)},
        {boxed(args.grad_gate), boxed(args.grad_up)},
        args.activation,
        args.partial_sums,
        static_cast<int>(out.rows),
        static_cast<int>(out.columns)};
    if (mapper.status() != cudaSuccess) return mapper.status();
    return launch_ping_pong(work, out, args.k, cluster, queue);
  }

  __device__ void load_b(uint32_t target, const Barrier& filled, Corner tile, int k, int part,
                         uint16_t blocks) const {
#pragma unroll
    for (int panel = 0; panel < kColumns / kPanelWidth; ++panel) {
      load_box_for(blocks, target + (panel * kStageDepth + part * kPartDepth) * kPanelRowBytes,
                   weight, {k + part * kPartDepth, tile.column + panel * kPanelWidth}, filled);
    }
  }

  __device__ void start(float (&sums)[kHalves][kColumns / 2], Corner /*tile*/) const {
    clear(sums);
  }

  __device__ void fetch(uint32_t slot, Barrier& filled, Corner tile, int chunk) const {
    const Corner at = Chunk::corner(tile, chunk);
    filled.arrive_expecting(kSlotBytes);
    load_box(slot, kept[0], at, filled);
    if constexpr (kHasUp) load_box(slot + Chunk::kBoxBytes, kept[1], at, filled);
  }

  __device__ void finish(uint32_t slot, const uint32_t (&rounded)[kHalves][kColumns / 4],
                         Corner tile, int chunk, auto hand_over) const {
    typename Chunk::Pairs grad, gate, up;
    float2 unrounded[Chunk::kPairs];
    Chunk::read(gate, slot);
    if constexpr (kHasUp) Chunk::read(up, slot + Chunk::kBoxBytes);
    Chunk::template select<0>(grad, rounded, chunk);
    with_activation<T>(activation, [&]<typename F>() {
#pragma unroll
      for (int i = 0; i < Chunk::kPairs; ++i) {
        const float2 g = unpack<T>(grad[i]);
        const float2 x = unpack<T>(gate[i]);
        const float2 factor = kHasUp ? unpack<T>(up[i]) : float2{1, 1};
        unrounded[i] = {F::backward(g.x * factor.x, x.x), F::backward(g.y * factor.y, x.y)};
        gate[i] = pack<T>(unrounded[i].x, unrounded[i].y);
        if constexpr (kHasUp) up[i] = pack<T>(g.x * F::value(x.x), g.y * F::value(x.y));
      }
    });
    Chunk::write(slot, gate);
    if constexpr (kHasUp) Chunk::write(slot + Chunk::kBoxBytes, up);
    hand_over();
    if (!kHasUp && partial_sums != nullptr) sum_columns(unrounded, tile, chunk);
  }

  // A warp's rows of the chunk are one slab. A tile that has moved back leaves out the rows of the
  // tile above. Tiles that overlap in other ways write the same bits to the same places.
  __device__ void sum_columns(const float2 (&values)[Chunk::kPairs], Corner tile, int chunk) const {
    const Corner at = Chunk::corner(tile, chunk);
    const int own_start = (tile.row + kTileRows - 1) & -kTileRows;
    const int first = at.row + static_cast<int>(threadIdx.x % kGroupThreads / 32) * kWarpRows;
    const auto counts = [&](int row) { return row >= own_start && row < rows; };
    const int row = first + lane_index() / 4;
    const auto [column, sums] = Chunk::sum_rows(values, counts(row), counts(row + 8));
    const int64_t slab = (own_start + first - tile.row) / kWarpRows;
    if (at.column + column < columns)
      *reinterpret_cast<float2*>(partial_sums + slab * columns + at.column + column) = sums;
  }

  __device__ void store(uint32_t slot, Corner tile, int chunk) const {
    const Corner at = Chunk::corner(tile, chunk);
    store_box(grads[0], at, slot);
    if constexpr (kHasUp) store_box(grads[1], at, slot + Chunk::kBoxBytes);
  }
};

// The wide tile leaves little room for slots, so its boxes are narrow where a slot has several.
template <template <typename, int, int, int> typename Work, typename T, int kFactors, typename Args>
cudaError_t run(const Args& args, const Tiling& tiling, const Queue& queue) {
  constexpr int kWidth = kFactors == 1 && std::is_same_v<Args, GatedBackward> ? 64 : 32;
  return tiling.columns == kWideTile
             ? Work<T, kFactors, kWideTile, kWidth>::run(args, tiling.cluster, queue)
             : Work<T, kFactors, kNarrowTile, 64>::run(args, tiling.cluster, queue);
}

template <template <typename, int, int, int> typename Work, typename Args>
cudaError_t run(Pass pass, bool has_up, const Args& args, const Queue& queue) {
  const Tiling tiling =
      tiling_for(pass, has_up, {args.extent.rows, args.extent.columns}, args.k, queue);
  const auto run_as = [&]<typename T>(T /*type*/) {
    return has_up ? run<Work, T, 2>(args, tiling, queue) : run<Work, T, 1>(args, tiling, queue);
  };
  return args.extent.dtype == Dtype::kHalf ? run_as(__half()) : run_as(__nv_bfloat16());
}

}  // namespace

// Fitted to an H100. The narrow tile and single blocks load more for each product. A gate's forward
// has the shortest epilogue. Longer epilogues of a wide tile are not all hidden under short sums.
Tiling tiling_for(Pass pass, bool has_up, Shape hidden, int64_t k, const Queue& queue) {
  constexpr double kMicrosecondsPerColumnAndTerm = 4.5e-5;
  const bool forward = pass == Pass::kForward;
  const bool pairs = forward && has_up;  // a tile holds a gate and an up for each unit
  const double epilogue = forward || !has_up ? 0.02 : 0.04;
  Tiling best{0, 0, std::numeric_limits<double>::infinity()};
  for (const int columns : {kWideTile, kNarrowTile}) {
    for (int cluster = hidden.rows > kTileRows ? 2 : 1; cluster > 0; --cluster) {
      const int64_t tiles = ceil_div(ceil_div(hidden.rows, kTileRows), cluster) *
                            ceil_div(hidden.columns, pairs ? columns / 2 : columns);
      const int64_t waves = ceil_div(tiles, std::max(1, queue.multiprocessors / cluster));
      const int64_t terms = k + (columns == kWideTile && !pairs ? 128 : 0);
      const double slowdown = (columns == kWideTile ? 1 : 1.1) * (cluster == 2 ? 1 : 1.12);
      const double products =
          static_cast<double>(waves * terms) * slowdown * kMicrosecondsPerColumnAndTerm;
      const double microseconds = columns * (products + epilogue);
      if (microseconds < best.microseconds) best = {columns, cluster, microseconds};
    }
  }
  return best;
}

cudaError_t gated_forward(const GatedForward& args, const Queue& queue) {
  return run<Forward>(Pass::kForward, args.up_weight.data != nullptr, args, queue);
}

int64_t slabs_of(int64_t rows) { return round_up(rows, kTileRows) / kWarpRows; }

cudaError_t gated_backward(const GatedBackward& args, const Queue& queue) {
  return run<Backward>(Pass::kBackward, args.up.data != nullptr, args, queue);
}

}  // namespace ltmatmul::kernels::hopper
