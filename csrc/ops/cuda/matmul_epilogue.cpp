#include <ATen/OpMathType.h>
#include <torch/library.h>

#include "ops/checks.h"
#include "ops/composed.h"
#include "ops/cuda/product.h"

namespace ltmatmul::ops {
namespace {

// The bits after the last column are whatever the kernel left there.
void clear_unused_bits(const Tensor& mask, int64_t columns) {
  if (columns % 128 == 0) return;
  mask.slice(-1, (columns + 7) / 8).zero_();
  if (columns % 8 != 0) mask.select(-1, columns / 8).bitwise_and_((1 << columns % 8) - 1);
}

class BatchedMatmul {
 public:
  BatchedMatmul(const Context& context, const MatmulOperands& operands,
                const CheckedMatmul& checked)
      : context_(context),
        operands_(operands),
        checked_(checked),
        sizes_(C10_AS_INTARRAYREF_SLOW(checked.sizes.out)),
        batch_(sizes_.slice(0, sizes_.size() - 2)),
        folded_(operands.b.dim() == 2 && operands.bias.dim() <= 1 &&
                (batch_.empty() || !checked.epilogue.writes_sum())) {}

  // Nothing where cuBLASLt lacks the epilogue for these operands.
  [[nodiscard]] std::optional<MatmulOutputs> fused(const at::Scalar& alpha,
                                                   const at::Scalar& beta) const {
    const lt::EpilogueInfo& epilogue = checked_.epilogue;
    const Tensor aux =
        context_.empty(C10_AS_INTARRAYREF_SLOW(checked_.sizes.aux), checked_.aux_dtype);
    const Tensor sums =
        context_.empty(C10_AS_INTARRAYREF_SLOW(checked_.sizes.sums), checked_.dtype);
    Gemm gemm = product(alpha, checked_.dtype);
    gemm.epilogue = epilogue.epilogue;
    gemm.beta = beta.toDouble();
    if (operands_.c.defined() && gemm.beta != 0.0) {
      gemm.c = rows(operands_.c.to(checked_.dtype).expand(sizes_), Order::kRowMajor);
    }
    if (epilogue.adds_bias()) gemm.vector = vectors(operands_.bias.to(checked_.dtype));
    if (epilogue.writes_sum()) gemm.vector = vectors(sums);
    if (epilogue.aux == lt::Aux::kWritten) gemm.aux = rows(aux, Order::kRowMajor);
    if (epilogue.aux == lt::Aux::kRead) gemm.aux = given_aux();

    const bool plain = epilogue.epilogue == lt::Epilogue::kNone && !gemm.c;
    if (!try_multiply(context_, gemm, {kOp, plain ? Route::kPlain : Route::kFused})) {
      return std::nullopt;
    }
    if (epilogue.has_mask() && epilogue.aux == lt::Aux::kWritten) clear_unused_bits(aux, gemm.n());
    return MatmulOutputs{gemm.out.owner, aux, sums, context_.empty({0}, at::kFloat)};
  }

  [[nodiscard]] MatmulOutputs unfused(const at::Scalar& alpha, const at::Scalar& beta) const {
    const Gemm gemm = product(alpha, at::toOpMathType(checked_.dtype));
    multiply(context_, gemm, {kOp, Route::kUnfused});
    return finish_matmul(gemm.out.owner, operands_, checked_, beta);
  }

 private:
  static constexpr const char* kOp = "matmul_epilogue";

  [[nodiscard]] Gemm product(const at::Scalar& alpha, ScalarType dtype) const {
    return {.a = rows(operands_.a, Order::kAny),
            .b = rows(operands_.b, Order::kAny),
            .out = rows(context_.empty(sizes_, dtype), Order::kRowMajor),
            .alpha = alpha.toDouble()};
  }

  [[nodiscard]] Matrix rows(const Tensor& tensor, Order order) const {
    return folded_ ? matrix_of(tensor, order) : as_batch(tensor, batch_, order);
  }

  [[nodiscard]] Matrix vectors(const Tensor& tensor) const {
    return rows(tensor.unsqueeze(-2), Order::kRowMajor);
  }

  // The library reads aux in whole vectors, and from each batch's own matrix.
  [[nodiscard]] Matrix given_aux() const {
    Tensor aux = operands_.aux.to(checked_.aux_dtype).contiguous();
    if (reinterpret_cast<uintptr_t>(aux.const_data_ptr()) % 16 != 0) aux = aux.clone();
    return rows(aux, Order::kRowMajor);
  }

  const Context& context_;
  const MatmulOperands& operands_;
  const CheckedMatmul& checked_;
  at::IntArrayRef sizes_, batch_;
  bool folded_;  // the batches share b and bias, so their rows make one tall GEMM
};

MatmulOutputs matmul_epilogue(const Tensor& a, const Tensor& b, std::string_view epilogue,
                              const MaybeTensor& bias, const MaybeTensor& aux, const MaybeTensor& c,
                              const at::Scalar& alpha, const at::Scalar& beta,
                              std::optional<ScalarType> out_dtype) {
  const MatmulOperands operands{a, b, or_undefined(bias), or_undefined(aux), or_undefined(c)};
  const CheckedMatmul checked(operands, epilogue, out_dtype);
  Policy policy = current_policy();
  policy.batch_invariant = false;  // this op does not promise it
  const Context context(a.device(), policy);
  const BatchedMatmul matmul(context, operands, checked);
  // With a zero alpha the library may skip its main loop, and with it the sums of a and b.
  if (policy.forward != Route::kUnfused && !(alpha.equal(0) && checked.epilogue.writes_sum())) {
    if (auto outputs = matmul.fused(alpha, beta)) return std::move(*outputs);
  }
  return matmul.unfused(alpha, beta);
}

}  // namespace

TORCH_LIBRARY_IMPL(torch_ltmatmul, CUDA, m) { m.impl("lt_matmul_epilogue", matmul_epilogue); }

}  // namespace ltmatmul::ops
