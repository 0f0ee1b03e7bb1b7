// The problems and algorithms that the tests start from.
#pragma once

#include <cstdint>
#include <ostream>
#include <vector>

#include "lt/algorithm.h"
#include "lt/problem.h"

namespace ltmatmul::lt {

inline constexpr int64_t kOtherFamily = 22;
inline constexpr int64_t kWorkspaceLimit = 1 << 20;

inline Operand bf16(int64_t ld) { return {.type = CUDA_R_16BF, .ld = ld, .alignment = 256}; }

// y = x w^T on a measured GPU.
inline Problem linear(int64_t tokens, int64_t in = 4096, int64_t out = 4096) {
  Problem problem;
  problem.m = out;
  problem.n = tokens;
  problem.k = in;
  problem.op_a = CUBLAS_OP_T;
  problem.a = problem.b = bf16(in);
  problem.d = bf16(out);
  problem.workspace_limit = kWorkspaceLimit;
  problem.tokens = Tokens::kN;
  problem.measured_gpu = 1;
  problem.multiprocessors = 132;
  return problem;
}

// dw = dy^T x, which sums over the tokens.
inline Problem weight_gradient(int64_t tokens) {
  Problem problem = linear(4096);
  problem.k = tokens;
  problem.op_a = CUBLAS_OP_N;
  problem.op_b = CUBLAS_OP_T;
  problem.tokens = Tokens::kK;
  return problem;
}

// The problem in a context with `owned` of the GPU's multiprocessors.
inline Problem sharing(Problem problem, int64_t owned, int64_t carve_out) {
  share_gpu(problem, problem.multiprocessors, owned, carve_out);
  return problem;
}

// Tiles here are mere labels. They start past the real ones, so that no preference ranks them.
inline Config hopper(int64_t label, int64_t splits = 1) {
  return {.id = kHopperFamily,
          .tile = 10'000 + label,
          .splits = splits,
          .reduction =
              splits > 1 ? CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE : CUBLASLT_REDUCTION_SCHEME_NONE,
          .stages = CUBLASLT_MATMUL_STAGES_64xAUTO};
}

// What `propose` makes of hopper(label, splits) for a few tokens.
inline Config unsplit_twin(int64_t label) {
  Config config = hopper(label);
  config.cluster = CUBLASLT_CLUSTER_SHAPE_4x1x1;
  return config;
}

// What it makes of hopper(label) for many.
inline Config taking_turns(cublasLtMatmulTile_t tile) {
  Config config = hopper(0);
  config.tile = tile;
  config.custom = 1;
  config.cluster = CUBLASLT_CLUSTER_SHAPE_2x1x1;
  return config;
}

using Configs = std::vector<Config>;

inline Configs configs_of(const std::vector<Algorithm>& algorithms) {
  Configs configs;
  configs.reserve(algorithms.size());
  for (const Algorithm& algorithm : algorithms) configs.push_back(algorithm.config);
  return configs;
}

inline std::vector<Algorithm> algorithms_of(const Configs& configs) {
  std::vector<Algorithm> algorithms;
  algorithms.reserve(configs.size());
  for (const Config& config : configs) algorithms.push_back({.config = config});
  return algorithms;
}

// For GoogleTest's messages.
inline std::ostream& operator<<(std::ostream& out, const Config& config) {
  return out << to_string(config);
}
inline std::ostream& operator<<(std::ostream& out, const Problem& problem) {
  return out << to_string(problem);
}

}  // namespace ltmatmul::lt
