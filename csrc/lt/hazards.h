// The filter for cuBLASLt's known faults. Every algorithm passes it for the exact problem that it
// is to run, whether it comes from the heuristic, a bucket, the tuner or a file.
#pragma once

#include <optional>
#include <string_view>

#include "lt/algorithm.h"
#include "lt/problem.h"

namespace ltmatmul::lt {

// Why this algorithm must not run this problem, or nothing where it may.
std::optional<std::string_view> hazard(const Problem& problem, const Config& config);

// A variant to try in place of an algorithm whose fault a change of attributes avoids.
std::optional<Config> workaround(const Problem& problem, Config config);

}  // namespace ltmatmul::lt
