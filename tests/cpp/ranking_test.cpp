#include "lt/ranking.h"

#include <gtest/gtest.h>

#include "problems.h"

namespace ltmatmul::lt {
namespace {

Configs ranked(const Problem& problem, const Configs& configs) {
  std::vector<Algorithm> algorithms = algorithms_of(configs);
  rank(problem, algorithms);
  return configs_of(algorithms);
}

TEST(Ranking, KeepsTheHeuristicsOrderAmongEquals) {
  Configs configs;
  for (int label = 40; label > 0; --label) configs.push_back(hopper(label));
  EXPECT_EQ(ranked(linear(100), configs), configs);
}

TEST(Ranking, SplitsThatRoundPartialSumsComeLast) {
  for (const auto scheme :
       {CUBLASLT_REDUCTION_SCHEME_INPLACE, CUBLASLT_REDUCTION_SCHEME_OUTPUT_TYPE}) {
    Config rounding = hopper(0, 2);
    rounding.reduction = scheme;
    const Configs configs{rounding, hopper(1, 2), hopper(2)};
    Problem problem = linear(100);
    problem.measured_gpu = 0;
    EXPECT_EQ(ranked(problem, configs), (Configs{hopper(1, 2), hopper(2), rounding}));
    problem.d.type = CUDA_R_32F;
    EXPECT_EQ(ranked(problem, configs), configs);
  }
}

TEST(Ranking, SpeedPreferencesApplyOnlyWhereTheyWereMeasured) {
  const Config outer_product{.id = 12};
  const Configs configs{hopper(0), outer_product};
  Problem problem = weight_gradient(1);
  EXPECT_EQ(ranked(problem, configs).front(), outer_product);
  problem.measured_gpu = 0;
  EXPECT_EQ(ranked(problem, configs), configs);
}

TEST(Proposals, AFewTokensGetTheUnsplitTwin) {
  EXPECT_EQ(propose(linear(64), hopper(7, 4)), unsplit_twin(7));
  EXPECT_EQ(propose(linear(65), hopper(7, 4)), std::nullopt);
  EXPECT_EQ(propose(linear(64), hopper(7, 5)), std::nullopt);
  EXPECT_EQ(propose(linear(64, 4096, 1024), hopper(7, 4)), std::nullopt);
}

TEST(Proposals, ALongKStaysSplitExceptUnderInvariance) {
  Problem problem = linear(8, 8192);
  EXPECT_EQ(propose(problem, hopper(7, 2)), std::nullopt);
  problem.batch_invariant = 1;
  EXPECT_EQ(propose(problem, hopper(7, 2)), unsplit_twin(7));
}

TEST(Proposals, AShortKGetsAShallowerStage) {
  const Config deep{.id = 23, .stages = CUBLASLT_MATMUL_STAGES_64x1};
  const Config shallow{.id = 23, .stages = CUBLASLT_MATMUL_STAGES_32x1};
  EXPECT_EQ(propose(linear(65536, 32, 10), deep), shallow);
  EXPECT_EQ(propose(linear(65536, 34, 10), deep), std::nullopt);
  EXPECT_EQ(propose(linear(65536, 32, 10), shallow), std::nullopt);
}

TEST(Proposals, TilesTakeTurnsOnlyOverSeveralWaves) {
  EXPECT_EQ(propose(linear(8192, 1024), hopper(0)), taking_turns(CUBLASLT_MATMUL_TILE_128x160));
  Problem problem = linear(1024, 1024);
  EXPECT_EQ(propose(problem, hopper(0)), std::nullopt);
  problem.multiprocessors = 16;
  EXPECT_EQ(propose(problem, hopper(0)), taking_turns(CUBLASLT_MATMUL_TILE_128x128));
}

TEST(Proposals, TheHeuristicsTilesStayOverALongKOrIfTheyFillTheirWaves) {
  Config first = hopper(0);
  first.tile = CUBLASLT_MATMUL_TILE_128x256;
  EXPECT_EQ(propose(linear(8448, 6144), first), std::nullopt);
  EXPECT_NE(propose(linear(8448, 1024), first), std::nullopt);
  EXPECT_NE(propose(linear(8448, 6144), hopper(0)), std::nullopt);
  EXPECT_EQ(propose(linear(8448, 8192), hopper(0)), std::nullopt);
}

TEST(Proposals, NeedMoreThanAMarginalGain) {
  EXPECT_EQ(propose(linear(604, 2560, 151936), hopper(0)), std::nullopt);
  EXPECT_EQ(propose(linear(640, 2560, 151936), hopper(0)),
            taking_turns(CUBLASLT_MATMUL_TILE_128x160));
}

TEST(Proposals, TheNarrowestTileNeedsAWeightThatFitsInL2) {
  EXPECT_EQ(propose(linear(384, 896, 151936), hopper(0)), std::nullopt);
  EXPECT_EQ(propose(linear(896, 896, 28672), hopper(0)),
            taking_turns(CUBLASLT_MATMUL_TILE_128x128));
}

TEST(Proposals, ASmallGemmKeepsItsTiles) {
  EXPECT_EQ(propose(linear(8192, 256), hopper(0)), std::nullopt);
  EXPECT_NE(propose(linear(16384, 256), hopper(0)), std::nullopt);
}

TEST(Proposals, TheWidestTileNeedsAnUntransposedWeight) {
  Problem problem = linear(5808, 1024);  // eight full waves of it
  EXPECT_NE(propose(problem, hopper(0)), taking_turns(CUBLASLT_MATMUL_TILE_128x176));
  problem.op_a = CUBLAS_OP_N;
  EXPECT_EQ(propose(problem, hopper(0)), taking_turns(CUBLASLT_MATMUL_TILE_128x176));
}

TEST(Proposals, AreMadeOnlyForWhatWasMeasured) {
  const Problem measured = linear(8192, 1024);
  Problem other_gpu = measured;
  other_gpu.measured_gpu = 0;
  Problem fp32 = measured;
  fp32.a.type = CUDA_R_32F;
  Problem batched = measured;
  batched.batch = 2;
  Problem with_aux = measured;
  with_aux.epilogue = Epilogue::kGeluAux;
  for (const Problem& problem : {other_gpu, fp32, batched, with_aux, linear(8192, 128)}) {
    EXPECT_EQ(propose(problem, hopper(0)), std::nullopt) << problem;
  }
  EXPECT_EQ(propose(measured, {.id = kOtherFamily}), std::nullopt);
}

}  // namespace
}  // namespace ltmatmul::lt
