// A cuBLASLt whose answers the test sets, and which records what it was asked.
#pragma once

#include <algorithm>
#include <atomic>
#include <functional>
#include <mutex>
#include <optional>
#include <vector>

#include "lt/library.h"
#include "problems.h"

namespace ltmatmul::lt {

class FakeLibrary final : public Library {
 public:
  // By default the one suggestion is labelled with the n that was asked about.
  std::function<Configs(const Problem&)> heuristic = [](const Problem& problem) {
    return Configs{hopper(problem.n)};
  };
  std::function<std::optional<size_t>(const Problem&, const Config&)> workspace =
      [](const Problem&, const Config&) { return 0; };
  bool can_rebuild = true;
  bool has_clusters = false;  // every proposal needs one, and hopper() has none
  bool capturing = false;
  std::atomic<int> checks = 0;

  void always_suggest(const Configs& configs) {
    heuristic = [configs](const Problem&) { return configs; };
  }

  // The n of each problem that the heuristic was asked about.
  std::vector<int64_t> asked() {
    const std::lock_guard lock(mutex_);
    return asked_;
  }

  std::vector<Algorithm> suggest(const Problem& problem, int count) override {
    {
      const std::lock_guard lock(mutex_);
      asked_.push_back(problem.n);
    }
    Configs configs = heuristic(problem);
    configs.resize(std::min<size_t>(configs.size(), count));
    std::vector<Algorithm> algorithms = algorithms_of(configs);
    for (Algorithm& algorithm : algorithms) {
      algorithm.workspace_bytes = workspace(problem, algorithm.config).value_or(0);
    }
    return algorithms;
  }

  std::optional<size_t> check(const Problem& problem, const Algorithm& algorithm) override {
    ++checks;
    return workspace(problem, algorithm.config);
  }

  std::optional<Algorithm> rebuild(const Problem& /*problem*/, const Config& config) override {
    if (!can_rebuild || (config.cluster != 0 && !has_clusters)) return std::nullopt;
    return Algorithm{.config = config};
  }

  bool is_capturing(cudaStream_t /*stream*/) override { return capturing; }

 private:
  std::mutex mutex_;
  std::vector<int64_t> asked_;
};

}  // namespace ltmatmul::lt
