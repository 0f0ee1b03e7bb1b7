// Chooses the widening GEMM's tiles and splits, and launches it.
#include "kernels/gemm/hopper/widening.h"
#include "kernels/gemm/hopper/widening_block.cuh"

namespace ltmatmul::kernels::hopper {
namespace {

template <typename T, int kTokens, Weights kWeights>
__global__ void __launch_bounds__(TileForm(kTokens).threads(), TileForm(kTokens).residents())
    widening_kernel(const __grid_constant__ Widening gemm) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  WideningBlock<T, kTokens, kWeights>(gemm, dynamic_shared()).run();
#endif
}

template <typename T, Weights kWeights>
auto kernel_for(TileForm form) {
  switch (form.tokens) {
    case 16:
      return widening_kernel<T, 16, kWeights>;
    case 32:
      return widening_kernel<T, 32, kWeights>;
    case 64:
      return widening_kernel<T, 64, kWeights>;
    case 128:
      return widening_kernel<T, 128, kWeights>;
    case 208:
      return widening_kernel<T, 208, kWeights>;
    default:
      return widening_kernel<T, 256, kWeights>;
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
      args.transposed
          ? mapper.map(args.weight, {args.k, out.columns}, {form.depth(), kWeightRows}, 1)
          : mapper.map(args.weight, {out.columns, args.k}, {kWeightRows, form.depth()}, 1),
      args,
      static_cast<int>(token_tiles),
      static_cast<int>(part_tokens),
      split.splits,
      split.stages,
      static_cast<int>(span.first)};
  if (mapper.status() != cudaSuccess) return mapper.status();
  auto kernel = args.has_block_scales() ? kernel_for<T, Weights::kBlockScales>(form)
                                        : kernel_for<T, Weights::kRowScales>(form);
  if (args.transposed) kernel = kernel_for<T, Weights::kTransposed>(form);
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
