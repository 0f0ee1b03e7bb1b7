// A plan is a problem with its layouts and one checked algorithm. It is immutable and shared by
// reference count, so eviction while another thread launches it is harmless.
#pragma once

#include <cuda_runtime_api.h>

#include "lt/algorithm.h"
#include "lt/descriptors.h"
#include "lt/problem.h"

namespace ltmatmul::lt {

class Plan {
 public:
  Plan(const Problem& problem, const Algorithm& algorithm)
      : problem_(problem), layouts_(problem), algorithm_(algorithm) {}
  Plan(Plan&&) = default;
  Plan& operator=(Plan&&) = default;
  Plan(const Plan&) = delete;
  Plan& operator=(const Plan&) = delete;
  ~Plan() = default;

  [[nodiscard]] const Problem& problem() const { return problem_; }
  [[nodiscard]] const Algorithm& algorithm() const { return algorithm_; }

  // The workspace must hold algorithm().workspace_bytes and be 256-byte aligned.
  void launch(const Pointers& pointers, cudaStream_t stream) const;

 private:
  Problem problem_;
  Layouts layouts_;
  Algorithm algorithm_;
};

}  // namespace ltmatmul::lt
