#include "lt/hazards.h"

#include <gtest/gtest.h>

#include <map>

#include "lt/since_12_9.h"
#include "problems.h"

namespace ltmatmul::lt {
namespace {

bool refuses_split(int64_t k, int64_t splits, int64_t stages = CUBLASLT_MATMUL_STAGES_64xAUTO) {
  return hazard(linear(16, k), {.id = kHopperFamily, .splits = splits, .stages = stages})
      .has_value();
}

TEST(DroppedTail, NeedsARemainderAfterWholeStages) {
  EXPECT_FALSE(refuses_split(3071, 3));
  EXPECT_FALSE(refuses_split(3072, 3));
  EXPECT_TRUE(refuses_split(3073, 3));
  EXPECT_TRUE(refuses_split(3074, 3));
  EXPECT_FALSE(refuses_split(3075, 3));
  EXPECT_FALSE(refuses_split(3076, 3));
  EXPECT_EQ(hazard(linear(16, 3073), hopper(0, 3)), "its split of K drops the last columns");
}

TEST(DroppedTail, FollowsTheStageSize) {
  const std::map<int64_t, int64_t> sizes{
      {CUBLASLT_MATMUL_STAGES_16x1, 16},      {CUBLASLT_MATMUL_STAGES_16x6, 16},
      {CUBLASLT_MATMUL_STAGES_32x1, 32},      {CUBLASLT_MATMUL_STAGES_64x6, 64},
      {CUBLASLT_MATMUL_STAGES_128x1, 128},    {CUBLASLT_MATMUL_STAGES_128x6, 128},
      {CUBLASLT_MATMUL_STAGES_8xAUTO, 8},     {CUBLASLT_MATMUL_STAGES_64xAUTO, 64},
      {CUBLASLT_MATMUL_STAGES_128xAUTO, 128}, {CUBLASLT_MATMUL_STAGES_256xAUTO, 256}};
  for (const auto& [stages, size] : sizes) {
    EXPECT_TRUE(refuses_split(2 * size + 1, 2, stages)) << stages;
    EXPECT_FALSE(refuses_split(size + 1, 2, stages)) << stages;
  }
}

TEST(DroppedTail, AnUnknownStageSizeRefusesEveryRemainder) {
  EXPECT_TRUE(refuses_split(3076, 3, CUBLASLT_MATMUL_STAGES_UNDEFINED));
  EXPECT_FALSE(refuses_split(3075, 3, CUBLASLT_MATMUL_STAGES_UNDEFINED));
}

TEST(DroppedTail, SparesUnsplitAlgorithmsAndOtherFamilies) {
  EXPECT_FALSE(refuses_split(3073, 0));
  EXPECT_FALSE(refuses_split(3073, 1));
  EXPECT_FALSE(hazard(linear(16, 3073), {.id = kOtherFamily, .splits = 3}));
}

TEST(LongRows, AreRefusedFromTwoGibibytesInAnyMatrix) {
  for (const auto operand : {&Problem::a, &Problem::b, &Problem::c, &Problem::d, &Problem::aux}) {
    Problem problem = linear(16);
    problem.*operand = bf16((1 << 30) - 1);
    EXPECT_FALSE(hazard(problem, hopper(0)));
    problem.*operand = bf16(1 << 30);
    EXPECT_EQ(hazard(problem, hopper(0)), "a row passes 2 GiB");
    EXPECT_FALSE(hazard(problem, {.id = kOtherFamily}));
    problem.*operand = {.type = CUDA_R_32F, .ld = 1 << 29};
    EXPECT_TRUE(hazard(problem, hopper(0)));
  }
}

TEST(MisreadInputs, NarrowingComputeTypesAreForFloat32Alone) {
  for (const auto compute : {CUBLAS_COMPUTE_32F_FAST_TF32, CUBLAS_COMPUTE_32F_FAST_16F,
                             CUBLAS_COMPUTE_32F_FAST_16BF, kComputeBf16x9}) {
    Problem problem = linear(16);
    problem.compute = compute;
    problem.d.type = CUDA_R_32F;
    EXPECT_EQ(hazard(problem, {.id = kOtherFamily}),
              "its compute type reads the inputs as float32");
    for (const auto type : {CUDA_R_32F, CUDA_C_32F}) {
      problem.a.type = problem.b.type = problem.d.type = type;
      EXPECT_FALSE(hazard(problem, {.id = kOtherFamily}));
    }
  }
}

TEST(Fp4, NeedsRowsInMultiplesOf64AndAShortStage) {
  Problem problem = linear(16, 4096, 96);
  EXPECT_FALSE(hazard(problem, hopper(0)));
  problem.a.type = problem.b.type = CUDA_R_4F_E2M1;
  EXPECT_EQ(hazard(problem, hopper(0)), "its FP4 product is wrong on some GPUs");
  problem.m = 128;
  EXPECT_FALSE(hazard(problem, {.id = kHopperFamily, .stages = CUBLASLT_MATMUL_STAGES_256xAUTO}));
  EXPECT_TRUE(hazard(problem, {.id = kHopperFamily, .stages = CUBLASLT_MATMUL_STAGES_768xAUTO}));
}

TEST(HiddenNan, ReluRunsOnlyInFamiliesSeenToKeepIt) {
  constexpr int64_t kUnseenFamily = 999;
  Problem problem = linear(16);
  for (const Epilogue epilogue : {Epilogue::kRelu, Epilogue::kReluBias}) {
    problem.epilogue = epilogue;
    EXPECT_EQ(hazard(problem, {.id = 20}), "its ReLU may turn NaN into 0");
    EXPECT_TRUE(hazard(problem, {.id = 24}));
    EXPECT_TRUE(hazard(problem, {.id = kUnseenFamily}));
    EXPECT_FALSE(hazard(problem, hopper(0)));
  }
  problem.epilogue = Epilogue::kBias;
  EXPECT_FALSE(hazard(problem, {.id = 20}));
}

}  // namespace
}  // namespace ltmatmul::lt
