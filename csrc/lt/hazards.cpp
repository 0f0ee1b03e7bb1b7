// Where NVIDIA has fixed a fault, the CUDA release is named below. With one exception the guards
// stay on for every version: they cost a few candidates, and cuBLASLt's version is not CUDA's.
#include "lt/hazards.h"

#include <unistd.h>

#include <algorithm>
#include <array>
#include <initializer_list>
#include <limits>

#include "lt/since_12_9.h"

namespace ltmatmul::lt {
namespace {

// The elements of k that one pipeline stage covers, or 0 where the id does not say.
int64_t stage_size(int64_t stages) {
  if (stages >= CUBLASLT_MATMUL_STAGES_16x1 && stages <= CUBLASLT_MATMUL_STAGES_128x6) {
    return int64_t{16} << ((stages - CUBLASLT_MATMUL_STAGES_16x1) / 6);
  }
  if (stages >= CUBLASLT_MATMUL_STAGES_8xAUTO && stages <= CUBLASLT_MATMUL_STAGES_256xAUTO) {
    return int64_t{8} << (stages - CUBLASLT_MATMUL_STAGES_8xAUTO);
  }
  return 0;
}

// NVIDIA 6580689, fixed in CUDA 13.4 U1.
bool drops_tail_of_k(const Problem& problem, const Config& config) {
  if (config.id != kHopperFamily || config.splits <= 1 || problem.k % config.splits == 0) {
    return false;
  }
  const int64_t stage = stage_size(config.stages);
  return stage == 0 || (problem.k / config.splits) % stage == 0;
}

// CUB-9572, fixed in CUDA 13.2.
bool overflows_leading_dimension(const Problem& problem, const Config& config) {
  const auto too_long = [](const Operand* operand) {
    return operand->ld > std::numeric_limits<int32_t>::max() / element_bytes(operand->type);
  };
  const auto operands = {&problem.a, &problem.b, &problem.c, &problem.d, &problem.aux};
  return config.id == kHopperFamily && std::ranges::any_of(operands, too_long);
}

// CUB-9942, fixed in CUDA 13.3 U1.
bool misreads_inputs(const Problem& problem) {
  const bool narrows_fp32 = problem.compute == CUBLAS_COMPUTE_32F_FAST_TF32 ||
                            problem.compute == CUBLAS_COMPUTE_32F_FAST_16F ||
                            problem.compute == CUBLAS_COMPUTE_32F_FAST_16BF ||
                            problem.compute == kComputeBf16x9;
  return narrows_fp32 && problem.a.type != CUDA_R_32F && problem.a.type != CUDA_C_32F;
}

// The daemon may limit a client's share without telling it, as Kubernetes' device plugin does. So
// any sign is enough: a variable of MPS's, or the pipe that clients look for without one.
bool may_be_mps_client() {
  static const bool has_default_pipe = access("/tmp/nvidia-mps/control", F_OK) == 0;
  for (const char* const* variable = environ; variable != nullptr && *variable != nullptr;
       ++variable) {
    if (std::string_view(*variable).starts_with("CUDA_MPS_")) return true;
  }
  return has_default_pipe;
}

// Of more than two blocks. In the Hopper family an automatic cluster may be that large.
bool has_large_clusters(const Config& config) {
  if (config.cluster == CUBLASLT_CLUSTER_SHAPE_AUTO) return config.id == kHopperFamily;
  return config.cluster != CUBLASLT_CLUSTER_SHAPE_1x1x1 &&
         config.cluster != CUBLASLT_CLUSTER_SHAPE_1x2x1 &&
         config.cluster != CUBLASLT_CLUSTER_SHAPE_2x1x1;
}

// NVIDIA 6862950, not yet fixed.
bool skips_tiles_under_mps(const Config& config) {
  return config.id == kHopperFamily && has_large_clusters(config) && may_be_mps_client();
}

// A cluster needs multiprocessors that lie together, and a green context may have them only in
// pairs.
bool may_not_fit(const Problem& problem, const Config& config) {
  return problem.partitioned != 0 && has_large_clusters(config);
}

// On the B300: CUB-9577, fixed in CUDA 13.2, and CUB-10573, fixed in cuBLASLt 13.6.2.
bool miscomputes_fp4(const Problem& problem, const Config& config) {
  const bool longest_stage =
      config.id == kHopperFamily && config.stages > CUBLASLT_MATMUL_STAGES_256xAUTO;
  return problem.a.type == CUDA_R_4F_E2M1 && (problem.m % 64 != 0 || longest_stage);
}

// NVIDIA 6059292, in cuBLASLt 13.4.0 alone. For other versions this guard would cost the feature.
bool ignores_output_scale(const Problem& problem, const Config& config) {
  return config.id == kHopperFamily && problem.d.type == CUDA_R_4F_E2M1 && problem.d_scale != 0 &&
         cublasLtGetVersion() == 130400;
}

// With cuBLASLt 13.1 on an H100, RELU and RELU_BIAS turn NaN into 0 in families 20, 21, 23 and 24,
// which would hide an overflow from loss scaling. Only families seen to keep it may run them.
bool hides_nan(const Problem& problem, const Config& config) {
  constexpr std::array<int64_t, 13> kKeepNan{10, 11, 13, 14, 16, 22,           35,
                                             42, 43, 55, 56, 63, kHopperFamily};
  return (problem.epilogue == Epilogue::kRelu || problem.epilogue == Epilogue::kReluBias) &&
         std::ranges::find(kKeepNan, config.id) == kKeepNan.end();
}

}  // namespace

std::optional<std::string_view> hazard(const Problem& problem, const Config& config) {
  if (drops_tail_of_k(problem, config)) return "its split of K drops the last columns";
  if (overflows_leading_dimension(problem, config)) return "a row passes 2 GiB";
  if (misreads_inputs(problem)) return "its compute type reads the inputs as float32";
  if (skips_tiles_under_mps(config)) return "its clusters leave output unwritten under MPS";
  if (may_not_fit(problem, config)) return "its clusters may not fit a green context";
  if (miscomputes_fp4(problem, config)) return "its FP4 product is wrong on some GPUs";
  if (ignores_output_scale(problem, config)) return "it ignores the scale of an FP4 output";
  if (hides_nan(problem, config)) return "its ReLU may turn NaN into 0";
  return std::nullopt;
}

std::optional<Config> workaround(const Problem& problem, Config config) {
  if (!skips_tiles_under_mps(config) && !may_not_fit(problem, config)) return std::nullopt;
  config.cluster = CUBLASLT_CLUSTER_SHAPE_2x1x1;
  return config;
}

}  // namespace ltmatmul::lt
