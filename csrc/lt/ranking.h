// Where the heuristic's first choice is known not to be the best one.
#pragma once

#include <optional>
#include <vector>

#include "lt/algorithm.h"
#include "lt/problem.h"

namespace ltmatmul::lt {

// An algorithm that the heuristic seldom offers, but that is expected to beat its first choice.
// The library may not have it.
std::optional<Config> propose(const Problem& problem, const Config& first_choice);

// Whether the sum is so long, and the outputs so few, that the heuristic may split it. How it does
// varies inside a bucket, and the edge's split can take almost twice the time at another count.
bool has_long_sum(const Problem& problem);

// Whether the problem is unaligned. Its kernels then differ from count to count, and no two are
// known to give the same bits, so it could never move from its bucket's.
bool has_older_kernels(const Problem& problem);

// How much of the problem's workspace the heuristic is to know of, for a long sum.
int64_t useful_workspace(const Problem& problem);

// An older kernel's split with partial sums in float32, if it would round them. That costs a few
// percent, where the next suggestion can take several times as long.
std::optional<Config> with_wide_partial_sums(const Problem& problem, Config config);

// Moves preferred algorithms to the front, and otherwise keeps the heuristic's order.
void rank(const Problem& problem, std::vector<Algorithm>& algorithms);

}  // namespace ltmatmul::lt
