// The thread-safe cache of plans by exact problem, and the tuned choices that override defaults.
#pragma once

#include <memory>
#include <mutex>
#include <unordered_map>

#include "lt/lru_cache.h"
#include "lt/plan.h"
#include "lt/selector.h"

namespace ltmatmul::lt {

struct CacheInfo {
  size_t hits = 0, misses = 0, capacity = 0, size = 0;
};

using TunedChoices = std::unordered_map<Problem, Config, ProblemHash>;

class PlanCache {
 public:
  static constexpr size_t kDefaultCapacity = 4096;

  explicit PlanCache(Library& library) : library_(library), selector_(library) {}

  // Null where no algorithm exists, which is remembered too.
  //
  // A new token count starts on its bucket's algorithm, whose tile can cost a quarter more GPU time
  // than the best one. Once the problem has run often enough to repay a question to the heuristic,
  // or when the stream is capturing it, it moves to a better tile that gives the same bits.
  std::shared_ptr<const Plan> find(const Problem& problem, cudaStream_t stream);

  // A choice for the problem at a bucket's edge serves the whole bucket. Choices are checked when
  // they are used, and one that fails is passed over.
  void add_tuned(const TunedChoices& choices);
  bool is_tuned(const Problem& problem);
  TunedChoices tuned();

  CacheInfo info();
  void set_capacity(size_t capacity);
  void clear();

  Selector& selector() { return selector_; }

 private:
  struct Entry {
    std::shared_ptr<const Plan> plan;
    int64_t uses_until_refined = 0;  // 0 once the plan is final
  };

  Entry build(const Problem& problem);
  std::optional<Algorithm> tuned_algorithm(const Problem& problem);
  void store(const Problem& problem, const Entry& entry, uint64_t generation);

  Library& library_;
  Selector selector_;
  std::mutex mutex_;  // never held while the library is asked
  LruCache<Problem, Entry, ProblemHash> plans_{kDefaultCapacity};
  TunedChoices tuned_;
  size_t hits_ = 0, misses_ = 0;
  uint64_t generation_ = 0;  // changes when plans that are being built become stale
};

// The cache over the loaded cuBLASLt.
PlanCache& plan_cache();

}  // namespace ltmatmul::lt
