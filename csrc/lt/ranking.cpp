// The preferences for speed were measured on an H100 with cuBLASLt 13.1.
#include "lt/ranking.h"

#include <algorithm>

namespace ltmatmul::lt {
namespace {

constexpr int64_t kOuterProductFamily = 12;
constexpr int64_t kDgeluFamily = 39;

// In the Hopper family, this bit of the custom option puts both warp groups on one tile. Without
// it they take turns, so that one's epilogue runs beside the other's products.
constexpr int64_t kCooperative = 4;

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
  return problem.k < 1024 && config.tile == CUBLASLT_MATMUL_TILE_96x128;
}

// PyTorch allows this by default, but seldom meets it; a bucket's algorithm might where PyTorch's
// does not, and would then be less accurate.
bool rounds_partial_sums(const Problem& problem, const Config& config) {
  return config.splits_k() && element_bytes(problem.d.type) < 4 &&
         config.reduction != CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE;
}

}  // namespace

void rank(const Problem& problem, std::vector<Algorithm>& algorithms) {
  const auto place = [&](const Algorithm& algorithm) {
    if (rounds_partial_sums(problem, algorithm.config)) return 2;
    const bool measured = problem.measured_gpu != 0 && element_bytes(problem.a.type) == 2;
    return measured && is_fast_choice(problem, algorithm.config) ? 0 : 1;
  };
  std::stable_sort(algorithms.begin(), algorithms.end(),
                   [&](const Algorithm& a, const Algorithm& b) { return place(a) < place(b); });
}

}  // namespace ltmatmul::lt
