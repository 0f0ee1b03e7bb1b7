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

// Whether the heuristic is asked about the exact token count, because a bucket's algorithm could be
// slow there.
bool has_own_query(const Problem& problem);

// How much of the problem's workspace the heuristic is to know of, in a query for the exact count.
int64_t useful_workspace(const Problem& problem);

// An older kernel's split with partial sums in float32, if it would round them. That costs a few
// percent, where the next suggestion can take several times as long.
std::optional<Config> with_wide_partial_sums(const Problem& problem, Config config);

// Moves preferred algorithms to the front, and otherwise keeps the heuristic's order.
void rank(const Problem& problem, std::vector<Algorithm>& algorithms);

}  // namespace ltmatmul::lt
