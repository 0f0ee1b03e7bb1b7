#include "lt/problem.h"

#include <algorithm>
#include <bit>
#include <functional>
#include <sstream>
#include <string_view>

namespace ltmatmul::lt {

size_t ProblemHash::operator()(const Problem& problem) const noexcept {
  return std::hash<std::string_view>{}({reinterpret_cast<const char*>(&problem), sizeof(problem)});
}

std::string to_string(const Problem& problem) {
  const auto values = std::bit_cast<ProblemFields>(problem);
  std::ostringstream text;
  text << info(problem.epilogue).name << " GEMM, column-major:";
  for (size_t i = 0; i < values.size(); ++i) {
    if (values[i] != 0 && values[i] != kAbsent) {
      text << ' ' << problem_field_names()[i] << '=' << values[i];
    }
  }
  return text.str();
}

void share_gpu(Problem& problem, int64_t gpu, int64_t owned, int64_t carve_out) {
  constexpr int64_t kLargestCluster = 16;  // so that a persistent grid holds one of any shape
  owned = std::min(owned, gpu);
  problem.multiprocessors = std::min(owned, std::max(gpu - carve_out, kLargestCluster));
  problem.carved_out = owned - problem.multiprocessors;
  problem.partitioned = owned < gpu ? 1 : 0;
}

int64_t element_bytes(int64_t type) {
  switch (type) {
    case CUDA_R_16F:
    case CUDA_R_16BF:
      return 2;
    case CUDA_R_32F:
      return 4;
    case CUDA_R_64F:
    case CUDA_C_32F:
      return 8;
    case CUDA_C_64F:
      return 16;
    default:
      return 1;
  }
}

Operand c_of(const Problem& problem) {
  if (problem.c.present()) return problem.c;
  Operand c = problem.d;
  if (element_bytes(c.type) == 1)
    c.type = problem.bias.present() ? problem.bias.type : int64_t{CUDA_R_16BF};
  return c;
}

int64_t alignment_class(uintptr_t address) {
  if (address % 256 == 0) return 256;
  return int64_t{1} << std::countr_zero(address | 16U);
}

}  // namespace ltmatmul::lt
