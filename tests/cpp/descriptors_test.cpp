#include "lt/descriptors.h"

#include <gtest/gtest.h>

#include <array>

#include "lt/error.h"
#include "problems.h"

namespace ltmatmul::lt {
namespace {

template <typename Value>
Value read(cublasLtMatrixLayoutOpaque_t& layout, cublasLtMatrixLayoutAttribute_t attribute) {
  Value value{};
  size_t written = 0;
  require(cublasLtMatrixLayoutGetAttribute(&layout, attribute, &value, sizeof(value), &written),
          "cublasLtMatrixLayoutGetAttribute");
  return value;
}

template <typename Value>
Value read(Operation& operation, cublasLtMatmulDescAttributes_t attribute) {
  Value value{};
  size_t written = 0;
  require(cublasLtMatmulDescGetAttribute(operation.handle(), attribute, &value, sizeof(value),
                                         &written),
          "cublasLtMatmulDescGetAttribute");
  return value;
}

using Shape = std::array<int64_t, 3>;  // rows, columns, leading dimension

Shape shape_of(cublasLtMatrixLayoutOpaque_t& layout) {
  return {read<int64_t>(layout, CUBLASLT_MATRIX_LAYOUT_ROWS),
          read<int64_t>(layout, CUBLASLT_MATRIX_LAYOUT_COLS),
          read<int64_t>(layout, CUBLASLT_MATRIX_LAYOUT_LD)};
}

Problem with_bias_and_aux(Epilogue epilogue) {
  Problem problem = linear(8, 16, 128);
  problem.epilogue = epilogue;
  problem.bias = bf16(0);
  problem.aux = bf16(256);
  return problem;
}

TEST(Layouts, DescribeOperandsAsTheyAreStored) {
  Problem problem = linear(3, 5, 7);
  problem.a.ld = 11;
  problem.c = bf16(13);
  const Layouts layouts(problem);
  EXPECT_EQ(shape_of(layouts.a), (Shape{5, 7, 11}));
  EXPECT_EQ(shape_of(layouts.b), (Shape{5, 3, 5}));
  EXPECT_EQ(shape_of(layouts.c), (Shape{7, 3, 13}));
  EXPECT_EQ(shape_of(layouts.d), (Shape{7, 3, 7}));
}

TEST(Layouts, AnAbsentCIsDescribedAsD) {
  Problem problem = linear(3, 5, 7);
  problem.d.type = CUDA_R_32F;
  const Layouts layouts(problem);
  EXPECT_EQ(shape_of(layouts.c), shape_of(layouts.d));
  EXPECT_EQ(read<int32_t>(layouts.c, CUBLASLT_MATRIX_LAYOUT_TYPE), CUDA_R_32F);
  EXPECT_EQ(read<int32_t>(layouts.a, CUBLASLT_MATRIX_LAYOUT_TYPE), CUDA_R_16BF);
}

TEST(Layouts, BatchesKeepBroadcastAndLongStrides) {
  Problem problem = linear(3, 5, 7);
  problem.batch = 4;
  problem.b.batch_stride = int64_t{1} << 33;
  const Layouts layouts(problem);
  EXPECT_EQ(read<int32_t>(layouts.a, CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT), 4);
  EXPECT_EQ(read<int64_t>(layouts.a, CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET), 0);
  EXPECT_EQ(read<int64_t>(layouts.b, CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET),
            int64_t{1} << 33);
}

TEST(Operation, CarriesTransposesAndPointerMode) {
  Problem problem = linear(8);
  Operation forward(problem);
  EXPECT_EQ(read<int32_t>(forward, CUBLASLT_MATMUL_DESC_TRANSA), CUBLAS_OP_T);
  EXPECT_EQ(read<int32_t>(forward, CUBLASLT_MATMUL_DESC_TRANSB), CUBLAS_OP_N);
  EXPECT_EQ(read<int32_t>(forward, CUBLASLT_MATMUL_DESC_POINTER_MODE), CUBLASLT_POINTER_MODE_HOST);

  problem = weight_gradient(8);
  problem.device_scalars = 1;
  Operation backward(problem);
  EXPECT_EQ(read<int32_t>(backward, CUBLASLT_MATMUL_DESC_TRANSA), CUBLAS_OP_N);
  EXPECT_EQ(read<int32_t>(backward, CUBLASLT_MATMUL_DESC_TRANSB), CUBLAS_OP_T);
  EXPECT_EQ(read<int32_t>(backward, CUBLASLT_MATMUL_DESC_POINTER_MODE),
            CUBLASLT_POINTER_MODE_DEVICE);
}

TEST(Operation, CarriesTheEpilogueAndItsOperands) {
  Problem problem = with_bias_and_aux(Epilogue::kGeluAuxBias);
  problem.d.type = CUDA_R_32F;
  problem.batch = 2;
  problem.bias.batch_stride = 128;
  problem.aux.batch_stride = 2048;
  char bias = 0;
  char aux = 0;
  Operation operation(problem, {.bias = &bias, .aux = &aux});
  EXPECT_EQ(read<int32_t>(operation, CUBLASLT_MATMUL_DESC_EPILOGUE),
            CUBLASLT_EPILOGUE_GELU_AUX_BIAS);
  EXPECT_EQ(read<uintptr_t>(operation, CUBLASLT_MATMUL_DESC_BIAS_POINTER),
            reinterpret_cast<uintptr_t>(&bias));
  EXPECT_EQ(read<int32_t>(operation, CUBLASLT_MATMUL_DESC_BIAS_DATA_TYPE), CUDA_R_16BF);
  EXPECT_EQ(read<int64_t>(operation, CUBLASLT_MATMUL_DESC_BIAS_BATCH_STRIDE), 128);
  EXPECT_EQ(read<uintptr_t>(operation, CUBLASLT_MATMUL_DESC_EPILOGUE_AUX_POINTER),
            reinterpret_cast<uintptr_t>(&aux));
  EXPECT_EQ(read<int32_t>(operation, CUBLASLT_MATMUL_DESC_EPILOGUE_AUX_DATA_TYPE), CUDA_R_16BF);
  EXPECT_EQ(read<int64_t>(operation, CUBLASLT_MATMUL_DESC_EPILOGUE_AUX_LD), 256);
  EXPECT_EQ(read<int64_t>(operation, CUBLASLT_MATMUL_DESC_EPILOGUE_AUX_BATCH_STRIDE), 2048);
}

TEST(Operation, AnFp4OutputHasBothScalesAndA16BitC) {
  Problem problem = linear(8, 64, 128);
  problem.a.type = problem.b.type = problem.d.type = CUDA_R_4F_E2M1;
  problem.a_scale = problem.b_scale = problem.d_out_scale =
      CUBLASLT_MATMUL_MATRIX_SCALE_VEC16_UE4M3 + 1;
  problem.d_scale = CUBLASLT_MATMUL_MATRIX_SCALE_SCALAR_32F + 1;
  const Layouts layouts(problem);
  EXPECT_EQ(read<int32_t>(layouts.c, CUBLASLT_MATRIX_LAYOUT_TYPE), CUDA_R_16BF);
  EXPECT_EQ(shape_of(layouts.c), (Shape{128, 8, 128}));

  const float scale = 1;
  char blocks = 0;
  Operation operation(problem, {.d_scale = &scale, .d_out_scale = &blocks});
  EXPECT_EQ(read<int32_t>(operation, CUBLASLT_MATMUL_DESC_D_SCALE_MODE),
            CUBLASLT_MATMUL_MATRIX_SCALE_SCALAR_32F);
  EXPECT_EQ(read<uintptr_t>(operation, CUBLASLT_MATMUL_DESC_D_SCALE_POINTER),
            reinterpret_cast<uintptr_t>(&scale));
  EXPECT_EQ(read<int32_t>(operation, CUBLASLT_MATMUL_DESC_D_OUT_SCALE_MODE),
            CUBLASLT_MATMUL_MATRIX_SCALE_VEC16_UE4M3);
  EXPECT_EQ(read<uintptr_t>(operation, CUBLASLT_MATMUL_DESC_D_OUT_SCALE_POINTER),
            reinterpret_cast<uintptr_t>(&blocks));
}

TEST(Operation, AMaskHasNoDataType) {
  Problem problem = with_bias_and_aux(Epilogue::kReluAuxBias);
  problem.aux.type = CUDA_R_8U;
  Operation operation(problem);
  EXPECT_EQ(read<int32_t>(operation, CUBLASLT_MATMUL_DESC_EPILOGUE_AUX_DATA_TYPE), -1);
}

TEST(Operation, QuestionsShowTheAlignmentOfBiasAndAux) {
  for (const int64_t alignment : {1, 2, 4, 8, 16, 256}) {
    Problem problem = with_bias_and_aux(Epilogue::kGeluAuxBias);
    problem.bias.alignment = problem.aux.alignment = alignment;
    Operation operation(problem);
    for (const auto pointer :
         {CUBLASLT_MATMUL_DESC_BIAS_POINTER, CUBLASLT_MATMUL_DESC_EPILOGUE_AUX_POINTER}) {
      EXPECT_EQ(alignment_class(read<uintptr_t>(operation, pointer)), alignment);
    }
  }
}

TEST(Operation, TargetsMultiprocessorsOnlyOnAPartOfTheGpu) {
  const auto target = [](int64_t owned, int64_t carve_out) {
    const Problem problem = sharing(linear(8), owned, carve_out);
    Operation operation(problem);
    return read<int32_t>(operation, CUBLASLT_MATMUL_DESC_SM_COUNT_TARGET);
  };
  EXPECT_EQ(target(132, 0), 0);
  EXPECT_EQ(target(132, 32), 100);
  EXPECT_EQ(target(24, 0), 24);
}

}  // namespace
}  // namespace ltmatmul::lt
