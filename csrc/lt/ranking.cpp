// The preferences for speed were measured on an H100 with cuBLASLt 13.1.
#include "lt/ranking.h"

#include <algorithm>
#include <array>

#include "common/rounding.h"

namespace ltmatmul::lt {
namespace {

constexpr int64_t kOuterProductFamily = 12;
constexpr int64_t kAmpereFamily = 23;
constexpr int64_t kDgeluFamily = 39;

// In the Hopper family, this bit of the custom option puts both warp groups on one tile. Without
// it they take turns, so that one's epilogue runs beside the other's products.
constexpr int64_t kCooperative = 4;

constexpr int64_t kElementsInL2 = 25 << 20;  // of 16 bits

// Up to so many tokens, a GEMM's time goes to reading its weight. Beyond this K a split may pay.
constexpr int64_t kFewTokens = 64;
constexpr int64_t kLongK = 6144;

bool is_measured(const Problem& problem) {
  return problem.measured_gpu != 0 && element_bytes(problem.a.type) == 2;
}

bool may_split_by_tokens(const Problem& problem) {
  return is_measured(problem) && problem.tokens == Tokens::kN && problem.batch == 1 &&
         problem.batch_invariant == 0 && problem.reduction_mask != CUBLASLT_REDUCTION_SCHEME_NONE;
}

// Whether the sum is so long, and the outputs so few, that the heuristic may split it. How it does
// varies inside a bucket, and the edge's split can take almost twice the time at another count.
// On more than a few tokens, no drawn layer outside these limits was split.
bool has_long_sum(const Problem& problem) {
  return may_split_by_tokens(problem) && problem.k >= std::max<int64_t>(3072, 2 * problem.m) &&
         problem.m * problem.n <= std::min<int64_t>(96 * problem.k, 1 << 21);
}

// On a few tokens it splits wider layers too. With a bias, the unsplit kernels that it offers for a
// small workspace are up to a fifth faster.
bool has_costly_split(const Problem& problem) {
  return may_split_by_tokens(problem) && info(problem.epilogue).adds_bias() &&
         problem.n <= kFewTokens && problem.k > kLongK;
}

// For a width that is no multiple of 8. The best of those kernels differs from count to count, and
// no two are known to give the same bits, so the problem could never move from its bucket's.
bool has_older_kernels(const Problem& problem) {
  const int64_t other_width = problem.tokens == Tokens::kK ? problem.n : problem.k;
  return is_measured(problem) && (problem.m | other_width) % 8 != 0;
}

bool is_fast_choice(const Problem& problem, const Config& config) {
  const bool fills_gpu_often = problem.m * problem.n >= int64_t{1} << 23;
  if (problem.k == 1) return config.id == kOuterProductFamily;
  if (config.id == kDgeluFamily) {
    // The heuristic favours clusters of 8 or 16 blocks, which leave multiprocessors idle.
    return fills_gpu_often && !config.splits_k() &&
           (config.cluster == CUBLASLT_CLUSTER_SHAPE_2x1x1 ||
            config.cluster == CUBLASLT_CLUSTER_SHAPE_1x2x1);
  }
  const EpilogueInfo& epilogue = info(problem.epilogue);
  if (config.id != kHopperFamily || epilogue.aux != Aux::kWritten || !fills_gpu_often ||
      (config.custom & kCooperative) != 0) {
    return false;
  }
  if (epilogue.has_mask()) return config.tile == CUBLASLT_MATMUL_TILE_128x128;
  return problem.k <= 1280 && config.tile == CUBLASLT_MATMUL_TILE_96x128;
}

// PyTorch allows this by default, but seldom meets it; a bucket's algorithm might where PyTorch's
// does not, and would then be less accurate.
bool rounds_partial_sums(const Problem& problem, const Config& config) {
  return config.splits_k() && element_bytes(problem.d.type) < 4 &&
         config.reduction != CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE;
}

// For a few tokens, splitting K to occupy all multiprocessors costs more in its second kernel than
// it gains: a quarter of them, in clusters of four, already draw the full memory bandwidth.
std::optional<Config> unsplit(const Problem& problem, Config config) {
  // Over a long K, the H200's faster memory does repay the split.
  const bool long_k = problem.k > kLongK && problem.batch_invariant == 0;
  if (problem.n > kFewTokens || problem.m < 2048 || config.splits > 4 || long_k)
    return std::nullopt;
  config.splits = 1;
  config.reduction = CUBLASLT_REDUCTION_SCHEME_NONE;
  config.cluster = CUBLASLT_CLUSTER_SHAPE_4x1x1;
  return config;
}

// For a tall, narrow layer the heuristic offers a stage deeper than K, half of which is zeros.
std::optional<Config> shallower(const Problem& problem, Config config) {
  if (problem.k > 32 || config.stages != CUBLASLT_MATMUL_STAGES_64x1) return std::nullopt;
  config.stages = CUBLASLT_MATMUL_STAGES_32x1;
  return config;
}

// The heuristic likes large cooperative tiles, during whose epilogue the tensor cores idle. Over
// several waves, tiles that take turns are up to a quarter faster, most of all for a short K.
std::optional<Config> taking_turns(const Problem& problem, Config config) {
  struct Tile {
    cublasLtMatmulTile_t id;
    int64_t width;  // the height is 128
    double slowdown;
    int64_t fewest_waves;
  };
  constexpr std::array<Tile, 3> kTiles{{{CUBLASLT_MATMUL_TILE_128x128, 128, 1.05, 9},
                                        {CUBLASLT_MATMUL_TILE_128x160, 160, 1, 4},
                                        {CUBLASLT_MATMUL_TILE_128x176, 176, 1, 4}}};
  const int64_t clusters = std::max<int64_t>(1, problem.multiprocessors / 2);  // of two tiles
  const auto waves_of = [&](int64_t width) {
    return ceil_div(ceil_div(problem.m, 256) * ceil_div(problem.n, width), clusters);
  };
  const auto filled = [&](int64_t width) {
    return static_cast<double>(problem.m * problem.n) /
           static_cast<double>(waves_of(width) * clusters * 256 * width);
  };
  // Their epilogue takes cooperative tiles about as long as this much of K.
  const double hidden = info(problem.epilogue).function == Function::kGeluTanh ? 200 : 100;

  double best = 0.985;  // the heuristic's own tiles waste about this little, or less if they fit
  if (config.tile == CUBLASLT_MATMUL_TILE_128x256 || config.tile == CUBLASLT_MATMUL_TILE_256x128)
    best = std::max(best, filled(256));
  std::optional<Config> proposal;
  for (const Tile& tile : kTiles) {
    if (tile.width == 176 && problem.op_a != CUBLAS_OP_N) continue;  // there is no such kernel
    if (tile.width == 128 && problem.m * problem.k > kElementsInL2) continue;  // it loses there
    const int64_t waves = waves_of(tile.width);
    const double gain = hidden / static_cast<double>(std::max<int64_t>(problem.k, 512)) *
                        (1 - 1 / static_cast<double>(waves));
    const double speed = filled(tile.width) * (1 + gain) / tile.slowdown;
    if (waves < tile.fewest_waves || speed <= best) continue;
    best = speed;
    config.tile = tile.id;
    config.custom = 1;
    config.cluster = CUBLASLT_CLUSTER_SHAPE_2x1x1;
    proposal = config;
  }
  return proposal;
}

}  // namespace

std::optional<Config> propose(const Problem& problem, const Config& first_choice) {
  const EpilogueInfo& epilogue = info(problem.epilogue);
  if (!is_measured(problem) || problem.batch != 1) return std::nullopt;
  if (first_choice.id == kAmpereFamily) return shallower(problem, first_choice);
  if (first_choice.id != kHopperFamily) return std::nullopt;
  if (first_choice.splits_k()) return unsplit(problem, first_choice);
  // Below this K the GEMM is bound by writing its output, whatever the tile.
  if (epilogue.aux != Aux::kUnused || problem.k < 256) return std::nullopt;
  // Over a long K there is little epilogue to hide, and our tiles can lose as much as they gain.
  if (problem.tokens == Tokens::kN && problem.k > kLongK) return std::nullopt;
  // The library clears a counter before such a kernel, which costs a small GEMM more than it gains.
  if (problem.m * problem.n < (problem.multiprocessors << 26) / problem.k) return std::nullopt;
  return taking_turns(problem, first_choice);
}

bool has_own_query(const Problem& problem) {
  return has_long_sum(problem) || has_costly_split(problem) || has_older_kernels(problem);
}

// With a bias, the heuristic mostly chooses better from a small workspace. The exception is the
// older kernels' splits, which a small output needs in order to fill the GPU.
int64_t useful_workspace(const Problem& problem) {
  const bool may_split =
      has_long_sum(problem) || (problem.k >= 512 && problem.m * problem.n <= 1 << 18);
  const bool limited = is_measured(problem) && info(problem.epilogue).adds_bias() &&
                       !(has_older_kernels(problem) && may_split);
  return limited ? std::min<int64_t>(problem.workspace_limit, 1 << 20) : problem.workspace_limit;
}

std::optional<Config> with_wide_partial_sums(const Problem& problem, Config config) {
  if (!has_older_kernels(problem) || !rounds_partial_sums(problem, config)) return std::nullopt;
  config.reduction = CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE;
  return config;
}

void rank(const Problem& problem, std::vector<Algorithm>& algorithms) {
  const auto place = [&](const Algorithm& algorithm) {
    if (rounds_partial_sums(problem, algorithm.config)) return 2;
    return is_measured(problem) && is_fast_choice(problem, algorithm.config) ? 0 : 1;
  };
  std::ranges::stable_sort(
      algorithms, [&](const Algorithm& a, const Algorithm& b) { return place(a) < place(b); });
}

}  // namespace ltmatmul::lt
