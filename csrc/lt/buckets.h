// Token counts are grouped into buckets that share an algorithm, because asking the heuristic
// costs ten times as much host time as launching a GEMM.
#pragma once

#include <cstdint>

#include "lt/edges.h"
#include "lt/problem.h"

namespace ltmatmul::lt {

// The problem with another token count.
Problem with_tokens(const Problem& problem, int64_t tokens);

// The problem at its bucket's edge, or the problem itself where it has no bucket.
Problem at_edge(const Problem& problem);

// The problem that stands for this one's bucket: that at its edge. Where the GEMM's time
// hardly changes across them, two or four buckets are merged into one.
Problem bucket_of(const Problem& problem);

// A rough time for the problem on a large GPU, in microseconds.
double estimated_microseconds(const Problem& problem);

}  // namespace ltmatmul::lt
