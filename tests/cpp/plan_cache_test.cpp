#include "lt/plan_cache.h"

#include <gtest/gtest.h>

#include <atomic>
#include <latch>
#include <random>
#include <thread>
#include <vector>

#include "fake_library.h"
#include "lt/buckets.h"
#include "lt/error.h"

namespace ltmatmul::lt {
namespace {

class PlanCacheTest : public testing::Test {
 protected:
  std::shared_ptr<const Plan> find(const Problem& problem) { return cache.find(problem, nullptr); }

  std::optional<Config> config(const Problem& problem) {
    const auto plan = find(problem);
    return plan ? std::optional(plan->algorithm().config) : std::nullopt;
  }

  int uses_until_refined(const Problem& problem) {
    int uses = 1;
    while (uses < kManyUses && config(problem) != hopper(problem.n)) ++uses;
    return uses;
  }

  static constexpr int kManyUses = 10'000;
  FakeLibrary library;
  PlanCache cache{library};
};

TEST_F(PlanCacheTest, CountsHitsAndMisses) {
  const auto plan = find(linear(128));
  EXPECT_EQ(find(linear(128)), plan);
  EXPECT_NE(find(linear(256)), plan);
  const CacheInfo info = cache.info();
  EXPECT_EQ(info.hits, 1);
  EXPECT_EQ(info.misses, 2);
  EXPECT_EQ(info.size, 2);
  EXPECT_EQ(info.capacity, PlanCache::kDefaultCapacity);
}

TEST_F(PlanCacheTest, RemembersThatNoAlgorithmExists) {
  library.always_suggest({});
  EXPECT_EQ(find(linear(100)), nullptr);
  const auto asked = library.asked();
  EXPECT_EQ(find(linear(100)), nullptr);
  EXPECT_EQ(library.asked(), asked);
  EXPECT_EQ(cache.info().hits, 1);
}

TEST_F(PlanCacheTest, DoesNotRememberALibraryFault) {
  library.heuristic = [](const Problem&) -> Configs { throw LibraryError("fault"); };
  EXPECT_THROW(find(linear(128)), LibraryError);
  library.always_suggest({hopper(0)});
  EXPECT_EQ(config(linear(128)), hopper(0));
}

TEST_F(PlanCacheTest, AnEvictedPlanLivesAsLongAsItsUser) {
  cache.set_capacity(1);
  const auto plan = find(linear(128));
  find(linear(256));
  EXPECT_EQ(plan.use_count(), 1);
  EXPECT_EQ(plan->problem(), linear(128));
  EXPECT_NE(find(linear(128)), plan);
}

TEST_F(PlanCacheTest, CapacityZeroStillServes) {
  cache.set_capacity(0);
  EXPECT_EQ(config(linear(128)), hopper(128));
  EXPECT_EQ(config(linear(128)), hopper(128));
  EXPECT_EQ(cache.info().misses, 2);
  EXPECT_EQ(cache.info().size, 0);
}

TEST_F(PlanCacheTest, ClearingForgetsEverythingButTheCapacity) {
  cache.set_capacity(7);
  cache.add_tuned({{linear(256), hopper(0)}});
  find(linear(128));
  find(linear(128));
  cache.clear();
  const CacheInfo info = cache.info();
  EXPECT_EQ(info.hits + info.misses + info.size, 0);
  EXPECT_EQ(info.capacity, 7);
  EXPECT_TRUE(cache.tuned().empty());
  library.always_suggest({hopper(1)});
  EXPECT_EQ(config(linear(128)), hopper(1));
}

TEST_F(PlanCacheTest, ATunedEdgeReplacesThePlansOfItsBucketAlone) {
  find(linear(100));
  const auto elsewhere = find(linear(128));
  cache.add_tuned({{linear(112), hopper(0)}});
  EXPECT_TRUE(cache.is_tuned(linear(112)));
  EXPECT_FALSE(cache.is_tuned(linear(128)));
  EXPECT_EQ(config(linear(100)), hopper(0));
  EXPECT_EQ(find(linear(128)), elsewhere);
}

TEST_F(PlanCacheTest, ATunedChoiceDoesNotSpreadOverMergedBuckets) {
  ASSERT_EQ(bucket_of(linear(100)), linear(128));
  cache.add_tuned({{linear(128), hopper(0)}});
  EXPECT_EQ(config(linear(113)), hopper(0));
  EXPECT_EQ(config(linear(100)), hopper(128));
}

TEST_F(PlanCacheTest, AnExactTunedChoiceComesBeforeTheBuckets) {
  cache.add_tuned({{linear(112), hopper(0)}, {linear(100), hopper(1)}});
  EXPECT_EQ(config(linear(100)), hopper(1));
}

TEST_F(PlanCacheTest, ATunedChoiceIsFilteredForEachExactSize) {
  library.always_suggest({hopper(1)});
  cache.add_tuned({{weight_gradient(2560), hopper(0, 2)}});
  EXPECT_EQ(config(weight_gradient(2050)), hopper(0, 2));
  EXPECT_EQ(config(weight_gradient(2049)), hopper(1));
}

TEST_F(PlanCacheTest, ATunedChoiceThatCannotRunIsPassedOver) {
  cache.add_tuned({{linear(128), hopper(0)}, {linear(256), hopper(0)}});
  library.can_rebuild = false;
  EXPECT_EQ(config(linear(128)), hopper(128));
  library.can_rebuild = true;
  library.workspace = [](const Problem&, const Config& config) {
    return config == hopper(0) ? kWorkspaceLimit + 1 : 0;
  };
  EXPECT_EQ(config(linear(256)), hopper(256));
}

TEST_F(PlanCacheTest, AChoiceServesTheCountOfMultiprocessorsThatItWasTunedFor) {
  const Problem carved = sharing(linear(128), 132, 100);
  const Problem green = sharing(linear(128), 32, 0);
  library.has_clusters = true;
  cache.add_tuned({{linear(128), hopper(0)}});
  EXPECT_EQ(config(carved), hopper(128));
  EXPECT_FALSE(cache.is_tuned(carved));

  cache.add_tuned({{carved, unsplit_twin(1)}});
  EXPECT_TRUE(cache.is_tuned(carved));
  EXPECT_EQ(config(carved), unsplit_twin(1));
  EXPECT_EQ(config(with_tokens(carved, 120)), unsplit_twin(1));
  EXPECT_EQ(config(linear(128)), hopper(0));
  EXPECT_EQ(config(green).value_or(Config{}).cluster, CUBLASLT_CLUSTER_SHAPE_2x1x1);

  Problem stored = linear(128);
  stored.multiprocessors = 32;
  EXPECT_EQ(cache.tuned().at(stored), unsplit_twin(1));
}

TEST_F(PlanCacheTest, BatchInvarianceIgnoresTunedChoices) {
  Problem problem = linear(128);
  problem.batch_invariant = 1;
  cache.add_tuned({{problem, hopper(0, 2)}});
  EXPECT_EQ(config(problem), hopper(128));
}

TEST_F(PlanCacheTest, APlanBuiltWhileAChoiceArrivesIsNotKept) {
  library.heuristic = [&](const Problem& problem) {
    cache.add_tuned({{problem, hopper(0)}});
    return Configs{hopper(1)};
  };
  EXPECT_EQ(config(linear(128)), hopper(1));
  EXPECT_EQ(config(linear(128)), hopper(0));
}

TEST_F(PlanCacheTest, RefinesOnceAfterRepeatedUse) {
  const int uses = uses_until_refined(linear(100));
  EXPECT_GT(uses, 1);
  EXPECT_LT(uses, kManyUses);
  const auto refined = find(linear(100));
  for (int use = 0; use < 1000; ++use) ASSERT_EQ(find(linear(100)), refined);
  EXPECT_EQ(library.asked(), (std::vector<int64_t>{128, 100}));
}

TEST_F(PlanCacheTest, LongProblemsAreRefinedSooner) {
  EXPECT_LT(uses_until_refined(linear(10'000)), uses_until_refined(linear(100)));
}

TEST_F(PlanCacheTest, CaptureRefinesAtOnce) {
  EXPECT_EQ(config(linear(100)), hopper(128));
  library.capturing = true;
  EXPECT_EQ(config(linear(100)), hopper(100));
  EXPECT_EQ(config(linear(101)), hopper(101));
}

TEST_F(PlanCacheTest, ATunedChoiceIsNeverRefined) {
  cache.add_tuned({{linear(112), hopper(0)}});
  library.capturing = true;
  EXPECT_EQ(config(linear(100)), hopper(0));
}

TEST_F(PlanCacheTest, ThreadsGetTheirOwnProblemsPlanWhileTheCacheChurns) {
  constexpr int kThreads = 8;
  std::latch start(kThreads);
  std::atomic<int> wrong = 0;
  const auto work = [&](int seed) {
    std::minstd_rand random(seed);
    start.arrive_and_wait();
    for (int step = 0; step < 3000; ++step) {
      // Long problems, which are refined after a few uses.
      const Problem problem = linear(8180 + static_cast<int64_t>(random() % 24));
      const auto plan = find(problem);
      if (step % 50 == 0) cache.set_capacity(random() % 32);
      if (step % 170 == 0) cache.add_tuned({{bucket_of(problem), hopper(0)}});
      if (step % 230 == 0) cache.clear();
      const Config& used = plan->algorithm().config;
      const bool expected =
          used == hopper(problem.n) || used == hopper(bucket_edge(problem.n)) || used == hopper(0);
      const CacheInfo info = cache.info();
      if (plan->problem() != problem || !expected || info.size > info.capacity) ++wrong;
    }
  };
  std::vector<std::jthread> threads;
  threads.reserve(kThreads);
  for (int seed = 1; seed <= kThreads; ++seed) threads.emplace_back(work, seed);
  threads.clear();
  EXPECT_EQ(wrong, 0);
}

}  // namespace
}  // namespace ltmatmul::lt
