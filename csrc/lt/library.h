// The questions that planning asks of cuBLASLt. Tests answer them without a GPU.
#pragma once

#include <cublasLt.h>

#include <optional>
#include <vector>

#include "lt/algorithm.h"
#include "lt/problem.h"

namespace ltmatmul::lt {

class Library {
 public:
  virtual ~Library() = default;

  // The heuristic's suggestions, best first. They have not passed the hazard filter.
  virtual std::vector<Algorithm> suggest(const Problem& problem, int count) = 0;

  // The workspace that the algorithm needs for the problem, or nothing if it cannot run it.
  virtual std::optional<size_t> check(const Problem& problem, const Algorithm& algorithm) = 0;

  // The algorithm with stored attributes, if it exists and accepts the problem's alignment.
  virtual std::optional<Algorithm> rebuild(const Problem& problem, const Config& config) = 0;

  virtual bool is_capturing(cudaStream_t stream) = 0;
};

// The loaded cuBLASLt. The problem's device must be current.
Library& cublaslt();

}  // namespace ltmatmul::lt
