#include "lt/problem.h"

#include <gtest/gtest.h>

#include <bit>
#include <map>
#include <set>

#include "lt/since_12_9.h"
#include "problems.h"

namespace ltmatmul::lt {
namespace {

TEST(Problem, EveryFieldHasItsOwnName) {
  const auto& names = problem_field_names();
  EXPECT_EQ(names.size(), ProblemFields{}.size());
  EXPECT_EQ(std::set(names.begin(), names.end()).size(), names.size());
}

#if CUBLAS_VERSION >= 120900
static_assert(kScaleForEachRow == CUBLASLT_MATMUL_MATRIX_SCALE_OUTER_VEC_32F);
static_assert(kScaleFor1x128 == CUBLASLT_MATMUL_MATRIX_SCALE_VEC128_32F);
static_assert(kScaleFor128x128 == CUBLASLT_MATMUL_MATRIX_SCALE_BLK128x128_32F);
static_assert(kComputeBf16x9 == CUBLAS_COMPUTE_32F_EMULATED_16BFX9);
#endif

TEST(Problem, AnOldLibraryIsNotAskedForWhatItLacks) {
  EXPECT_FALSE(is_too_new({}, 120804));
  EXPECT_FALSE(is_too_new({.a_scale = CUBLASLT_MATMUL_MATRIX_SCALE_VEC32_UE8M0 + 1}, 120804));
  for (const Problem& problem :
       {Problem{.a_scale = kScaleForEachRow + 1}, Problem{.b_scale = kScaleFor128x128 + 1},
        Problem{.compute = kComputeBf16x9}}) {
    EXPECT_TRUE(is_too_new(problem, 120804));
    EXPECT_FALSE(is_too_new(problem, 120901));
  }
}

// Plan files store fields by name, so a name out of step would change a saved problem's meaning.
TEST(Problem, NamesAreInTheOrderOfTheMembers) {
  ProblemFields positions{};
  std::map<std::string, int64_t> position_of;
  for (size_t i = 0; i < positions.size(); ++i) {
    position_of[problem_field_names().at(i)] = positions[i] = static_cast<int64_t>(i);
  }
  const auto problem = std::bit_cast<Problem>(positions);
  std::map<std::string, int64_t> members{
      {"device", problem.device},
      {"m", problem.m},
      {"n", problem.n},
      {"k", problem.k},
      {"batch", problem.batch},
      {"op_a", problem.op_a},
      {"op_b", problem.op_b},
      {"epilogue", static_cast<int64_t>(problem.epilogue)},
      {"compute", problem.compute},
      {"scalar_type", problem.scalar_type},
      {"device_scalars", problem.device_scalars},
      {"reduction_mask", problem.reduction_mask},
      {"workspace_limit", problem.workspace_limit},
      {"tokens", static_cast<int64_t>(problem.tokens)},
      {"batch_invariant", problem.batch_invariant},
      {"measured_gpu", problem.measured_gpu},
      {"multiprocessors", problem.multiprocessors},
      {"carved_out", problem.carved_out},
      {"partitioned", problem.partitioned},
  };
  const std::map<std::string, Operand> operands{{"a", problem.a},       {"b", problem.b},
                                                {"c", problem.c},       {"d", problem.d},
                                                {"bias", problem.bias}, {"aux", problem.aux}};
  for (const auto& [name, operand] : operands) {
    members[name + "_type"] = operand.type;
    members[name + "_ld"] = operand.ld;
    members[name + "_batch_stride"] = operand.batch_stride;
    members[name + "_alignment"] = operand.alignment;
  }
  for (const auto& [name, position] : members) EXPECT_EQ(position_of.at(name), position) << name;
}

TEST(Problem, EveryFieldIsPartOfTheKey) {
  const Problem problem = linear(100);
  EXPECT_EQ(ProblemHash{}(problem), ProblemHash{}(linear(100)));
  for (size_t i = 0; i < ProblemFields{}.size(); ++i) {
    auto fields = std::bit_cast<ProblemFields>(problem);
    ++fields[i];
    const auto other = std::bit_cast<Problem>(fields);
    EXPECT_NE(other, problem) << "field " << i;
    EXPECT_NE(ProblemHash{}(other), ProblemHash{}(problem)) << "field " << i;
  }
}

TEST(Problem, TextShowsTheEpilogueAndTheFieldsThatAreSet) {
  Problem problem = linear(3, 5, 7);
  problem.epilogue = Epilogue::kGelu;
  const std::string text = to_string(problem);
  EXPECT_TRUE(text.starts_with("gelu GEMM")) << text;
  EXPECT_NE(text.find(" m=7 n=3 k=5 "), std::string::npos) << text;
  EXPECT_EQ(text.find("aux_"), std::string::npos) << text;
}

TEST(Problem, AShareOfTheGpuIsTheLesserOfContextAndCarveOut) {
  using Share = std::array<int64_t, 3>;
  const auto share = [](int64_t owned, int64_t carve_out) {
    const Problem problem = sharing(linear(100), owned, carve_out);
    return Share{problem.multiprocessors, problem.carved_out, problem.partitioned};
  };
  EXPECT_EQ(sharing(linear(100), 132, 0), linear(100));
  EXPECT_EQ(sharing(linear(100), 132, -4), linear(100));
  EXPECT_EQ(share(132, 32), (Share{100, 32, 0}));
  EXPECT_EQ(share(132, 1000), (Share{16, 116, 0}));
  EXPECT_EQ(share(64, 32), (Share{64, 0, 1}));
  EXPECT_EQ(share(64, 100), (Share{32, 32, 1}));
  EXPECT_EQ(share(8, 1000), (Share{8, 0, 1}));
}

TEST(Problem, ElementBytes) {
  const std::map<int64_t, int64_t> sizes{{CUDA_R_8F_E4M3, 1}, {CUDA_R_16F, 2}, {CUDA_R_16BF, 2},
                                         {CUDA_R_32F, 4},     {CUDA_R_64F, 8}, {CUDA_C_32F, 8},
                                         {CUDA_C_64F, 16}};
  for (const auto& [type, bytes] : sizes) EXPECT_EQ(element_bytes(type), bytes) << type;
}

TEST(Problem, AlignmentsFrom16To128AreOneClass) {
  const std::map<uintptr_t, int64_t> classes{{0, 256},   {1, 1},   {6, 2},     {12, 4},
                                             {24, 8},    {16, 16}, {32, 16},   {128, 16},
                                             {256, 256}, {257, 1}, {4096, 256}};
  for (const auto& [offset, expected] : classes) {
    EXPECT_EQ(alignment_class(0x7f00'0000'0000 + offset), expected) << offset;
  }
}

}  // namespace
}  // namespace ltmatmul::lt
