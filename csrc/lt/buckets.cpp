#include "lt/buckets.h"

#include <algorithm>

#include "common/rounding.h"

namespace ltmatmul::lt {
namespace {

// A launch takes the host about this long, which hides a tile that is slower by as much.
constexpr double kLaunchMicroseconds = 12;

// Where tokens lie side by side in memory, their count is part of a leading dimension and decides
// alignment, so the edge's algorithm says little about it.
bool tokens_are_strided(const Problem& problem) {
  if (problem.tokens == Tokens::kN) return problem.op_b == CUBLAS_OP_N;
  return problem.tokens == Tokens::kK && problem.op_a == CUBLAS_OP_N && problem.op_b != CUBLAS_OP_N;
}

int64_t tokens_of(const Problem& problem) {
  return problem.tokens == Tokens::kK ? problem.k : problem.n;
}

bool has_bucket(const Problem& problem) {
  return problem.batch == 1 && tokens_of(problem) > 1 && tokens_are_strided(problem);
}

}  // namespace

Problem with_tokens(const Problem& problem, int64_t tokens) {
  Problem other = problem;
  (problem.tokens == Tokens::kK ? other.k : other.n) = tokens;
  return other;
}

Problem at_edge(const Problem& problem) {
  return has_bucket(problem) ? with_tokens(problem, bucket_edge(tokens_of(problem))) : problem;
}

Problem bucket_of(const Problem& problem) {
  if (!has_bucket(problem)) return problem;
  const int64_t tokens = tokens_of(problem);
  for (const int64_t parts : {2, 4}) {  // a whole octave, then half of one
    const int64_t step = std::max<int64_t>(8, power_of_two_from(tokens) / parts);
    const int64_t edge = round_up(tokens, step);
    const Problem wide = with_tokens(problem, edge);
    const double spread =
        estimated_microseconds(wide) - estimated_microseconds(with_tokens(problem, edge - step));
    if (spread < kLaunchMicroseconds && edge <= kMostTokens) return wide;
  }
  return at_edge(problem);
}

double estimated_microseconds(const Problem& problem) {
  constexpr double kFlopsPerMicrosecond = 7e8;
  constexpr double kBytesPerMicrosecond = 2.5e6;
  const auto m = static_cast<double>(problem.m);
  const auto n = static_cast<double>(problem.n);
  const auto k = static_cast<double>(problem.k);
  const double bytes = (m * k + k * n + m * n) * static_cast<double>(element_bytes(problem.a.type));
  return std::max(2 * m * n * k / kFlopsPerMicrosecond, bytes / kBytesPerMicrosecond);
}

}  // namespace ltmatmul::lt
