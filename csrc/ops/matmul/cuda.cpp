#include <ATen/OpMathType.h>
#include <c10/util/accumulate.h>
#include <torch/library.h>

#include "ops/core/scales.h"
#include "ops/matmul/matmul.h"
#include "ops/routes/multiply.h"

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
  BatchedMatmul(const Context& context, const MatmulArgs& args, const CheckedMatmul& checked)
      : context_(context),
        args_(args),
        checked_(checked),
        sizes_(C10_AS_INTARRAYREF_SLOW(checked.sizes.out)),
        batch_(sizes_.slice(0, sizes_.size() - 2)),
        fp8_(checked.a_scale.defined()),
        folded_(batch_.empty() ||
                (args.b.dim() == 2 && args.bias.dim() <= 1 && !checked.epilogue.writes_sum() &&
                 checked.a_scale.dim() <= 1 && checked.b_scale.dim() <= 2)) {}

  // Nothing where cuBLASLt lacks the epilogue for these operands.
  [[nodiscard]] std::optional<MatmulOutputs> fused() const {
    if (!is_fusable()) return std::nullopt;
    const lt::EpilogueInfo& epilogue = checked_.epilogue;
    const ScalarType extra = checked_.extra_dtype;
    const Tensor aux =
        context_.empty(C10_AS_INTARRAYREF_SLOW(checked_.sizes.aux), checked_.aux_dtype);
    const Tensor sums = context_.empty(C10_AS_INTARRAYREF_SLOW(checked_.sizes.sums), extra);
    const Tensor amax = context_.empty({args_.amax ? 1 : 0}, at::kFloat);
    Gemm gemm = product(context_.empty(sizes_, checked_.dtype));
    gemm.epilogue = epilogue.epilogue;
    gemm.beta = args_.beta.toDouble();
    if (args_.c.defined() && gemm.beta != 0.0)
      gemm.c = rows(args_.c.to(extra).expand(sizes_), Order::kRowMajor);
    if (epilogue.adds_bias()) gemm.vector = vectors(args_.bias.to(extra));
    if (epilogue.writes_sum()) gemm.vector = vectors(sums);
    if (epilogue.aux == lt::Aux::kWritten) gemm.aux = rows(aux, Order::kRowMajor);
    if (epilogue.aux == lt::Aux::kRead) gemm.aux = given_aux();
    if (args_.out_scale.defined())
      gemm.out_multiplier = args_.out_scale.to(at::kFloat).reciprocal();
    if (args_.amax) gemm.amax = amax;

    const bool plain = epilogue.epilogue == lt::Epilogue::kNone && !gemm.c;
    if (!try_multiply(context_, gemm, {kOp, plain ? Route::kPlain : Route::kFused}))
      return std::nullopt;
    if (epilogue.has_mask() && epilogue.aux == lt::Aux::kWritten) clear_unused_bits(aux, gemm.n());
    return MatmulOutputs{gemm.out.owner, aux, sums, amax};
  }

  [[nodiscard]] MatmulOutputs unfused() const {
    const Tensor out = context_.empty(sizes_, at::toOpMathType(checked_.extra_dtype));
    if (fp8_ && !folded_) {
      multiply_each_batch(out);
    } else {
      multiply(context_, product(out), {kOp, Route::kUnfused});
    }
    return finish_matmul(out, args_, checked_);
  }

 private:
  static constexpr const char* kOp = "matmul_epilogue";

  [[nodiscard]] bool is_fusable() const {
    // With a zero alpha the library may skip its main loop, and with it the sums of a and b.
    if (args_.alpha.equal(0) && checked_.epilogue.writes_sum()) return false;
    // Before CUDA 13.2 a C scale of zero hangs the GPU (CUB-9627), so the library never sees one.
    if (args_.c_scale.defined() || (fp8_ && !folded_)) return false;
    if (!is_fp8(checked_.dtype)) return !args_.amax;
    // Our copy kernel moves pairs of bytes, and the library's aux of an FP8 output is FP8 too.
    return sizes_.back() % 2 == 0 && c10::multiply_integers(sizes_) > 0 &&
           checked_.epilogue.aux == lt::Aux::kUnused;
  }

  [[nodiscard]] Gemm with_scales(Gemm gemm, const Tensor& a_scale, const Tensor& b_scale) const {
    gemm.alpha = args_.alpha.toDouble();
    if (!fp8_) return gemm;
    gemm.a_scale = {a_scale, grain_of(a_scale, gemm.m(), gemm.k())};
    gemm.b_scale = {b_scale, grain_of(b_scale, gemm.n(), gemm.k())};
    gemm.fast_accum = args_.fast_accum;
    // An operand's real values may lie outside float16's range where the result's do not.
    if (checked_.extra_dtype == at::kBFloat16) gemm.dequantized_dtype = at::kBFloat16;
    return gemm;
  }

  [[nodiscard]] Gemm product(const Tensor& out) const {
    return with_scales(
        {rows(args_.a, Order::kAny), rows(args_.b, Order::kAny), rows(out, Order::kRowMajor)},
        checked_.a_scale, checked_.b_scale);
  }

  // cuBLASLt has one set of scales for all batches.
  void multiply_each_batch(const Tensor& out) const {
    for (int64_t index = 0; index < c10::multiply_integers(batch_); ++index) {
      const auto part = [&](Tensor tensor) {
        int64_t rest = index;
        for (size_t i = batch_.size(); i-- > 0 && tensor.dim() > 2; rest /= batch_[i]) {
          tensor = tensor.select(-3, rest % batch_[i] % tensor.size(-3));
        }
        return tensor;
      };
      const Tensor target = part(out);
      const Tensor aligned =
          target.nbytes() % 16 == 0 ? target : context_.empty(target.sizes(), out.scalar_type());
      multiply(context_,
               with_scales({matrix_of(part(args_.a)), matrix_of(part(args_.b)), matrix_of(aligned)},
                           part(checked_.a_scale), part(checked_.b_scale)),
               {kOp, Route::kUnfused});
      if (!aligned.is_same(target)) target.copy_(aligned);
    }
  }

  [[nodiscard]] Matrix rows(const Tensor& tensor, Order order) const {
    return folded_ ? matrix_of(tensor, order) : as_batch(tensor, batch_, order);
  }

  [[nodiscard]] Matrix vectors(const Tensor& tensor) const {
    return rows(tensor.unsqueeze(-2), Order::kRowMajor);
  }

  // The library reads aux in whole vectors, and from each batch's own matrix.
  [[nodiscard]] Matrix given_aux() const {
    Tensor aux = args_.aux.to(checked_.aux_dtype).contiguous();
    if (reinterpret_cast<uintptr_t>(aux.const_data_ptr()) % 16 != 0) aux = aux.clone();
    return rows(aux, Order::kRowMajor);
  }

  const Context& context_;
  const MatmulArgs& args_;
  const CheckedMatmul& checked_;
  at::IntArrayRef sizes_, batch_;
  bool fp8_;
  bool folded_;  // the batches share b and bias, so their rows make one tall GEMM
};

MatmulOutputs cuda_matmul(const MatmulArgs& args) {
  const CheckedMatmul checked(args);
  Policy policy = current_policy();
  policy.batch_invariant = false;  // this op does not promise it
  const Context context(args.a.device(), policy);
  const BatchedMatmul matmul(context, args, checked);
  if (policy.forward != Route::kUnfused) {
    if (auto outputs = matmul.fused()) return std::move(*outputs);
  }
  return matmul.unfused();
}

}  // namespace

TORCH_LIBRARY_IMPL(torch_ltmatmul, CUDA, m) {
  m.impl("lt_matmul_epilogue", matmul_op<cuda_matmul>);
}

}  // namespace ltmatmul::ops
