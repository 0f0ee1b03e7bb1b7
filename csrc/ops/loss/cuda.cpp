// The losses' steps on CUDA.
#include <torch/library.h>

#include "kernels/pointwise/loss.h"
#include "lt/error.h"
#include "lt/library.h"
#include "ops/core/checks.h"
#include "ops/loss/chunks.h"
#include "ops/routes/multiply.h"

namespace ltmatmul::ops {
namespace {

// The row kernel's operands, with one dimension for the tokens. Those not needed are undefined.
struct RowOperands {
  Tensor logits, target, losses, statistics, grad, grad_logits;
};

void* address_of(const Tensor& tensor) {
  return tensor.defined() ? const_cast<void*>(tensor.const_data_ptr()) : nullptr;
}

void run_rows(const Context& context, const RowOperands& operands, const Criterion& criterion) {
  const Matrix logits = matrix_of(operands.logits, Order::kRowMajor);
  const Tensor target = operands.target.contiguous();
  lt::require(
      kernels::cross_entropy({.extent = logits.extent(),
                              .logits = logits.as_rows(),
                              .target = target.const_data_ptr<int64_t>(),
                              .ignore_index = criterion.ignore_index,
                              .label_smoothing = criterion.label_smoothing,
                              .z_loss = criterion.z_loss,
                              .scale = criterion.scale,
                              .softcap = criterion.softcap.value_or(0),
                              .losses = address_of(operands.losses),
                              .statistics = address_of(operands.statistics),
                              .grad_logits = matrix_of(operands.grad_logits).as_rows(),
                              .grad = address_of(operands.grad),
                              .grad_stride = operands.grad.defined() ? operands.grad.stride(0) : 0,
                              .batch_invariant = context.policy().batch_invariant},
                             context.queue()),
      "the cross-entropy kernel");
}

// Calls `run` with the operands, or with each of their slices where that spares a copy of the
// logits, as for `logits[:, :-1]`.
template <typename Run>
void for_each_matrix(const RowOperands& operands, Run run) {
  constexpr int64_t kFewestElements = 1 << 20;  // for which a launch costs less than a copy
  const Tensor& logits = operands.logits;
  const bool has_gaps = logits.dim() == 3 && logits.size(0) > 1 && logits.stride(2) == 1 &&
                        logits.stride(0) != logits.size(1) * logits.stride(1);
  if (!has_gaps || logits.size(1) * logits.size(2) < kFewestElements) {
    RowOperands flat = operands;
    if (flat.grad.defined()) flat.grad = flat.grad.reshape(-1);
    run(flat);
    return;
  }
  for (int64_t i = 0; i < logits.size(0); ++i) {
    const auto slice = [&](const Tensor& all) { return all.defined() ? all.select(0, i) : all; };
    run({slice(logits), slice(operands.target), slice(operands.losses), slice(operands.statistics),
         slice(operands.grad), slice(operands.grad_logits)});
  }
}

at::DimVector sizes_of_statistics(const Tensor& target) {
  at::DimVector sizes(target.sizes());
  sizes.push_back(2);
  return sizes;
}

// `grad` with the target's shape.
Tensor checked_grad(const Tensor& grad, const Tensor& target, ScalarType dtype) {
  check_same_device("grad", grad, "target", target);
  TORCH_CHECK(grad.defined() && grad.scalar_type() == wide(dtype), "grad must be ",
              name_of(wide(dtype)), ", but got ", describe(grad));
  return grad.expand(target.sizes());
}

TensorPair cross_entropy_forward(const Tensor& logits, const Tensor& target, int64_t ignore_index,
                                 double label_smoothing, double z_loss, double scale,
                                 std::optional<double> softcap) {
  const Criterion criterion{ignore_index, label_smoothing, z_loss, scale, softcap};
  check_loss(logits, target, criterion);
  const Context context(logits.device());
  const ScalarType dtype = wide(logits.scalar_type());
  const RowOperands all{logits, target, context.empty(target.sizes(), dtype),
                        context.empty(sizes_of_statistics(target), dtype)};
  for_each_matrix(all, [&](const RowOperands& part) { run_rows(context, part, criterion); });
  return {all.losses, all.statistics};
}

Tensor cross_entropy_backward(const Tensor& grad, const Tensor& logits, const Tensor& target,
                              const Tensor& statistics, int64_t ignore_index,
                              double label_smoothing, double z_loss, double scale,
                              std::optional<double> softcap) {
  const Criterion criterion{ignore_index, label_smoothing, z_loss, scale, softcap};
  check_loss(logits, target, criterion);
  const Context context(logits.device());
  const RowOperands all{.logits = logits,
                        .target = target,
                        .statistics = statistics.contiguous(),
                        .grad = checked_grad(grad, target, logits.scalar_type()),
                        .grad_logits = context.empty(logits.sizes(), logits.scalar_type())};
  check_same_kind("statistics", statistics, "grad", grad);
  TORCH_CHECK(statistics.sizes() == at::IntArrayRef(sizes_of_statistics(target)),
              "statistics must hold two numbers for each of ", describe(target), ", but got ",
              describe(statistics));
  for_each_matrix(all, [&](const RowOperands& part) { run_rows(context, part, criterion); });
  return all.grad_logits;
}

TensorPair losses_and_gradient(const Tensor& grad, const Tensor& logits, const Tensor& target,
                               int64_t ignore_index) {
  const Criterion criterion{ignore_index};
  check_loss(logits, target, criterion);
  const Context context(logits.device());
  const RowOperands all{.logits = logits,
                        .target = target,
                        .losses = context.empty(target.sizes(), wide(logits.scalar_type())),
                        .grad = checked_grad(grad, target, logits.scalar_type()),
                        .grad_logits = context.empty(logits.sizes(), logits.scalar_type())};
  for_each_matrix(all, [&](const RowOperands& part) { run_rows(context, part, criterion); });
  return {all.losses, all.grad_logits};
}

void multiply_chunk(const Context& context, const ChunkProduct& product) {
  const bool by_rows = context.policy().batch_invariant && !product.sums_tokens;
  Gemm gemm{.a = matrix_of(product.a, by_rows ? Order::kRowMajor : Order::kAny),
            .b = matrix_of(product.b),
            .out = matrix_of(product.out),
            .tokens = product.sums_tokens ? Tokens::kInner : Tokens::kRows};
  // Tuning runs a GEMM many times, and each would add to the last one's result.
  if (product.accumulates) {
    gemm.c = is_on(Switch::kAutotune) ? matrix_of(product.out.clone()) : gemm.out;
  }
  if (product.bias.defined()) {
    Gemm biased = gemm;
    biased.epilogue = lt::Epilogue::kBias;
    biased.vector = matrix_of(product.bias, Order::kRowMajor);
    if (try_multiply(context, biased, {product.op, Route::kFused})) return;
  }
  multiply(context, gemm, {product.op});
  if (product.bias.defined()) product.out.add_(product.bias);
}

HeadResults head_loss(const Tensor& input, const Tensor& weight, const Tensor& target,
                      const MaybeTensor& bias, const MaybeTensor& grad, Wanted wanted, bool defers,
                      bool may_wait, int64_t ignore_index, double label_smoothing, double z_loss,
                      double scale, std::optional<double> softcap) {
  const Head head{input, weight, or_undefined(bias)};
  const Criterion criterion{ignore_index, label_smoothing, z_loss, scale, softcap};
  check_loss(head, target, criterion);
  if (wanted != Wanted{}) checked_grad(or_undefined(grad), target, input.scalar_type());
  const Context context(input.device());
  const bool drops = may_wait && !lt::cublaslt().is_capturing(context.queue().stream);
  const auto product = [&](const ChunkProduct& chunk) { multiply_chunk(context, chunk); };
  const auto rows = [&](const Tensor& losses, const Tensor& logits, const Tensor& targets,
                        const Tensor& grads) {
    run_rows(context, {logits, targets, losses, {}, grads, only_if(grads.defined(), logits)},
             criterion);
  };
  return head_loss_in_chunks({head, target, or_undefined(grad), wanted, defers,
                              drops ? std::optional(ignore_index) : std::nullopt},
                             {product, rows});
}

bool kernel_scales(const Tensor& values, const Tensor& factor, ScalarType dtype) {
  return is_16_bit(dtype) &&
         (values.scalar_type() == at::kFloat || values.scalar_type() == dtype) &&
         values.is_contiguous() && reinterpret_cast<uintptr_t>(values.const_data_ptr()) % 16 == 0 &&
         factor.scalar_type() == at::kFloat && factor.dim() == 0 &&
         factor.device() == values.device();
}

void run_scale_cast(const Context& context, const Tensor& values, const Tensor& factor,
                    const Tensor& out) {
  const ScalarType dtype = out.scalar_type();
  lt::require(kernels::scale_cast(
                  {.count = values.numel(),
                   .values = address_of(values),
                   .wide_values = values.scalar_type() == at::kFloat,
                   .factor = factor.const_data_ptr<float>(),
                   .out = out.mutable_data_ptr(),
                   .dtype = dtype == at::kHalf ? kernels::Dtype::kHalf : kernels::Dtype::kBFloat16},
                  context.queue()),
              "the scale-and-cast kernel");
}

Tensor scale_cast(const Tensor& values, const Tensor& factor, ScalarType dtype) {
  if (!kernel_scales(values, factor, dtype)) return stock_scale_cast(values, factor, dtype);
  const Context context(values.device());
  Tensor out = context.empty(values.sizes(), dtype);
  run_scale_cast(context, values, factor, out);
  return out;
}

void scale_in_place(const Tensor& values, const Tensor& factor) {
  if (kernel_scales(values, factor, values.scalar_type())) {
    run_scale_cast(Context(values.device()), values, factor, values);
  } else {
    values.mul_(factor);
  }
}

}  // namespace

TORCH_LIBRARY_IMPL(torch_ltmatmul, CUDA, m) {
  m.impl("lt_cross_entropy", untracked_cross_entropy);
  m.impl("lt_linear_cross_entropy", untracked_linear_cross_entropy);
  m.impl("_cross_entropy_forward", cross_entropy_forward);
  m.impl("_cross_entropy_backward", cross_entropy_backward);
  m.impl("_head_loss", head_loss);
  m.impl("_losses_and_gradient", losses_and_gradient);
  m.impl("_scale_cast", scale_cast);
  m.impl("_scale_in_place", scale_in_place);
}

}  // namespace ltmatmul::ops
