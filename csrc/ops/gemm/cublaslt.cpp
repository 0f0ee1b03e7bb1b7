#include "ops/gemm/cublaslt.h"

#include <ATen/Context.h>
#include <ATen/cuda/CUDADataType.h>

#include <cstring>
#include <limits>

#include "lt/contexts.h"
#include "lt/since_12_9.h"
#include "ops/core/activations.h"
#include "ops/gemm/records.h"

namespace ltmatmul::ops {
namespace {

lt::Operand operand_of(const Matrix& matrix) {
  if (!matrix) return {};
  const uintptr_t batch_bytes = matrix.batch_stride * matrix.owner.itemsize();
  const int64_t alignment = lt::alignment_class(matrix.address() | (batch_bytes % 16));
  if (matrix.dtype() == at::kByte) {  // a ReLU mask, whose strides the library counts in bits
    return {CUDA_R_8U, 8 * matrix.ld, 8 * matrix.batch_stride, alignment};
  }
  const int64_t packing = values_per_element(matrix.dtype());
  return {at::cuda::ScalarTypeToCudaDataType(matrix.dtype()), packing * matrix.ld,
          packing * matrix.batch_stride, alignment};
}

int64_t scale_field(const Scale& scale) {
  // In the order of Grain.
  constexpr std::array<int64_t, 7> kModes{-1,
                                          CUBLASLT_MATMUL_MATRIX_SCALE_SCALAR_32F,
                                          lt::kScaleForEachRow,
                                          lt::kScaleFor1x128,
                                          lt::kScaleFor128x128,
                                          CUBLASLT_MATMUL_MATRIX_SCALE_VEC32_UE8M0,
                                          CUBLASLT_MATMUL_MATRIX_SCALE_VEC16_UE4M3};
  return kModes[static_cast<size_t>(scale.grain)] + 1;
}

void* address_of(const Tensor& tensor) {
  return tensor.defined() ? const_cast<void*>(tensor.const_data_ptr()) : nullptr;
}

// A row-major matrix is its own transpose in column-major terms.
int64_t op_of(const Matrix& matrix) {
  if (!matrix.column_major) return CUBLAS_OP_N;
  return matrix.owner.is_conj() ? CUBLAS_OP_C : CUBLAS_OP_T;
}

int64_t reduction_mask(ScalarType dtype) {
  using Option = at::CuBLASReductionOption;
  Option option = Option::AllowReducedPrecisionWithSplitK;
  if (dtype == at::kHalf) option = at::globalContext().allowFP16ReductionCuBLAS();
  if (dtype == at::kBFloat16) option = at::globalContext().allowBF16ReductionCuBLAS();
  if (option == Option::AllowReducedPrecisionWithSplitK) return CUBLASLT_REDUCTION_SCHEME_MASK;
  return option == Option::DisallowReducedPrecisionAllowSplitK
             ? CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE
             : CUBLASLT_REDUCTION_SCHEME_NONE;
}

// Alpha or beta in the type that a problem names.
class HostScalar {
 public:
  HostScalar(c10::complex<double> value, int64_t type) {
    if (type == CUDA_R_16F) {
      store(at::Half(static_cast<float>(value.real())));
    } else if (type == CUDA_R_32F || type == CUDA_C_32F) {
      store(c10::complex<float>(value));
    } else {
      store(value);
    }
  }

  [[nodiscard]] const void* data() const { return bytes_.data(); }

 private:
  template <typename T>
  void store(T value) {
    std::memcpy(bytes_.data(), &value, sizeof(value));
  }

  alignas(16) std::array<std::byte, 16> bytes_{};
};

void record_launch(const lt::Plan& plan, const Gemm& gemm, const Label& label) {
  const bool padded = label.unpadded != nullptr;
  const Gemm& asked = padded ? *label.unpadded : gemm;
  // The bias gradient's route is named for the library's B, which is the caller's a.
  const lt::Epilogue epilogue =
      label.route == Route::kBgradB ? plan.problem().epilogue : gemm.epilogue;
  record({label.op, asked.m(), asked.k(), asked.n(), gemm.a.dtype(), label.route, padded,
          lt::info(epilogue).name, lt::to_string(plan.algorithm().config)});
}

}  // namespace

std::optional<lt::Epilogue> epilogue_for(const Tail& tail) {
  const std::optional<lt::Function> function = function_of(tail.activation);
  // The library adds c before the activation, and a residual belongs after it.
  if (!function || tail.gate || (tail.residual && tail.activation != Activation::kNone)) return {};
  // One vector serves as the bias or as the sums.
  if (tail.bias && tail.sums != Sums::kNone) return {};
  lt::Vector vector = tail.bias ? lt::Vector::kBias : lt::Vector::kUnused;
  if (tail.sums == Sums::kOfOutputColumns) vector = lt::Vector::kSumOfOutput;
  if (tail.sums == Sums::kOfRowsOfA) vector = lt::Vector::kSumOfA;
  lt::Aux aux = tail.keep == Keep::kNothing ? lt::Aux::kUnused : lt::Aux::kWritten;
  if (tail.derivative) aux = lt::Aux::kRead;

  for (const lt::EpilogueInfo& row : lt::kEpilogues) {
    if (row.function == *function && row.aux == aux && row.vector == vector &&
        row.has_mask() == (tail.keep == Keep::kMask)) {
      return row.epilogue;
    }
  }
  return {};
}

bool uses_tf32(ScalarType dtype) {
  return c10::toRealValueType(dtype) == at::kFloat && !at::NoTF32Guard::should_disable_tf32() &&
         at::globalContext().float32Precision(at::Float32Backend::CUDA, at::Float32Op::MATMUL) ==
             at::Float32Precision::TF32;
}

lt::Problem problem_of(const Context& context, const Gemm& gemm) {
  constexpr int64_t kLargest = std::numeric_limits<int32_t>::max();
  TORCH_CHECK(std::max({gemm.m(), gemm.k(), gemm.n(), gemm.out.batch}) <= kLargest,
              "cuBLASLt takes sizes up to ", kLargest, ", but got a batch of ", gemm.out.batch,
              " with M = ", gemm.m(), ", K = ", gemm.k(), " and N = ", gemm.n());
  const ScalarType dtype = gemm.a.dtype();
  const bool invariant = context.policy().batch_invariant && gemm.tokens == Tokens::kRows;

  // out.T = b.T @ a.T, so the caller's b is the library's A.
  lt::Problem problem{
      .device = context.device().index(),
      .m = gemm.n(),
      .n = gemm.m(),
      .k = gemm.k() * values_per_element(dtype),
      .batch = gemm.out.batch,
      .op_a = op_of(gemm.b),
      .op_b = op_of(gemm.a),
      .a = operand_of(gemm.b),
      .b = operand_of(gemm.a),
      .c = operand_of(gemm.c),
      .d = operand_of(gemm.out),
      .bias = operand_of(gemm.vector),
      .aux = operand_of(gemm.aux),
      .epilogue = gemm.epilogue,
      .scalar_type =
          c10::elementSize(dtype) <= 2 ? CUDA_R_32F : at::cuda::ScalarTypeToCudaDataType(dtype),
      .device_scalars = gemm.device_alpha != nullptr ? 1 : 0,
      .reduction_mask = invariant ? int64_t{CUBLASLT_REDUCTION_SCHEME_NONE}
                                  : reduction_mask(is_narrow(dtype) ? gemm.out.dtype() : dtype),
      .workspace_limit = (context.queue().compute_capability >= 90 ? 32 : 4) << 20,
      .tokens = gemm.tokens == Tokens::kRows ? lt::Tokens::kN : lt::Tokens::kK,
      .batch_invariant = invariant ? 1 : 0,
      .measured_gpu = context.is_measured() ? 1 : 0,
      .a_scale = scale_field(gemm.b_scale),
      .b_scale = scale_field(gemm.a_scale),
      .d_scale = gemm.out_multiplier.defined() ? 1 : 0,
      .d_out_scale = scale_field(gemm.out_block_scale),
      .fast_accum = gemm.fast_accum ? 1 : 0,
      .amax = gemm.amax.defined() ? 1 : 0,
  };
  const int64_t gpu = context.queue().multiprocessors;
  lt::share_gpu(problem, gpu, lt::multiprocessors_of(context.queue().stream).value_or(gpu),
                at::globalContext()._SMCarveout_EXPERIMENTAL().value_or(0));
  problem.bias.ld = 0;  // a vector has none
  if (gemm.epilogue == lt::Epilogue::kBgradA) problem.epilogue = lt::Epilogue::kBgradB;
  if (gemm.epilogue == lt::Epilogue::kBgradB) problem.epilogue = lt::Epilogue::kBgradA;
  if (c10::toRealValueType(dtype) == at::kDouble) problem.compute = CUBLAS_COMPUTE_64F;
  if (uses_tf32(dtype)) problem.compute = CUBLAS_COMPUTE_32F_FAST_TF32;
  return problem;
}

void launch(const Context& context, const lt::Plan& plan, const Gemm& gemm, const Label& label,
            void* workspace) {
  const c10::DataPtr own_workspace =
      context.scratch(workspace == nullptr ? plan.algorithm().workspace_bytes : 0);
  const HostScalar alpha(gemm.alpha, plan.problem().scalar_type);
  const HostScalar beta(gemm.c ? gemm.beta : 0, plan.problem().scalar_type);
  if (gemm.amax.defined()) gemm.amax.zero_();  // kernels raise it with an atomic maximum
  const bool on_device = gemm.device_alpha != nullptr;
  plan.launch({.alpha = on_device ? gemm.device_alpha : alpha.data(),
               .beta = on_device ? gemm.device_beta : beta.data(),
               .a = gemm.b.data(),
               .b = gemm.a.data(),
               .c = gemm.c.data(),
               .d = gemm.out.data(),
               .bias = gemm.vector.data(),
               .aux = gemm.aux.data(),
               .workspace = workspace == nullptr ? own_workspace.get() : workspace,
               .a_scale = address_of(gemm.b_scale.values),
               .b_scale = address_of(gemm.a_scale.values),
               .d_scale = address_of(gemm.out_multiplier),
               .d_out_scale = address_of(gemm.out_block_scale.values),
               .amax = address_of(gemm.amax)},
              context.queue().stream);
  if (is_recording()) record_launch(plan, gemm, label);
}

}  // namespace ltmatmul::ops
