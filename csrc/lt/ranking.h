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

// Moves preferred algorithms to the front, and otherwise keeps the heuristic's order.
void rank(const Problem& problem, std::vector<Algorithm>& algorithms);

}  // namespace ltmatmul::lt
