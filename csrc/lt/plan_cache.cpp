#include "lt/plan_cache.h"

#include <algorithm>

#include "lt/buckets.h"

namespace ltmatmul::lt {
namespace {

// A question to the heuristic takes about 200 microseconds and saves about a tenth of each run.
int64_t uses_that_repay_refining(const Problem& problem) {
  return static_cast<int64_t>(std::clamp(2000 / estimated_microseconds(problem), 2.0, 256.0));
}

// A choice is tuned for a number of multiprocessors, whatever has left the GEMM with that many.
Problem tuned_key(Problem problem) {
  problem.carved_out = problem.partitioned = 0;
  return problem;
}

}  // namespace

std::shared_ptr<const Plan> PlanCache::find(const Problem& problem, cudaStream_t stream) {
  std::optional<Entry> entry;
  uint64_t generation = 0;
  {
    const std::lock_guard lock(mutex_);
    generation = generation_;
    if (Entry* cached = plans_.find(problem)) {
      ++hits_;
      if (cached->uses_until_refined == 0) return cached->plan;
      cached->uses_until_refined = std::max<int64_t>(1, cached->uses_until_refined - 1);
      entry = *cached;
    } else {
      ++misses_;
    }
  }
  if (!entry) {
    entry = build(problem);
    store(problem, *entry, generation);
  }
  const int64_t uses_left = entry->uses_until_refined;
  if (uses_left == 1 || (uses_left > 1 && library_.is_capturing(stream))) {
    entry = {std::make_shared<Plan>(problem, selector_.refine(problem, entry->plan->algorithm()))};
    store(problem, *entry, generation);
  }
  return entry->plan;
}

PlanCache::Entry PlanCache::build(const Problem& problem) {
  if (const auto tuned = tuned_algorithm(problem)) return {std::make_shared<Plan>(problem, *tuned)};
  const auto chosen = selector_.choose(problem);
  if (!chosen) return {};
  return {std::make_shared<Plan>(problem, *chosen),
          Selector::can_refine(problem, chosen->config) ? uses_that_repay_refining(problem) : 0};
}

std::optional<Algorithm> PlanCache::tuned_algorithm(const Problem& problem) {
  if (problem.batch_invariant != 0) return std::nullopt;
  Config config;
  {
    const std::lock_guard lock(mutex_);
    if (tuned_.empty()) return std::nullopt;
    const Problem key = tuned_key(problem);
    auto found = tuned_.find(key);
    if (found == tuned_.end()) found = tuned_.find(at_edge(key));
    if (found == tuned_.end()) return std::nullopt;
    config = found->second;
  }
  return selector_.admit(problem, config);
}

void PlanCache::store(const Problem& problem, const Entry& entry, uint64_t generation) {
  const std::lock_guard lock(mutex_);
  if (generation == generation_) plans_.put(problem, entry);
}

void PlanCache::add_tuned(const TunedChoices& choices) {
  TunedChoices added;
  for (const auto& [problem, config] : choices) added[tuned_key(problem)] = config;
  const std::lock_guard lock(mutex_);
  for (const auto& [key, config] : added) tuned_[key] = config;
  plans_.erase_if([&](const Problem& problem) {
    const Problem key = tuned_key(problem);
    return added.contains(key) || added.contains(at_edge(key));
  });
  ++generation_;
}

bool PlanCache::is_tuned(const Problem& problem) {
  const std::lock_guard lock(mutex_);
  return tuned_.contains(tuned_key(problem));
}

TunedChoices PlanCache::tuned() {
  const std::lock_guard lock(mutex_);
  return tuned_;
}

CacheInfo PlanCache::info() {
  const std::lock_guard lock(mutex_);
  return {hits_, misses_, plans_.capacity(), plans_.size()};
}

void PlanCache::set_capacity(size_t capacity) {
  const std::lock_guard lock(mutex_);
  plans_.set_capacity(capacity);
}

void PlanCache::clear() {
  selector_.clear();
  const std::lock_guard lock(mutex_);
  plans_.clear();
  tuned_.clear();
  hits_ = misses_ = 0;
  ++generation_;
}

PlanCache& plan_cache() {
  static auto* const cache = new PlanCache(cublaslt());  // outlives threads that run at exit
  return *cache;
}

}  // namespace ltmatmul::lt
