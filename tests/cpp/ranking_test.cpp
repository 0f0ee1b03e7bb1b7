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

}  // namespace
}  // namespace ltmatmul::lt
