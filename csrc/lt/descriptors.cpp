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

Pointers stand_ins(const Problem& problem) {
  void* const aligned = stand_in({.alignment = 256});
  return {.bias = stand_in(problem.bias),
          .aux = stand_in(problem.aux),
          .a_scale = aligned,
          .b_scale = aligned,
          .d_scale = aligned,
          .d_out_scale = aligned,
          .amax = aligned};
}

int32_t as_enum(int64_t value) { return static_cast<int32_t>(value); }

}  // namespace

Layouts::Layouts(const Problem& problem) {
  describe(&a, problem, problem.a, problem.m, problem.k, problem.op_a);
  describe(&b, problem, problem.b, problem.k, problem.n, problem.op_b);
  describe(&c, problem, c_of(problem), problem.m, problem.n, CUBLAS_OP_N);
  describe(&d, problem, problem.d, problem.m, problem.n, CUBLAS_OP_N);
}

Operation::Operation(const Problem& problem) : Operation(problem, stand_ins(problem)) {}

template <typename T>
void Operation::set(cublasLtMatmulDescAttributes_t attribute, T value) {
  require(cublasLtMatmulDescSetAttribute(&opaque_, attribute, &value, sizeof(value)),
          "cublasLtMatmulDescSetAttribute", &problem_);
}

// This runs on every launch, so attributes at their defaults are left alone.
Operation::Operation(const Problem& problem, const Pointers& pointers) : problem_(problem) {
  require(cublasLtMatmulDescInit(&opaque_, static_cast<cublasComputeType_t>(problem.compute),
                                 static_cast<cudaDataType_t>(problem.scalar_type)),
          "cublasLtMatmulDescInit", &problem);
  if (problem.op_a != CUBLAS_OP_N) set(CUBLASLT_MATMUL_DESC_TRANSA, as_enum(problem.op_a));
  if (problem.op_b != CUBLAS_OP_N) set(CUBLASLT_MATMUL_DESC_TRANSB, as_enum(problem.op_b));
  if (problem.device_scalars != 0) {
    set(CUBLASLT_MATMUL_DESC_POINTER_MODE, as_enum(CUBLASLT_POINTER_MODE_DEVICE));
  }
  if (problem.carved_out != 0 || problem.partitioned != 0) {
    set(CUBLASLT_MATMUL_DESC_SM_COUNT_TARGET, static_cast<int32_t>(problem.multiprocessors));
  }
  if (problem.epilogue != Epilogue::kNone) set_epilogue(pointers);
  if (problem.a_scale != 0) set_scales(pointers);
}

void Operation::set_epilogue(const Pointers& pointers) {
  const Operand& bias = problem_.bias;
  const Operand& aux = problem_.aux;
  set(CUBLASLT_MATMUL_DESC_EPILOGUE, static_cast<int32_t>(problem_.epilogue));
  if (bias.present()) {
    set(CUBLASLT_MATMUL_DESC_BIAS_POINTER, pointers.bias);
    // With FP8 inputs the library's default is not always the output's type.
    if (bias.type != problem_.d.type || problem_.a_scale != 0) {
      set(CUBLASLT_MATMUL_DESC_BIAS_DATA_TYPE, as_enum(bias.type));
    }
    if (problem_.batch > 1) set(CUBLASLT_MATMUL_DESC_BIAS_BATCH_STRIDE, bias.batch_stride);
  }
  if (aux.present()) {
    set(CUBLASLT_MATMUL_DESC_EPILOGUE_AUX_POINTER, pointers.aux);
    set(CUBLASLT_MATMUL_DESC_EPILOGUE_AUX_LD, aux.ld);
    if (!info(problem_.epilogue).has_mask() && aux.type != problem_.d.type) {
      set(CUBLASLT_MATMUL_DESC_EPILOGUE_AUX_DATA_TYPE, as_enum(aux.type));
    }
    if (problem_.batch > 1) set(CUBLASLT_MATMUL_DESC_EPILOGUE_AUX_BATCH_STRIDE, aux.batch_stride);
  }
}

void Operation::set_scales(const Pointers& pointers) {
  const auto set_scale = [&](int64_t field, const void* address,
                             cublasLtMatmulDescAttributes_t pointer,
                             cublasLtMatmulDescAttributes_t mode) {
    if (field != 0) set(pointer, address);
    if (field > 1) set(mode, as_enum(field - 1));
  };
  set_scale(problem_.a_scale, pointers.a_scale, CUBLASLT_MATMUL_DESC_A_SCALE_POINTER,
            CUBLASLT_MATMUL_DESC_A_SCALE_MODE);
  set_scale(problem_.b_scale, pointers.b_scale, CUBLASLT_MATMUL_DESC_B_SCALE_POINTER,
            CUBLASLT_MATMUL_DESC_B_SCALE_MODE);
  set_scale(problem_.d_scale, pointers.d_scale, CUBLASLT_MATMUL_DESC_D_SCALE_POINTER,
            CUBLASLT_MATMUL_DESC_D_SCALE_MODE);
  set_scale(problem_.d_out_scale, pointers.d_out_scale, CUBLASLT_MATMUL_DESC_D_OUT_SCALE_POINTER,
            CUBLASLT_MATMUL_DESC_D_OUT_SCALE_MODE);
  if (problem_.fast_accum != 0) set(CUBLASLT_MATMUL_DESC_FAST_ACCUM, int8_t{1});
  if (problem_.amax != 0) set(CUBLASLT_MATMUL_DESC_AMAX_D_POINTER, pointers.amax);
}

}  // namespace ltmatmul::lt
