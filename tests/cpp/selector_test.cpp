#include "lt/selector.h"

#include <gtest/gtest.h>

#include <cstdlib>

#include "fake_library.h"
#include "lt/error.h"

namespace ltmatmul::lt {
namespace {

using Counts = std::vector<int64_t>;

class SelectorTest : public testing::Test {
 protected:
  std::optional<Config> choose(const Problem& problem) {
    const auto chosen = selector.choose(problem);
    return chosen ? std::optional(chosen->config) : std::nullopt;
  }

  Config refine(const Problem& problem, const Config& chosen) {
    return selector.refine(problem, {.config = chosen}).config;
  }

  static Problem invariant(int64_t tokens) {
    Problem problem = linear(tokens);
    problem.batch_invariant = 1;
    return problem;
  }

  FakeLibrary library;
  Selector selector{library};
};

TEST_F(SelectorTest, AsksOnceForABucketAtItsEdge) {
  for (int64_t tokens = 2049; tokens <= 2560; ++tokens) {
    ASSERT_EQ(choose(linear(tokens)), hopper(2560));
  }
  EXPECT_EQ(library.asked(), Counts{2560});
}

TEST_F(SelectorTest, AsksOnceForMergedBuckets) {
  for (int64_t tokens = 65; tokens <= 128; ++tokens) ASSERT_EQ(choose(linear(tokens)), hopper(128));
  EXPECT_EQ(library.asked(), Counts{128});
}

TEST_F(SelectorTest, ALongSumWithFewOutputsHasNoBucket) {
  const auto down = [](int64_t tokens) { return linear(tokens, 8192, 1024); };
  for (const int64_t tokens : {258, 259, 768}) EXPECT_EQ(choose(down(tokens)), hopper(tokens));
  EXPECT_EQ(choose(down(769)), hopper(1024));
  EXPECT_EQ(library.asked(), (Counts{258, 259, 768, 1024}));
  EXPECT_FALSE(Selector::can_refine(down(258), hopper(0)));
  EXPECT_EQ(choose(linear(2049, 151936, 1024)), hopper(2560));  // its tiles fill the GPU
}

TEST_F(SelectorTest, ALongSumWithBiasIsAskedAboutWithASmallWorkspace) {
  library.heuristic = [](const Problem& problem) {
    return Configs{hopper(0, problem.workspace_limit > 1 << 20 ? 2 : 1)};
  };
  Problem problem = linear(160, 8192, 3072);
  problem.workspace_limit = 32 << 20;
  EXPECT_EQ(choose(problem), hopper(0, 2));
  problem.epilogue = Epilogue::kBias;
  EXPECT_EQ(choose(problem), hopper(0));
  Problem unaligned = problem;
  unaligned.m = 50;
  EXPECT_EQ(choose(unaligned), hopper(0, 2));
  problem.measured_gpu = 0;
  EXPECT_EQ(choose(problem), hopper(0, 2));
}

TEST_F(SelectorTest, SoAreAFewTokensOfAWideLayerWithBiasOverALongK) {
  library.heuristic = [](const Problem& problem) {
    return Configs{hopper(problem.n, problem.workspace_limit > 1 << 20 ? 2 : 1)};
  };
  Problem problem = linear(18, 8192, 10240);
  problem.workspace_limit = 32 << 20;
  EXPECT_EQ(choose(problem), hopper(32, 2));
  problem.epilogue = Epilogue::kBias;
  EXPECT_EQ(choose(problem), hopper(18));
  problem.n = 64;
  EXPECT_EQ(choose(problem), hopper(64));
  problem.n = 65;
  EXPECT_EQ(choose(problem), hopper(128, 2));
  problem.n = 18;
  problem.k = 6144;
  EXPECT_EQ(choose(problem), hopper(32, 2));
}

TEST_F(SelectorTest, AnUnalignedLayerWithBiasWidensItsSumsInTheWholeWorkspace) {
  library.heuristic = [](const Problem& problem) {
    Config rounding = hopper(problem.workspace_limit >> 20, 2);
    rounding.reduction = CUBLASLT_REDUCTION_SCHEME_INPLACE;
    return Configs{rounding};
  };
  library.workspace = [](const Problem&, const Config& config) {
    return config.reduction == CUBLASLT_REDUCTION_SCHEME_INPLACE ? 0 : 16 << 20;
  };
  Problem problem = linear(37, 1280, 51866);
  problem.workspace_limit = 32 << 20;
  problem.epilogue = Epilogue::kBias;
  EXPECT_EQ(choose(problem), hopper(1, 2));
}

TEST_F(SelectorTest, AnUnalignedLayerHasNoBucket) {
  EXPECT_EQ(choose(linear(2, 768, 50257)), hopper(2));
  EXPECT_EQ(choose(linear(2, 768, 50264)), hopper(8));

  library.heuristic = [](const Problem& problem) { return Configs{hopper(problem.k)}; };
  Problem gradient = weight_gradient(100);
  EXPECT_EQ(choose(gradient), hopper(128));
  gradient.n = 10;
  EXPECT_EQ(choose(gradient), hopper(100));
}

TEST_F(SelectorTest, AnUnalignedLayerKeepsItsSplitButNotItsRoundedSums) {
  const Config wide{
      .id = kOtherFamily, .splits = 4, .reduction = CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE};
  Config rounding = wide;
  rounding.reduction = CUBLASLT_REDUCTION_SCHEME_OUTPUT_TYPE;
  const Config unsplit{.id = kOtherFamily};
  library.always_suggest({rounding, unsplit});
  EXPECT_EQ(choose(linear(8, 8192, 50)), wide);
  EXPECT_EQ(choose(linear(8, 8192, 56)), unsplit);
  library.can_rebuild = false;
  EXPECT_EQ(choose(linear(8, 8192, 50)), unsplit);
}

TEST_F(SelectorTest, ChoicesDoNotDependOnHistory) {
  for (const int64_t tokens : {100, 97, 112, 5000, 1, 99}) {
    const Algorithm fresh = Selector(library).choose(linear(tokens)).value_or(Algorithm{});
    EXPECT_EQ(choose(linear(tokens)), fresh.config);
    selector.candidates(linear(tokens), 4);
  }
}

TEST_F(SelectorTest, ClearingForgetsBuckets) {
  choose(linear(100));
  selector.clear();
  choose(linear(100));
  EXPECT_EQ(library.asked(), (Counts{128, 128}));
}

TEST_F(SelectorTest, FiltersTheBucketsAlgorithmsForTheExactSize) {
  library.always_suggest({hopper(0, 2), hopper(1)});
  EXPECT_EQ(choose(weight_gradient(2560)), hopper(0, 2));
  EXPECT_EQ(choose(weight_gradient(2049)), hopper(1));
  EXPECT_EQ(choose(weight_gradient(2050)), hopper(0, 2));
  EXPECT_EQ(library.asked().size(), 1);
}

TEST_F(SelectorTest, AsksForTheExactSizeWhenTheBucketsAlgorithmsCannotRunIt) {
  library.workspace = [](const Problem& problem, const Config& config) {
    return config == hopper(problem.n) ? std::optional<size_t>(0) : std::nullopt;
  };
  Problem problem = linear(100);
  problem.measured_gpu = 0;  // and so checked
  EXPECT_EQ(choose(problem), hopper(100));
  EXPECT_EQ(library.asked(), (Counts{128, 100}));
}

TEST_F(SelectorTest, AsksWithoutSplitKWhenTheFilterRefusesEverySuggestion) {
  library.heuristic = [](const Problem& problem) {
    return Configs{problem.reduction_mask == CUBLASLT_REDUCTION_SCHEME_NONE ? hopper(1)
                                                                            : hopper(0, 2)};
  };
  EXPECT_EQ(choose(weight_gradient(2049)), hopper(1));
}

TEST_F(SelectorTest, AStoredSplitNeedsACountAndOneWayToReduce) {
  const Problem problem = linear(16);
  const auto admits = [&](int64_t splits, int64_t reduction, int64_t family = kHopperFamily) {
    Config config = hopper(0);
    config.id = family;
    config.splits = splits;
    config.reduction = reduction;
    return selector.admit(problem, config).has_value();
  };
  constexpr int64_t kInFloat = CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE;
  EXPECT_TRUE(admits(2, kInFloat));
  EXPECT_FALSE(admits(2, CUBLASLT_REDUCTION_SCHEME_NONE));
  EXPECT_FALSE(admits(2, CUBLASLT_REDUCTION_SCHEME_MASK));
  EXPECT_FALSE(admits(problem.k + 1, kInFloat, 43));
  EXPECT_TRUE(admits(-1, kInFloat, 43));
  EXPECT_FALSE(admits(-2, kInFloat, 43));
  EXPECT_FALSE(admits(-1, kInFloat));
}

// NOLINTBEGIN(concurrency-mt-unsafe)
TEST_F(SelectorTest, AnySignOfMpsGivesClustersOfTwo) {
  const Config four = unsplit_twin(0);
  Config two = four;
  two.cluster = CUBLASLT_CLUSTER_SHAPE_2x1x1;
  library.has_clusters = true;
  library.always_suggest({four});

  EXPECT_EQ(choose(linear(16)), four);
  for (const char* name : {"CUDA_MPS_ACTIVE_THREAD_PERCENTAGE", "CUDA_MPS_PIPE_DIRECTORY"}) {
    setenv(name, "100", 1);
    library.can_rebuild = true;
    selector.clear();
    EXPECT_EQ(choose(linear(16)), two) << name;
    library.can_rebuild = false;
    selector.clear();
    EXPECT_EQ(choose(linear(16)), std::nullopt) << name;
    unsetenv(name);
  }
}
// NOLINTEND(concurrency-mt-unsafe)

TEST_F(SelectorTest, AGreenContextGivesClustersOfTwoInEveryFamily) {
  library.has_clusters = true;
  for (const int64_t family : {kHopperFamily, kOtherFamily}) {
    const Config four{.id = family, .cluster = CUBLASLT_CLUSTER_SHAPE_4x1x1};
    const Config two{.id = family, .cluster = CUBLASLT_CLUSTER_SHAPE_2x1x1};
    library.always_suggest({four});
    selector.clear();
    EXPECT_EQ(choose(sharing(linear(16), 132, 100)), four);
    EXPECT_EQ(choose(sharing(linear(16), 32, 0)), two);
  }
  library.always_suggest({{.id = kOtherFamily}});
  EXPECT_EQ(choose(sharing(linear(16), 16, 0)), Config{.id = kOtherFamily});
}

TEST_F(SelectorTest, PrefersNothingToAFaultyAlgorithm) {
  library.always_suggest({hopper(0, 2)});
  EXPECT_EQ(choose(weight_gradient(2049)), std::nullopt);
  EXPECT_TRUE(selector.candidates(weight_gradient(2049), 4).empty());
}

TEST_F(SelectorTest, WorkspaceIsThatOfTheExactSizeAndWithinTheLimit) {
  library.always_suggest({hopper(0), hopper(1)});
  library.workspace = [](const Problem& problem, const Config& config) {
    return config == hopper(0) ? problem.n : 0;
  };
  Problem problem = linear(100);
  problem.workspace_limit = 100;
  EXPECT_EQ(selector.choose(problem).value_or(Algorithm{}).workspace_bytes, 100);
  problem.workspace_limit = 99;
  EXPECT_EQ(choose(problem), hopper(1));
}

TEST_F(SelectorTest, SkipsTheCheckOfAnAlignedUnsplitAlgorithmWithoutWorkspace) {
  EXPECT_EQ(choose(linear(99)), hopper(128));
  EXPECT_EQ(library.checks, 0);
}

TEST_F(SelectorTest, ChecksEveryOtherProblem) {
  library.always_suggest({hopper(0), hopper(1)});
  library.workspace = [](const Problem&, const Config& config) {
    return config == hopper(0) ? std::nullopt : std::optional<size_t>(0);
  };
  Problem unmeasured = linear(100);
  unmeasured.measured_gpu = 0;
  Problem scaled = linear(100);
  scaled.a_scale = 1;
  const Problem one_output = linear(100, 4096, 1);  // m = 1
  for (const Problem& problem : {one_output, linear(100, 4096, 4092), linear(100, 4092),
                                 weight_gradient(104), unmeasured, scaled, invariant(100)}) {
    EXPECT_EQ(choose(problem), hopper(1)) << problem;
  }
}

TEST_F(SelectorTest, ChecksEveryOtherAlgorithm) {
  library.workspace = [](const Problem& problem, const Config& config) -> std::optional<size_t> {
    if (problem.n == 100 && config != hopper(1)) return std::nullopt;
    return config == hopper(2) ? 64 : 0;
  };
  for (const Config& first : {Config{.id = kOtherFamily}, hopper(0, 2), hopper(2)}) {
    selector.clear();
    library.always_suggest({first, hopper(1)});
    EXPECT_EQ(choose(linear(100)), hopper(1)) << first;
  }
}

TEST_F(SelectorTest, SkippingTheCheckDoesNotSkipTheFilter) {
  library.always_suggest({hopper(0), {.id = kOtherFamily}});
  Problem problem = linear(100);
  problem.b.ld = int64_t{1} << 30;  // rows of 2 GiB
  EXPECT_EQ(choose(problem), Config{.id = kOtherFamily});
}

TEST_F(SelectorTest, AProposalComesBeforeTheHeuristicsChoice) {
  library.has_clusters = true;
  library.always_suggest({hopper(0)});
  EXPECT_EQ(configs_of(selector.candidates(linear(8192, 1024), 4)),
            (Configs{taking_turns(CUBLASLT_MATMUL_TILE_128x160), hopper(0)}));
  library.always_suggest({hopper(0, 2)});
  EXPECT_EQ(configs_of(selector.candidates(linear(8), 4)),
            (Configs{unsplit_twin(0), hopper(0, 2)}));
}

TEST_F(SelectorTest, AProposalThatTheLibraryLacksOrRejectsIsDropped) {
  library.always_suggest({hopper(0, 2)});
  EXPECT_EQ(choose(linear(8)), hopper(0, 2));
  selector.clear();
  library.has_clusters = true;
  library.workspace = [](const Problem&, const Config& config) {
    return config == unsplit_twin(0) ? std::nullopt : std::optional<size_t>(0);
  };
  EXPECT_EQ(choose(linear(8)), hopper(0, 2));
}

TEST_F(SelectorTest, SplitsObeyTheReductionMask) {
  Config in_place = hopper(0, 2);
  in_place.reduction = CUBLASLT_REDUCTION_SCHEME_INPLACE;
  Config without_scheme = hopper(0, 2);
  without_scheme.reduction = CUBLASLT_REDUCTION_SCHEME_NONE;
  Problem problem = linear(128);
  EXPECT_TRUE(selector.admit(problem, in_place));

  problem.reduction_mask = CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE;
  EXPECT_FALSE(selector.admit(problem, in_place));
  EXPECT_TRUE(selector.admit(problem, hopper(0, 2)));

  problem.reduction_mask = CUBLASLT_REDUCTION_SCHEME_NONE;
  EXPECT_FALSE(selector.admit(problem, hopper(0, 2)));
  EXPECT_FALSE(selector.admit(problem, without_scheme));
  EXPECT_TRUE(selector.admit(problem, hopper(0)));
}

TEST_F(SelectorTest, RefinesOnlyToAnAlgorithmWithTheSameBits) {
  Config other_family = hopper(1, 2);
  other_family.id = kOtherFamily;
  Config other_stages = hopper(2, 2);
  other_stages.stages = CUBLASLT_MATMUL_STAGES_128xAUTO;
  Config other_reduction = hopper(3, 2);
  other_reduction.reduction = CUBLASLT_REDUCTION_SCHEME_INPLACE;
  Configs offered{other_family, other_stages, other_reduction, hopper(4), hopper(5, 4)};
  library.always_suggest(offered);
  EXPECT_EQ(refine(linear(100), hopper(0, 2)), hopper(0, 2));

  offered.push_back(hopper(6, 2));
  library.always_suggest(offered);
  EXPECT_EQ(refine(linear(100), hopper(0, 2)), hopper(6, 2));
}

TEST_F(SelectorTest, RefinesALayerWithBiasFromASmallWorkspace) {
  library.heuristic = [](const Problem& problem) {
    return Configs{hopper(problem.workspace_limit >> 20)};
  };
  Problem problem = linear(400, 9216, 2304);
  problem.workspace_limit = 32 << 20;
  EXPECT_EQ(refine(problem, hopper(0)), hopper(32));
  problem.epilogue = Epilogue::kBias;
  EXPECT_EQ(refine(problem, hopper(0)), hopper(1));
  problem.a.type = CUDA_R_8F_E4M3;  // not measured
  EXPECT_EQ(refine(problem, hopper(0)), hopper(32));
}

TEST_F(SelectorTest, InvarianceRefinesOnlyToTheFirstChoiceAmongAllSplits) {
  library.has_clusters = true;
  library.heuristic = [](const Problem& problem) {
    if (problem.reduction_mask == CUBLASLT_REDUCTION_SCHEME_NONE) return Configs{hopper(1)};
    return Configs{hopper(problem.n, problem.n < 100 ? 4 : 1), hopper(1)};
  };
  const auto refined = [&](int64_t tokens) {
    Problem problem = invariant(tokens);
    problem.reduction_mask = CUBLASLT_REDUCTION_SCHEME_NONE;
    return refine(problem, hopper(0));
  };
  EXPECT_EQ(refined(18), unsplit_twin(18));
  EXPECT_EQ(refined(72), hopper(0));  // too many tokens for a twin
  EXPECT_EQ(refined(100), hopper(100));
}

TEST_F(SelectorTest, RefinesOnlyInsideABucketWhereEqualBitsAreKnown) {
  Problem unmeasured = linear(100);
  unmeasured.measured_gpu = 0;
  EXPECT_TRUE(Selector::can_refine(linear(100), hopper(0)));
  EXPECT_TRUE(Selector::can_refine(linear(112), hopper(0)));  // an edge inside a merged bucket
  EXPECT_FALSE(Selector::can_refine(linear(128), hopper(0)));
  EXPECT_FALSE(Selector::can_refine(linear(100), {.id = kOtherFamily}));
  EXPECT_FALSE(Selector::can_refine(unmeasured, hopper(0)));
  EXPECT_FALSE(Selector::can_refine(weight_gradient(100), hopper(0)));
}

TEST_F(SelectorTest, InvarianceTakesTheNearestTileWithTheReferencesSplit) {
  library.heuristic = [](const Problem& problem) {
    return Configs{hopper(problem.n, problem.n <= 64 ? 4 : 1)};
  };
  EXPECT_EQ(choose(linear(1)), hopper(1, 4));
  EXPECT_EQ(choose(invariant(1)), hopper(128));
  EXPECT_EQ(choose(invariant(64)), hopper(128));
  EXPECT_EQ(choose(invariant(100)), hopper(128));
  EXPECT_EQ(choose(invariant(1100)), hopper(1280));
  EXPECT_EQ(choose(invariant(8192)), hopper(8192));
}

TEST_F(SelectorTest, InvarianceAsksForSplitsToReachTheirUnsplitTwins) {
  library.has_clusters = true;
  library.heuristic = [](const Problem& problem) {
    const bool splits = problem.n <= 64 && problem.reduction_mask != CUBLASLT_REDUCTION_SCHEME_NONE;
    return Configs{splits ? hopper(problem.n, 4) : hopper(0)};
  };
  Problem problem = invariant(8);
  problem.reduction_mask = CUBLASLT_REDUCTION_SCHEME_NONE;
  EXPECT_EQ(choose(problem), unsplit_twin(8));
}

TEST_F(SelectorTest, InvarianceUsesOneAlgorithmWhereEqualBitsAreUnknown) {
  library.heuristic = [](const Problem& problem) {
    return Configs{hopper(problem.n + problem.b.alignment + problem.b.ld)};
  };
  Problem problem = invariant(1);
  problem.measured_gpu = 0;
  const auto first = choose(problem);
  ASSERT_TRUE(first);
  // Another slice of the same activations.
  problem.n = 8192;
  problem.b.alignment = 16;
  problem.b.ld *= 2;
  EXPECT_EQ(choose(problem), first);
}

TEST_F(SelectorTest, InvarianceKeepsItsBitsUnderACarveOut) {
  library.heuristic = [](const Problem& problem) {
    return Configs{{.id = kOtherFamily, .tile = problem.multiprocessors}};
  };
  EXPECT_NE(choose(sharing(linear(1), 132, 32)), choose(linear(1)));
  EXPECT_EQ(choose(sharing(invariant(1), 132, 32)), choose(invariant(1)));
}

TEST_F(SelectorTest, InvarianceFailsRatherThanChangeTheBits) {
  library.heuristic = [](const Problem& problem) {
    return Configs{problem.n == 1 ? Config{.id = kOtherFamily} : hopper(0)};
  };
  library.workspace = [](const Problem& problem, const Config& config) {
    return problem.n == 1 && config == hopper(0) ? std::nullopt : std::optional<size_t>(0);
  };
  EXPECT_THROW(choose(invariant(1)), LibraryError);
}

TEST_F(SelectorTest, CandidatesStartWithTheRefinedDefaultAndAreDistinctAndSafe) {
  library.heuristic = [](const Problem& problem) {
    if (problem.n == 128) return Configs{hopper(0)};
    return Configs{hopper(1, 2), hopper(2, 9), hopper(3), hopper(4), hopper(4)};
  };
  EXPECT_EQ(configs_of(selector.candidates(linear(100, 4616), 10)),
            (Configs{hopper(3), hopper(1, 2), hopper(4)}));
}

TEST_F(SelectorTest, CandidatesKeepTheirPositionsWhenMoreAreAskedFor) {
  // Ranking moves every other one to the end of whatever list it is given.
  Configs offered;
  for (int label = 0; label < 50; ++label) {
    offered.push_back(hopper(label, 2));
    if (label % 2 == 1) offered.back().reduction = CUBLASLT_REDUCTION_SCHEME_INPLACE;
  }
  library.always_suggest(offered);
  const Configs all = configs_of(selector.candidates(linear(128), 100));
  ASSERT_EQ(all.size(), offered.size());
  for (int count = 0; count <= 50; ++count) {
    EXPECT_EQ(configs_of(selector.candidates(linear(128), count)),
              Configs(all.begin(), all.begin() + count));
  }
}

}  // namespace
}  // namespace ltmatmul::lt
