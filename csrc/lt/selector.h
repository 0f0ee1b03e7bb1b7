// Chooses algorithms without timing them. What it returns has been checked for the exact problem.
#pragma once

#include <mutex>
#include <optional>
#include <vector>

#include "lt/algorithm.h"
#include "lt/library.h"
#include "lt/lru_cache.h"
#include "lt/problem.h"

namespace ltmatmul::lt {

class Selector {
 public:
  explicit Selector(Library& library) : library_(library) {}

  // The algorithm with its workspace for this problem, if it can run it and has no known fault.
  std::optional<Algorithm> admit(const Problem& problem, Algorithm algorithm);

  // The same for stored attributes.
  std::optional<Algorithm> admit(const Problem& problem, const Config& config);

  // The default. It depends on the problem alone, never on what was asked before.
  std::optional<Algorithm> choose(const Problem& problem);

  // Whether `refine` could improve on what `choose` gave.
  static bool can_refine(const Problem& problem, const Config& chosen);

  // The best algorithm for the exact token count among those that give the bits of `chosen`.
  Algorithm refine(const Problem& problem, const Algorithm& chosen);

  // Up to `count` different algorithms for the exact problem, the refined default first.
  std::vector<Algorithm> candidates(const Problem& problem, size_t count);

  void clear();

 private:
  std::vector<Algorithm> ranked(const Problem& problem, size_t count);
  std::vector<Algorithm> ranked(const Problem& problem, std::vector<Algorithm> algorithms);
  std::vector<Algorithm> ranked_for_count(const Problem& problem);
  std::vector<Algorithm> remembered(const Problem& bucket);
  std::optional<Algorithm> choose_invariant(const Problem& problem);

  template <typename Predicate>
  std::optional<Algorithm> first_admitted(const Problem& problem,
                                          const std::vector<Algorithm>& algorithms,
                                          Predicate wanted);

  Library& library_;
  std::mutex mutex_;
  LruCache<Problem, std::vector<Algorithm>, ProblemHash> buckets_{8192};
};

}  // namespace ltmatmul::lt
