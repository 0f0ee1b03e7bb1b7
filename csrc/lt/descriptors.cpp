#include "lt/descriptors.h"

#include "lt/error.h"

namespace ltmatmul::lt {
namespace {

void describe(cublasLtMatrixLayout_t layout, const Problem& problem, const Operand& operand,
              int64_t rows, int64_t columns, int64_t op) {
  if (op != CUBLAS_OP_N) std::swap(rows, columns);
  require(cublasLtMatrixLayoutInit(layout, static_cast<cudaDataType_t>(operand.type), rows, columns,
                                   operand.ld),
          "cublasLtMatrixLayoutInit", &problem);
  if (problem.batch == 1) return;
  const auto set = [&](cublasLtMatrixLayoutAttribute_t attribute, auto value) {
    require(cublasLtMatrixLayoutSetAttribute(layout, attribute, &value, sizeof(value)),
            "cublasLtMatrixLayoutSetAttribute", &problem);
  };
  set(CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT, static_cast<int32_t>(problem.batch));
  set(CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET, operand.batch_stride);
}

// An address with exactly the operand's alignment. It is never dereferenced.
void* stand_in(const Operand& operand) {
  return reinterpret_cast<void*>(4096 + operand.alignment);  // NOLINT(performance-no-int-to-ptr)
}

}  // namespace

Layouts::Layouts(const Problem& problem) {
  describe(&a, problem, problem.a, problem.m, problem.k, problem.op_a);
  describe(&b, problem, problem.b, problem.k, problem.n, problem.op_b);
  describe(&c, problem, problem.c.present() ? problem.c : problem.d, problem.m, problem.n,
           CUBLAS_OP_N);
  describe(&d, problem, problem.d, problem.m, problem.n, CUBLAS_OP_N);
}

Operation::Operation(const Problem& problem)
    : Operation(problem, {.bias = stand_in(problem.bias), .aux = stand_in(problem.aux)}) {}

Operation::Operation(const Problem& problem, const Pointers& pointers) {
  require(cublasLtMatmulDescInit(&opaque_, static_cast<cublasComputeType_t>(problem.compute),
                                 static_cast<cudaDataType_t>(problem.scalar_type)),
          "cublasLtMatmulDescInit", &problem);
  const auto set = [&](cublasLtMatmulDescAttributes_t attribute, auto value) {
    require(cublasLtMatmulDescSetAttribute(&opaque_, attribute, &value, sizeof(value)),
            "cublasLtMatmulDescSetAttribute", &problem);
  };
  const auto set_enum = [&](cublasLtMatmulDescAttributes_t attribute, auto value) {
    set(attribute, static_cast<int32_t>(value));
  };

  // This runs on every launch, so attributes at their defaults are left alone.
  if (problem.op_a != CUBLAS_OP_N) set_enum(CUBLASLT_MATMUL_DESC_TRANSA, problem.op_a);
  if (problem.op_b != CUBLAS_OP_N) set_enum(CUBLASLT_MATMUL_DESC_TRANSB, problem.op_b);
  if (problem.device_scalars != 0) {
    set_enum(CUBLASLT_MATMUL_DESC_POINTER_MODE, CUBLASLT_POINTER_MODE_DEVICE);
  }
  if (problem.epilogue == Epilogue::kNone) return;
  set_enum(CUBLASLT_MATMUL_DESC_EPILOGUE, problem.epilogue);
  if (problem.bias.present()) {
    set(CUBLASLT_MATMUL_DESC_BIAS_POINTER, pointers.bias);
    if (problem.bias.type != problem.d.type) {
      set_enum(CUBLASLT_MATMUL_DESC_BIAS_DATA_TYPE, problem.bias.type);
    }
    if (problem.batch > 1) set(CUBLASLT_MATMUL_DESC_BIAS_BATCH_STRIDE, problem.bias.batch_stride);
  }
  if (problem.aux.present()) {
    set(CUBLASLT_MATMUL_DESC_EPILOGUE_AUX_POINTER, pointers.aux);
    set(CUBLASLT_MATMUL_DESC_EPILOGUE_AUX_LD, problem.aux.ld);
    if (!info(problem.epilogue).has_mask() && problem.aux.type != problem.d.type) {
      set_enum(CUBLASLT_MATMUL_DESC_EPILOGUE_AUX_DATA_TYPE, problem.aux.type);
    }
    if (problem.batch > 1) {
      set(CUBLASLT_MATMUL_DESC_EPILOGUE_AUX_BATCH_STRIDE, problem.aux.batch_stride);
    }
  }
}

}  // namespace ltmatmul::lt
