// Where NVIDIA has fixed a fault, the CUDA release is named below. The guards stay on for every
// version: they cost a few candidates, and cuBLASLt's version number does not follow CUDA's.
#include "lt/hazards.h"

#include <algorithm>
#include <array>
#include <initializer_list>
#include <limits>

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
                            problem.compute == CUBLAS_COMPUTE_32F_EMULATED_16BFX9;
  return narrows_fp32 && problem.a.type != CUDA_R_32F && problem.a.type != CUDA_C_32F;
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
  if (hides_nan(problem, config)) return "its ReLU may turn NaN into 0";
  return std::nullopt;
}

}  // namespace ltmatmul::lt
