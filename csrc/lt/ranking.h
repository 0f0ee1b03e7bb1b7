// Where the heuristic's first choice is known not to be the best one.
#pragma once

#include <vector>

#include "lt/algorithm.h"
#include "lt/problem.h"

namespace ltmatmul::lt {

// Moves preferred algorithms to the front, and otherwise keeps the heuristic's order.
void rank(const Problem& problem, std::vector<Algorithm>& algorithms);

}  // namespace ltmatmul::lt
