#include "lt/selector.h"

#include <algorithm>
#include <bit>
#include <utility>

#include "lt/buckets.h"
#include "lt/error.h"
#include "lt/hazards.h"
#include "lt/ranking.h"

namespace ltmatmul::lt {
namespace {

// Eight suggestions cost a tenth more than one.
constexpr size_t kSuggestions = 8;

// Under batch invariance, the token count whose algorithm sets the bits for all counts.
constexpr int64_t kReferenceTokens = 4096;

bool any(const Config& /*config*/) { return true; }

// On Hopper, the kernels of one family add the products of an output element in the same order
// whatever their tile and cluster. Only the split of K changes the order.
bool same_bits(const Problem& problem, const Config& a, const Config& b) {
  return problem.measured_gpu != 0 && a.id == kHopperFamily && b.id == kHopperFamily &&
         a.splits == b.splits && a.reduction == b.reduction && a.stages == b.stages;
}

// With aligned sizes these kernels take any token count, so only the filter need see the exact one.
// The library's own check would add a tenth to the host time of a new count, and the launch repeats
// it anyway.
bool serves_fewer_tokens(const Problem& problem, const Algorithm& algorithm) {
  const Config& config = algorithm.config;
  const bool aligned = problem.tokens == Tokens::kN && (problem.m | problem.k) % 8 == 0;
  return problem.measured_gpu != 0 && aligned && problem.a_scale == 0 &&
         config.id == kHopperFamily && !config.splits_k() && algorithm.workspace_bytes == 0 &&
         !hazard(problem, config);
}

// For an algorithm that is rebuilt from attributes, such as a file's. -1 leaves the split to the
// kernel, which the heuristic never does in the family whose splits the filter must know.
bool has_sound_split(const Problem& problem, const Config& config) {
  if (!config.splits_k()) return true;
  const bool has_count = config.splits > 1 && config.splits <= problem.k;
  return (has_count || (config.splits == -1 && config.id != kHopperFamily)) &&
         std::has_single_bit(static_cast<uint64_t>(config.reduction));
}

Problem without_split_k(Problem problem) {
  problem.reduction_mask = CUBLASLT_REDUCTION_SCHEME_NONE;
  return problem;
}

// For batch invariance, which admits no split. Asked for none, the heuristic offers one slow tile
// for most counts. Its splits, though, lead to our unsplit proposals.
Problem with_split_k(Problem problem) {
  problem.reduction_mask = CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE;
  return problem;
}

// The problem without anything that depends on which rows are in the batch, or where they lie.
// A carve-out comes and goes with communication, so it must not change the bits either.
Problem invariant_reference(const Problem& problem) {
  Problem reference = with_tokens(problem, kReferenceTokens);
  reference.multiprocessors += std::exchange(reference.carved_out, 0);
  reference.b.ld = problem.k;
  if (problem.c.present()) reference.c.ld = problem.d.ld;
  for (Operand* operand :
       {&reference.a, &reference.b, &reference.c, &reference.d, &reference.bias, &reference.aux}) {
    operand->alignment = std::min<int64_t>(operand->alignment, 16);
  }
  return reference;
}

}  // namespace

std::optional<Algorithm> Selector::admit(const Problem& problem, Algorithm algorithm) {
  const Config& config = algorithm.config;
  const bool forbidden_split =
      config.splits_k() && (problem.reduction_mask == CUBLASLT_REDUCTION_SCHEME_NONE ||
                            (config.reduction & ~problem.reduction_mask) != 0);
  if (forbidden_split || hazard(problem, config)) return std::nullopt;
  const std::optional<size_t> workspace = library_.check(problem, algorithm);
  if (!workspace || std::cmp_greater(*workspace, problem.workspace_limit)) return std::nullopt;
  algorithm.workspace_bytes = *workspace;
  return algorithm;
}

std::optional<Algorithm> Selector::admit(const Problem& problem, const Config& config) {
  if (!has_sound_split(problem, config)) return std::nullopt;
  const std::optional<Algorithm> algorithm = library_.rebuild(problem, config);
  return algorithm ? admit(problem, *algorithm) : std::nullopt;
}

template <typename Predicate>
std::optional<Algorithm> Selector::first_admitted(const Problem& problem,
                                                  const std::vector<Algorithm>& algorithms,
                                                  Predicate wanted) {
  for (const Algorithm& algorithm : algorithms) {
    if (!wanted(algorithm.config)) continue;
    if (auto admitted = admit(problem, algorithm)) return admitted;
  }
  return std::nullopt;
}

std::vector<Algorithm> Selector::ranked(const Problem& problem, size_t count) {
  return ranked(problem, library_.suggest(problem, static_cast<int>(count)));
}

std::vector<Algorithm> Selector::ranked(const Problem& problem, std::vector<Algorithm> algorithms) {
  for (Algorithm& algorithm : algorithms) {
    for (const auto mend : {workaround, with_wide_partial_sums}) {
      if (const auto variant = mend(problem, algorithm.config)) {
        algorithm = admit(problem, *variant).value_or(algorithm);
      }
    }
  }
  rank(problem, algorithms);
  const auto proposal = algorithms.empty() ? std::nullopt : propose(problem, algorithms[0].config);
  if (const auto admitted = proposal ? admit(problem, *proposal) : std::nullopt) {
    algorithms.insert(algorithms.begin(), *admitted);
  }
  return algorithms;
}

std::vector<Algorithm> Selector::ranked_for_count(const Problem& problem) {
  Problem asked = problem.batch_invariant != 0 ? with_split_k(problem) : problem;
  asked.workspace_limit = useful_workspace(problem);
  return ranked(problem, library_.suggest(asked, kSuggestions));
}

std::vector<Algorithm> Selector::remembered(const Problem& bucket) {
  {
    const std::lock_guard lock(mutex_);
    if (const auto* algorithms = buckets_.find(bucket)) return *algorithms;
  }
  std::vector<Algorithm> algorithms = ranked(bucket, kSuggestions);
  const std::lock_guard lock(mutex_);
  buckets_.put(bucket, algorithms);
  return algorithms;
}

std::optional<Algorithm> Selector::choose(const Problem& problem) {
  if (problem.batch_invariant != 0) return choose_invariant(problem);
  const bool is_exact = has_own_query(problem);
  const Problem bucket = bucket_of(problem);
  const std::vector<Algorithm> algorithms =
      is_exact ? ranked_for_count(problem) : remembered(bucket);
  if (!algorithms.empty() && serves_fewer_tokens(problem, algorithms[0])) return algorithms[0];
  auto chosen = first_admitted(problem, algorithms, any);
  const bool asked_otherwise =
      is_exact ? useful_workspace(problem) != problem.workspace_limit : bucket != problem;
  if (!chosen && asked_otherwise) {
    chosen = first_admitted(problem, ranked(problem, kSuggestions), any);
  }
  if (!chosen && problem.reduction_mask != CUBLASLT_REDUCTION_SCHEME_NONE) {
    // The filter may have refused every suggestion for its split of K.
    chosen = first_admitted(problem, ranked(without_split_k(problem), kSuggestions), any);
  }
  return chosen;
}

std::optional<Algorithm> Selector::choose_invariant(const Problem& problem) {
  const Problem large = invariant_reference(problem);
  const auto reference = first_admitted(large, remembered(large), any);
  if (!reference) return std::nullopt;

  // Any tile with the reference's bits will do. For few tokens and a long K the heuristic may
  // offer none, and a slightly larger count's tile is still far better than the reference's.
  const auto matches = [&](const Config& config) {
    return same_bits(problem, config, reference->config);
  };
  if (matches(reference->config)) {
    int64_t tokens = problem.n;
    do {
      const Problem bucket = with_split_k(bucket_of(with_tokens(problem, tokens)));
      if (auto chosen = first_admitted(problem, remembered(bucket), matches)) return chosen;
      tokens = bucket.n + 1;
    } while (tokens < kReferenceTokens);
  }
  if (auto chosen = admit(problem, *reference)) return chosen;
  // Another algorithm or route would silently give other bits.
  throw LibraryError("batch invariance needs algorithm " + to_string(reference->config) +
                     ", which cannot run the " + to_string(problem));
}

bool Selector::can_refine(const Problem& problem, const Config& chosen) {
  // Where the tokens are K, the edge's tile is as good as the exact count's.
  return problem.tokens == Tokens::kN && same_bits(problem, chosen, chosen) &&
         !has_own_query(problem) && bucket_of(problem) != problem;
}

Algorithm Selector::refine(const Problem& problem, const Algorithm& chosen) {
  const auto matches = [&](const Config& config) {
    return same_bits(problem, config, chosen.config);
  };
  std::vector<Algorithm> algorithms = ranked_for_count(problem);
  // If the first splits K, the unsplit ones behind it can be far slower than the bucket's.
  if (problem.batch_invariant != 0 && !algorithms.empty()) algorithms.resize(1);
  return first_admitted(problem, algorithms, matches).value_or(chosen);
}

std::vector<Algorithm> Selector::candidates(const Problem& problem, size_t count) {
  const std::optional<Algorithm> chosen = choose(problem);
  if (!chosen) return {};
  std::vector<Algorithm> all{can_refine(problem, chosen->config) ? refine(problem, *chosen)
                                                                 : *chosen};
  // The list for a larger count starts with the list for a smaller one, so positions are stable.
  for (size_t asked = kSuggestions; all.size() < count; asked *= 4) {
    const std::vector<Algorithm> suggestions = ranked(problem, asked);
    for (const Algorithm& suggestion : suggestions) {
      const auto is_twin = [&](const Algorithm& other) {
        return other.config == suggestion.config;
      };
      if (std::ranges::any_of(all, is_twin)) continue;
      if (auto admitted = admit(problem, suggestion)) all.push_back(*admitted);
    }
    if (suggestions.size() < asked) break;
  }
  all.resize(std::min(all.size(), count));
  return all;
}

void Selector::clear() {
  const std::lock_guard lock(mutex_);
  buckets_.clear();
}

}  // namespace ltmatmul::lt
