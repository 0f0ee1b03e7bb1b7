// A GEMM that widens FP8 weights to 16 bits on their way from shared memory to the tensor cores.
//
// Only the product's left operand can come from registers, so the weight is that one and tokens are
// the columns. A block has 128 rows of the weight, 64 for each of two warpgroups, and one more warp
// that loads. The blocks of a cluster split k, and add their sums in the order of their ranks.
#include "kernels/fp8/fp8.cuh"
#include "kernels/gemm/hopper/tma.cuh"
#include "kernels/gemm/hopper/wgmma.cuh"
#include "kernels/gemm/hopper/widening.h"
#include "kernels/launch.cuh"

namespace ltmatmul::kernels::hopper {
namespace {

constexpr int kWeightRows = 2 * kProductRows;
static_assert(kWeightRows == kScaleBlock, "a block meets one scale at a time");
constexpr int kMostSplits = 8;
constexpr int kMostTokens = 256;  // in a tile

// A stage has two boxes of the input: two panels of the same tokens, or one of each of two parts.
struct TileForm {
  int tokens;

  constexpr explicit TileForm(int tokens) : tokens(tokens) {}

  [[nodiscard]] constexpr int parts() const { return tokens > 128 ? 2 : 1; }
  [[nodiscard]] constexpr int depth() const { return 2 * kPanelWidth / parts(); }
  [[nodiscard]] constexpr int stage_bytes() const { return depth() * (2 * tokens + kWeightRows); }
  [[nodiscard]] constexpr int residents() const { return tokens <= 64 ? 2 : 1; }

  // The widest need more than an even share of registers, which only a whole warpgroup can give.
  [[nodiscard]] constexpr bool trades_registers() const { return tokens > 128; }
  [[nodiscard]] constexpr int threads() const {
    return 2 * kGroupThreads + (trades_registers() ? kGroupThreads : 32);
  }
};

struct Widening {
  CUtensorMap input, weight;
  Decode args;
  int token_tiles;
  int part_tokens;  // the tokens are shared evenly, and the last parts move back to end with them
  int splits, stages;
  int first_tile;  // of the weight
};

// Follows the stages.
struct Factors {
  float scale[kWeightRows], bias[kWeightRows];
};

template <typename T, int kTokens, bool kBlockScales>
class WideningBlock {
 public:
  __device__ WideningBlock(const Widening& gemm, uint8_t* shared)
      : gemm_(gemm),
        args_(gemm.args),
        ring_(*reinterpret_cast<Ring*>(shared)),
        buffers_(shared + kBufferAlignment),
        split_(static_cast<int>(blockIdx.x) % gemm.splits) {
    // Clusters that share weights run side by side, so the later ones find them in L2.
    const int cluster = static_cast<int>(blockIdx.x) / gemm.splits;
    first_part_ = cluster % gemm.token_tiles * kParts;
    first_row_ = (gemm.first_tile + cluster / gemm.token_tiles) * kWeightRows;
    const int steps = static_cast<int>(ceil_div(args_.k, kDepth));
    first_step_ = steps * split_ / gemm.splits;
    end_step_ = steps * (split_ + 1) / gemm.splits;
  }

  __device__ void run() {
    const int warp = warp_index();
    if (warp == kMultiplyingWarps && is_elected()) prepare();
    if (warp < kMultiplyingWarps) prefetch_weights();
    __syncthreads();
    await_previous_kernel();
    if (warp >= kMultiplyingWarps) {
      if constexpr (kTradesRegisters) keep_few_registers();
      if (warp == kMultiplyingWarps) {
        if (is_elected()) load_operands();
        __syncwarp();
        load_factors();
      }
      await_sums();
      await_readers();
    } else {
      if constexpr (kTradesRegisters) take_many_registers();
      float sums[kTokens / 2];
      multiply(sums, warp);
      // The sums take the stages' place, once both warpgroups have read them.
      asm volatile("bar.sync 1, %0;" ::"n"(32 * kMultiplyingWarps) : "memory");
      share(sums, warp);
      await_sums();
      write_out(warp);
      await_readers();
    }
  }

 private:
  static constexpr int kMultiplyingWarps = 2 * kGroupWarps;
  static constexpr int kPrefetchedDepth = 256;  // more would get in the previous kernel's way
  // A token's float32 sums. The padding puts a warp's writes in different banks.
  static constexpr int kSumsStride = kWeightRows + 4;
  static constexpr TileForm kForm{kTokens};
  static constexpr int kDepth = kForm.depth();
  static constexpr int kParts = kForm.parts();
  static constexpr bool kTradesRegisters = kForm.trades_registers();
  static constexpr int kStageBytes = kForm.stage_bytes();
  static constexpr int kPanelBytes = kTokens * kPanelRowBytes;
  static constexpr int kInputBytes = kDepth / kPanelWidth * kPanelBytes;
  static constexpr int kProducts = kDepth / kProductDepth / 2;  // in half a stage

  [[nodiscard]] __device__ uint8_t* stage_at(int index) const {
    return reinterpret_cast<uint8_t (*)[kStageBytes]>(buffers_)[index];
  }

  [[nodiscard]] __device__ Factors& factors() const {
    return *reinterpret_cast<Factors*>(stage_at(gemm_.stages));
  }

  [[nodiscard]] __device__ float* sums_of(int token) const {
    return reinterpret_cast<float (*)[kSumsStride]>(buffers_)[token];
  }

  __device__ void await_sums() const {
    if (gemm_.splits > 1) {
      sync_cluster();
    } else {
      asm volatile("barrier.sync 2;" ::: "memory");
    }
  }

  // The other blocks may still be reading this one's sums.
  __device__ void await_readers() const {
    if (gemm_.splits > 1) sync_cluster_unordered();
  }

  [[nodiscard]] __device__ int first_token_of(int part) const {
    return min((first_part_ + part) * gemm_.part_tokens,
               static_cast<int>(args_.extent.rows) - gemm_.part_tokens);
  }

  __device__ void prepare() {
    prefetch_map(gemm_.input);
    prefetch_map(gemm_.weight);
    ring_.init(gemm_.stages, kMultiplyingWarps);
    Barrier::publish();
  }

  // L2 is coherent, so this may run before the previous kernel has finished.
  __device__ void prefetch_weights() const {
    const int64_t row = first_row_ + threadIdx.x / 2;
    if (row >= args_.extent.columns) return;
    const int64_t end = min(args_.k, min(int64_t{end_step_} * kDepth,
                                         int64_t{first_step_} * kDepth + kPrefetchedDepth));
    const uint8_t* weights = static_cast<const uint8_t*>(args_.weight.data) + row * args_.weight.ld;
    for (int64_t k = int64_t{first_step_} * kDepth + int64_t{threadIdx.x % 2} * 32; k < end;
         k += 64)
      asm volatile("prefetch.global.L2 [%0];" ::"l"(weights + k));
  }

  __device__ void load_operands() {
    const int bytes = kWeightRows * kDepth + 2 * gemm_.part_tokens * kPanelRowBytes;
    Cursor stage{gemm_.stages};
#pragma unroll 1
    for (int step = first_step_; step < end_step_; ++step, stage.advance()) {
      ring_.await_free(stage);
      const Barrier& filled = ring_.filled[stage.index];
      const uint32_t target = shared_address(stage_at(stage.index));
      const int k = step * kDepth;
      filled.arrive_expecting(bytes);
      load_box(target + kInputBytes, gemm_.weight, {first_row_, k}, filled, Reuse::kUnlikely);
#pragma unroll
      for (int box = 0; box < 2; ++box) {
        const Corner at{first_token_of(box % kParts), k + box / kParts * kPanelWidth};
        load_box(target + box * kInputBytes / 2, gemm_.input, at, filled);
      }
    }
  }

  __device__ void load_factors() {
    const T* bias = static_cast<const T*>(args_.bias);
    float scales[kWeightRows / 32];
    T biases[kWeightRows / 32];
#pragma unroll
    for (int i = 0; i < kWeightRows / 32; ++i) {
      const int64_t row =
          min(int64_t{first_row_ + 32 * i + lane_index()}, args_.extent.columns - 1);
      scales[i] = kBlockScales ? 1 : scale_at(args_.scales, row, 0);
      biases[i] = bias == nullptr ? T{} : bias[row];
    }
#pragma unroll
    for (int i = 0; i < kWeightRows / 32; ++i) {
      factors().scale[32 * i + lane_index()] = scales[i];
      factors().bias[32 * i + lane_index()] = static_cast<float>(biases[i]);
    }
  }

  // A block's scale goes into the weights, which gives those of a dequantised copy.
  __device__ static uint32_t widen(uint16_t two_bytes, float scale) {
    const __half2 pair = pair_from_fp8(two_bytes, false);
    if constexpr (!kBlockScales && std::is_same_v<T, __half>) {
      return *reinterpret_cast<const uint32_t*>(&pair);
    } else {
      const float2 wide = __half22float2(pair);
      return kBlockScales ? pack<T>(wide.x * scale, wide.y * scale)
                          : __byte_perm(__float_as_uint(wide.x), __float_as_uint(wide.y), 0x7632);
    }
  }

  // `place` is that of the lane's first two weights in the stage's box.
  __device__ void multiply_half(float (&sums)[kTokens / 2], uint32_t (&weights)[kProducts][4],
                                const uint8_t* stage, uint32_t place, int half, float scale) {
#pragma unroll
    for (int i = 0; i < kProducts; ++i) {
      const uint8_t* bytes = stage + kInputBytes + (place ^ (half * kProducts + i) * kProductDepth);
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        const int offset = j % 2 * 8 * kDepth + j / 2 * 8;
        weights[i][j] = widen(*reinterpret_cast<const uint16_t*>(bytes + offset), scale);
      }
    }
    for (auto& fragment : weights) pin(fragment);
    const uint64_t input = operand_at(shared_address(stage));
    begin_products();
#pragma unroll
    for (int i = 0; i < kProducts; ++i) {
      const int k = (half * kProducts + i) * kProductDepth;
      multiply_add<T>(sums, weights[i],
                      operand_after(input, k / kPanelWidth * kPanelBytes + k % kPanelWidth * 2));
    }
    commit_products();
    await_products<1>();
  }

  // One half of a stage is widened while the other is multiplied.
  __device__ void multiply(float (&sums)[kTokens / 2], int warp) {
    const int lane = lane_index();
    const uint32_t place = swizzled<kDepth>((16 * warp + lane / 4) * kDepth + lane % 4 * 2);
    uint32_t weights[2][kProducts][4];
    float scales = 1;  // a lane for each of 32 steps
    Cursor stage{gemm_.stages};
    int previous = 0;
#pragma unroll
    for (int i = 0; i < kTokens / 2; ++i) sums[i] = 0;
    pin(sums);
#pragma unroll 1
    for (int done = 0; done < end_step_ - first_step_; ++done, stage.advance()) {
      if (kBlockScales && done % 32 == 0) {
        const int step = min(first_step_ + done + lane, end_step_ - 1);
        scales = scale_at(args_.scales, first_row_, int64_t{step} * kDepth);
      }
      const float scale = kBlockScales ? __shfl_sync(~0U, scales, done % 32) : 1;
      const uint8_t* buffer = stage_at(stage.index);
      ring_.await_filled(stage);
      multiply_half(sums, weights[0], buffer, place, 0, scale);
      if (done > 0) ring_.used[previous].arrive_as_warp();
      multiply_half(sums, weights[1], buffer, place, 1, scale);
      previous = stage.index;
    }
    await_products<0>();
    pin(sums);
  }

  __device__ void share(const float (&sums)[kTokens / 2], int warp) {
    float* first = &sums_of(lane_index() % 4 * 2)[16 * warp + lane_index() / 4];
#pragma unroll
    for (int i = 0; i < kTokens / 2; ++i)
      first[(i / 4 * 8 + i % 2) * kSumsStride + i / 2 % 2 * 8] = sums[i];
  }

  [[nodiscard]] __device__ float4 sum_of_splits(const float* own) const {
    if (gemm_.splits == 1) return *reinterpret_cast<const float4*>(own);
    float4 parts[kMostSplits] = {};
#pragma unroll
    for (int rank = 0; rank < kMostSplits; ++rank) {
      if (rank < gemm_.splits) parts[rank] = read_in_block(shared_address(own), rank);
    }
    float4 sum{};
#pragma unroll
    for (int rank = 0; rank < kMostSplits; ++rank) {
      const float4& part = parts[rank];
      sum = {sum.x + part.x, sum.y + part.y, sum.z + part.z, sum.w + part.w};
    }
    return sum;
  }

  // The cluster's warps take a token each, and a lane four of its outputs.
  __device__ void write_out(int warp) const {
    const int column = 4 * lane_index();
    const float4 scale = *reinterpret_cast<const float4*>(factors().scale + column);
    const float4 bias = *reinterpret_cast<const float4*>(factors().bias + column);
    const int64_t width = args_.extent.columns - first_row_ - column;
    const bool whole = width >= 4 && args_.out.ld % 4 == 0;
#pragma unroll 2
    for (int index = warp * gemm_.splits + split_; index < kParts * gemm_.part_tokens;
         index += kMultiplyingWarps * gemm_.splits) {
      const int part = index % kParts;
      const int token = first_token_of(part) + index / kParts;
      const float4 sum = sum_of_splits(sums_of(part * kTokens / kParts + index / kParts) + column);
      if (token < (first_part_ + part) * gemm_.part_tokens) continue;  // an earlier part has it
      const uint2 pairs{pack<T>(sum.x * scale.x + bias.x, sum.y * scale.y + bias.y),
                        pack<T>(sum.z * scale.z + bias.z, sum.w * scale.w + bias.w)};
      uint16_t* out =
          static_cast<uint16_t*>(args_.out.data) + token * args_.out.ld + first_row_ + column;
      if (whole) {
        *reinterpret_cast<uint2*>(out) = pairs;
        continue;
      }
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        if (i < width) out[i] = (i < 2 ? pairs.x : pairs.y) >> i % 2 * 16;
      }
    }
  }

  const Widening& gemm_;
  const Decode& args_;
  Ring& ring_;
  uint8_t* buffers_;
  int split_;
  int first_part_, first_row_, first_step_, end_step_;
};

template <typename T, int kTokens, bool kBlockScales>
__global__ void __launch_bounds__(TileForm(kTokens).threads(), TileForm(kTokens).residents())
    widening_kernel(const __grid_constant__ Widening gemm) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  WideningBlock<T, kTokens, kBlockScales>(gemm, dynamic_shared()).run();
#endif
}

template <typename T, bool kBlockScales>
auto kernel_for(TileForm form) {
  switch (form.tokens) {
    case 16:
      return widening_kernel<T, 16, kBlockScales>;
    case 32:
      return widening_kernel<T, 32, kBlockScales>;
    case 64:
      return widening_kernel<T, 64, kBlockScales>;
    case 128:
      return widening_kernel<T, 128, kBlockScales>;
    case 208:
      return widening_kernel<T, 208, kBlockScales>;
    default:
      return widening_kernel<T, 256, kBlockScales>;
  }
}

// The tiles of the weight that one launch takes.
struct Span {
  int64_t first, count;
};

struct Split {
  TileForm form;
  int splits, stages;
  double cost;
};

template <typename T>
cudaError_t run(const Decode& args, Span span, const Split& split, const Queue& queue) {
  const Extent& out = args.extent;
  const TileForm& form = split.form;
  const int64_t token_tiles = ceil_div(out.rows, form.tokens);
  const int64_t part_tokens = ceil_div(out.rows, token_tiles * form.parts());
  Mapper mapper;
  const Widening gemm{
      mapper.map(args.input, {out.rows, args.k}, {part_tokens, kPanelWidth}),
      mapper.map(args.weight, {out.columns, args.k}, {kWeightRows, form.depth()}, 1),
      args,
      static_cast<int>(token_tiles),
      static_cast<int>(part_tokens),
      split.splits,
      split.stages,
      static_cast<int>(span.first)};
  if (mapper.status() != cudaSuccess) return mapper.status();
  const auto kernel =
      args.has_block_scales() ? kernel_for<T, true>(form) : kernel_for<T, false>(form);
  return launch_clusters(reinterpret_cast<const void*>(kernel),
                         {token_tiles * span.count * split.splits, split.splits, form.threads(),
                          split.stages * form.stage_bytes() + static_cast<int>(sizeof(Factors))},
                         queue, &gemm);
}

// How many blocks each multiprocessor gets. Clusters of more than two do not fill the GPU's groups
// of multiprocessors.
int64_t load_of(int64_t tiles, int splits, const Queue& queue) {
  return ceil_div(tiles * splits, std::max(1, queue.multiprocessors * (splits > 2 ? 4 : 5) / 5));
}

constexpr double kCostOfLaunch = 8e4;  // about 2 microseconds, in the unit below

// Fitted to an H100, over the layers of models from 0.6 to 70 billion weights.
double cost_of(TileForm form, double depth, int64_t load) {
  const double block = (form.tokens + 128.0) * depth + 1500.0 * (form.tokens + 20);
  if (load == 1 || form.residents() == 1) return static_cast<double>(load) * block;
  // Two blocks side by side take less than twice as long as one.
  return static_cast<double>(ceil_div(load, 2)) * (form.tokens < 64 ? 1.85 : 1.55) * block;
}

// A tile that is half empty never wins, nor one so small that weights are widened many times.
bool suits(TileForm form, int64_t rows) {
  if (form.tokens > 16 && form.tokens >= 2 * rows) return false;
  return int64_t{form.tokens} * (form.tokens < 64 ? 2 : 4) >= std::min<int64_t>(rows, 512);
}

Split split_for(const Decode& args, int64_t weight_tiles, bool may_split, const Queue& queue) {
  const int64_t most_splits = may_split ? std::clamp<int64_t>(args.k / 256, 1, kMostSplits) : 1;
  Split best{TileForm(0), 0, 0, std::numeric_limits<double>::infinity()};
  for (const int tokens : {16, 32, 64, 128, 208, kMostTokens}) {
    const TileForm form(tokens);
    if (!suits(form, args.extent.rows)) continue;
    const int64_t tiles = ceil_div(args.extent.rows, tokens) * weight_tiles;
    for (int splits = 1; splits <= most_splits; ++splits) {
      const int64_t load = load_of(tiles, splits, queue);
      const double cost = cost_of(form, static_cast<double>(args.k) / splits, load);
      if (cost >= best.cost || (splits > 1 && load > form.residents())) continue;
      // With room for two, the blocks of clusters of three crowd on some multiprocessors.
      const int residents = splits == 3 && load == 1 ? 1 : form.residents();
      best = {form, splits,
              (kMostBufferBytes / residents - 2 * kBufferAlignment) / form.stage_bytes(), cost};
    }
  }
  return best;
}

// How many of the weight's tiles fill whole waves of the widest blocks.
int64_t tiles_in_whole_waves(const Decode& args, int64_t weight_tiles, const Queue& queue) {
  const int64_t token_tiles = ceil_div(args.extent.rows, kMostTokens);
  const int64_t waves = token_tiles * weight_tiles / queue.multiprocessors;
  return waves * queue.multiprocessors / token_tiles;
}

}  // namespace

// A last wave that would leave many multiprocessors idle gets a launch of its own, in which its
// blocks are smaller.
cudaError_t widening_gemm(const Decode& args, bool may_split, const Queue& queue) {
  const auto launch_span = [&](Span span, const Split& split) {
    return args.extent.dtype == Dtype::kHalf ? run<__half>(args, span, split, queue)
                                             : run<__nv_bfloat16>(args, span, split, queue);
  };
  const int64_t tiles = ceil_div(args.extent.columns, kWeightRows);
  const Split whole = split_for(args, tiles, may_split, queue);
  const int64_t head = tiles_in_whole_waves(args, tiles, queue);
  if (whole.form.residents() == 1 && head > 0 && head < tiles) {
    const Split first = split_for(args, head, may_split, queue);
    const Split last = split_for(args, tiles - head, may_split, queue);
    if (first.cost + last.cost + kCostOfLaunch < whole.cost) {
      const cudaError_t status = launch_span({0, head}, first);
      return status == cudaSuccess ? launch_span({head, tiles - head}, last) : status;
    }
  }
  return launch_span({0, tiles}, whole);
}

}  // namespace ltmatmul::kernels::hopper
