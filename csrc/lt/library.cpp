#include "lt/library.h"

#include <cuda_runtime_api.h>

#include <algorithm>
#include <array>
#include <bit>
#include <utility>

#include "lt/contexts.h"
#include "lt/descriptors.h"
#include "lt/error.h"
#include "lt/since_12_9.h"

namespace ltmatmul::lt {
namespace {

// The statuses by which the library says that it has no kernel for a well-formed problem.
bool is_refusal(cublasStatus_t status) {
  return status == CUBLAS_STATUS_NOT_SUPPORTED || status == CUBLAS_STATUS_INVALID_VALUE ||
         status == CUBLAS_STATUS_ARCH_MISMATCH;
}

// A, B, C and D, in the order of the library's attributes for them.
std::array<Operand, 4> matrices(const Problem& problem) {
  return {problem.a, problem.b, c_of(problem), problem.d};
}

// The alignment of every column of every batch, not of the first alone.
uint32_t usable_alignment(const Operand& operand) {
  const int64_t steps = (operand.ld | operand.batch_stride) * element_bytes(operand.type);
  return uint32_t{1} << std::countr_zero(static_cast<uint64_t>(operand.alignment | steps));
}

std::optional<int64_t> capability(const Algorithm& algorithm, int attribute) {
  int32_t value = 0;
  size_t written = 0;
  const cublasStatus_t status = cublasLtMatmulAlgoCapGetAttribute(
      &algorithm.opaque, static_cast<cublasLtMatmulAlgoCapAttributes_t>(attribute), &value,
      sizeof(value), &written);
  return status == CUBLAS_STATUS_SUCCESS ? std::optional<int64_t>(value) : std::nullopt;
}

class CublasLt final : public Library {
 public:
  std::vector<Algorithm> suggest(const Problem& problem, int count) override {
    if (is_too_new(problem, cublasLtGetVersion())) return {};
    cublasLtMatmulPreferenceOpaque_t preference{};
    require(cublasLtMatmulPreferenceInit(&preference), "cublasLtMatmulPreferenceInit");
    const auto prefer = [&](int attribute, auto value) {
      require(cublasLtMatmulPreferenceSetAttribute(
                  &preference, static_cast<cublasLtMatmulPreferenceAttributes_t>(attribute), &value,
                  sizeof(value)),
              "cublasLtMatmulPreferenceSetAttribute", &problem);
    };
    prefer(CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, problem.workspace_limit);
    prefer(CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK,
           static_cast<uint32_t>(problem.reduction_mask));
    int attribute = CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES;
    for (const Operand& operand : matrices(problem)) {
      prefer(attribute++, static_cast<uint32_t>(operand.alignment));
    }

    const RelaxedCapture relaxed;
    const Layouts layouts(problem);
    Operation operation(problem);
    std::vector<cublasLtMatmulHeuristicResult_t> results(count);
    int found = 0;
    const cublasStatus_t status = cublasLtMatmulAlgoGetHeuristic(
        handle_for(problem.device), operation.handle(), &layouts.a, &layouts.b, &layouts.c,
        &layouts.d, &preference, count, results.data(), &found);
    if (is_refusal(status)) return {};
    require(status, "cublasLtMatmulAlgoGetHeuristic", &problem);

    results.resize(found);
    std::vector<Algorithm> algorithms;
    for (const auto& result : results) {
      if (result.state != CUBLAS_STATUS_SUCCESS) continue;
      algorithms.push_back({read_config(result.algo), result.algo, result.workspaceSize});
    }
    return algorithms;
  }

  std::optional<size_t> check(const Problem& problem, const Algorithm& algorithm) override {
    if (is_too_new(problem, cublasLtGetVersion())) return std::nullopt;
    const RelaxedCapture relaxed;
    const Layouts layouts(problem);
    Operation operation(problem);
    cublasLtMatmulHeuristicResult_t result{};
    const cublasStatus_t status =
        cublasLtMatmulAlgoCheck(handle_for(problem.device), operation.handle(), &layouts.a,
                                &layouts.b, &layouts.c, &layouts.d, &algorithm.opaque, &result);
    if (is_refusal(status)) return std::nullopt;
    require(status, "cublasLtMatmulAlgoCheck", &problem);
    if (result.state != CUBLAS_STATUS_SUCCESS) return std::nullopt;
    return result.workspaceSize;
  }

  std::optional<Algorithm> rebuild(const Problem& problem, const Config& config) override {
    if (!std::in_range<int32_t>(config.id) || !has_known_values(config)) return std::nullopt;
    const auto operands = matrices(problem);
    const auto type = [&](size_t i) { return static_cast<cudaDataType_t>(operands[i].type); };
    const RelaxedCapture relaxed;
    Algorithm algorithm{config};
    if (cublasLtMatmulAlgoInit(
            handle_for(problem.device), static_cast<cublasComputeType_t>(problem.compute),
            static_cast<cudaDataType_t>(problem.scalar_type), type(0), type(1), type(2), type(3),
            static_cast<int>(config.id), &algorithm.opaque) != CUBLAS_STATUS_SUCCESS ||
        !write_config(config, algorithm.opaque)) {
      return std::nullopt;
    }
    const auto most_custom = capability(algorithm, CUBLASLT_ALGO_CAP_CUSTOM_OPTION_MAX);
    if (!most_custom || config.custom > *most_custom) return std::nullopt;
    // cublasLtMatmulAlgoCheck sees no addresses, so it cannot check these.
    int attribute = CUBLASLT_ALGO_CAP_MIN_ALIGNMENT_A_BYTES;
    for (const Operand& operand : operands) {
      const auto needed = capability(algorithm, attribute++);
      if (!needed || std::cmp_greater(*needed, usable_alignment(operand))) return std::nullopt;
    }
    return algorithm;
  }

  bool is_capturing(cudaStream_t stream) override {
    cudaStreamCaptureStatus status = cudaStreamCaptureStatusNone;
    require(cudaStreamIsCapturing(stream, &status), "cudaStreamIsCapturing");
    return status != cudaStreamCaptureStatusNone;
  }
};

}  // namespace

Library& cublaslt() {
  static auto* const library = new CublasLt;  // other threads may still plan while the process ends
  return *library;
}

}  // namespace ltmatmul::lt
