// The loss ops' schemas, their meaning in plain ATen, and their outputs' shapes.
#include <ATen/TensorOperators.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/constant_pad_nd.h>
#include <ATen/ops/cross_entropy_loss.h>
#include <ATen/ops/linear.h>

#include <cmath>

#include "ops/core/checks.h"
#include "ops/core/dispatch.h"
#include "ops/loss/chunks.h"

namespace ltmatmul::ops {
namespace {

void check_criterion(const Criterion& criterion) {
  const auto& [ignore_index, smoothing, z_loss, scale, softcap] = criterion;
  TORCH_CHECK_VALUE(smoothing >= 0 && smoothing <= 1,
                    "label_smoothing must be between 0 and 1, but got ", smoothing);
  TORCH_CHECK_VALUE(z_loss >= 0 && std::isfinite(z_loss),
                    "z_loss must be finite and not negative, but got ", z_loss);
  TORCH_CHECK_VALUE(std::isfinite(scale), "scale must be finite, but got ", scale);
  const double cap = softcap.value_or(1);
  TORCH_CHECK_VALUE(cap > 0 && std::isfinite(cap),
                    "softcap must be None, or finite and positive, but got ", cap);
}

// `rows` is the logits or the head's input.
void check_target(const Tensor& target, const char* name, const Tensor& rows) {
  TORCH_CHECK(is_served(rows.scalar_type()), name,
              " must be float16, bfloat16, float32 or float64, but got ", describe(rows));
  TORCH_CHECK(target.scalar_type() == at::kLong, "target must hold int64 class indices, but got ",
              describe(target));
  check_same_device("target", target, name, rows);
  TORCH_CHECK(rows.dim() >= 1 && target.sym_sizes() == rows.sym_sizes().slice(0, rows.dim() - 1),
              "target must have the shape of ", name, " without its last dimension, but got ",
              describe(target), " and ", describe(rows));
}

// What the softmax sees.
Tensor scores_of(const Tensor& logits, const Criterion& criterion) {
  Tensor scores = logits.to(wide(logits.scalar_type()));
  if (criterion.scale != 1) scores = scores * criterion.scale;
  return criterion.softcap ? (scores / *criterion.softcap).tanh() * *criterion.softcap : scores;
}

Tensor stock_cross_entropy(const Tensor& logits, const Tensor& target, int64_t ignore_index,
                           std::string_view reduction, double label_smoothing, double z_loss,
                           double scale, std::optional<double> softcap) {
  const Criterion criterion{ignore_index, label_smoothing, z_loss, scale, softcap};
  check_loss(logits, target, criterion);
  return reduced(stock_losses(logits, target, criterion), target, criterion,
                 parse_reduction(reduction));
}

Tensor stock_linear_cross_entropy(const Tensor& input, const Tensor& weight, const Tensor& target,
                                  const MaybeTensor& bias, int64_t ignore_index,
                                  std::string_view reduction, double label_smoothing, double z_loss,
                                  double scale, std::optional<double> softcap) {
  return stock_cross_entropy(at::linear(input, weight, bias), target, ignore_index, reduction,
                             label_smoothing, z_loss, scale, softcap);
}

// A trace of a CPU kernel is an op's decomposition, which must be functional and stock throughout.
Tensor linear_cross_entropy(const Tensor& input, const Tensor& weight, const Tensor& target,
                            const MaybeTensor& bias, int64_t ignore_index,
                            std::string_view reduction, double label_smoothing, double z_loss,
                            double scale, std::optional<double> softcap) {
  const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
  const auto run =
      may_be_traced(input) ? stock_linear_cross_entropy : untracked_linear_cross_entropy;
  return run(input, weight, target, bias, ignore_index, reduction, label_smoothing, z_loss, scale,
             softcap);
}

TensorPair cross_entropy_forward(const Tensor& logits, const Tensor& target, int64_t ignore_index,
                                 double label_smoothing, double z_loss, double scale,
                                 std::optional<double> softcap) {
  const Criterion criterion{ignore_index, label_smoothing, z_loss, scale, softcap};
  check_loss(logits, target, criterion);
  const Tensor scores = scores_of(logits, criterion);
  const Tensor largest = scores.amax(-1, true);
  const Tensor statistics = at::cat({largest, (scores - largest).exp().sum(-1, true)}, -1);
  return {stock_losses(logits, target, criterion),
          statistics.masked_fill(target.eq(ignore_index).unsqueeze(-1), 0).contiguous()};
}

Tensor cross_entropy_backward(const Tensor& grad, const Tensor& logits, const Tensor& target,
                              const Tensor& /*statistics*/, int64_t ignore_index,
                              double label_smoothing, double z_loss, double scale,
                              std::optional<double> softcap) {
  const Criterion criterion{ignore_index, label_smoothing, z_loss, scale, softcap};
  return stock_gradient(grad, logits, target, criterion).contiguous();
}

TensorPair losses_and_gradient(const Tensor& grad, const Tensor& logits, const Tensor& target,
                               int64_t ignore_index) {
  const Criterion criterion{ignore_index};
  check_loss(logits, target, criterion);
  return {stock_losses(logits, target, criterion),
          stock_gradient(grad, logits, target, criterion).contiguous()};
}

void scale_in_place(const Tensor& values, const Tensor& factor) {
  values.copy_(stock_scale_cast(values, factor, values.scalar_type()));
}

Tensor stock_early_loss(const Tensor& logits, const Tensor& target, const Tensor& /*count*/,
                        int64_t ignore_index) {
  return stock_cross_entropy(logits, target, ignore_index, "sum", 0, 0, 1, std::nullopt);
}

void multiply_chunk(const ChunkProduct& product) {
  const Tensor a = product.a.to(product.out.scalar_type());
  const Tensor b = product.b.to(product.out.scalar_type());
  if (product.bias.defined()) product.out.copy_(product.bias);
  product.out.addmm_(a, b, product.accumulates || product.bias.defined() ? 1 : 0);
}

HeadResults head_loss(const Tensor& input, const Tensor& weight, const Tensor& target,
                      const MaybeTensor& bias, const MaybeTensor& grad, Wanted wanted, bool defers,
                      bool may_wait, int64_t ignore_index, double label_smoothing, double z_loss,
                      double scale, std::optional<double> softcap) {
  const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
  const Head head{input, weight, or_undefined(bias)};
  const Criterion criterion{ignore_index, label_smoothing, z_loss, scale, softcap};
  check_loss(head, target, criterion);
  TORCH_CHECK(wanted == Wanted{} || or_undefined(grad).defined(), "gradients need a grad");
  if (may_be_traced(input)) {
    const Tensor logits = at::linear(input, weight, bias);
    auto [grad_input, grad_weight, grad_bias] =
        stock_gradients(or_undefined(grad), head, target, criterion, wanted);
    if (defers && wanted[1]) {
      const Tensor rows = as_rows(stock_gradient(or_undefined(grad), logits, target, criterion));
      grad_weight = at::constant_pad_nd(rows, {0, padded_classes(weight.size(0)) - weight.size(0)});
    }
    return {stock_losses(logits, target, criterion), grad_input, grad_weight, grad_bias, {}};
  }
  const auto product = [](const ChunkProduct& chunk) { multiply_chunk(chunk); };
  const auto rows = [&](const Tensor& losses, const Tensor& logits, const Tensor& targets,
                        const Tensor& grads) {
    losses.copy_(stock_losses(logits, targets, criterion));
    if (grads.defined()) logits.copy_(stock_gradient(grads, logits, targets, criterion));
  };
  return head_loss_in_chunks({head, target, or_undefined(grad), wanted, defers,
                              may_wait ? std::optional(ignore_index) : std::nullopt},
                             {product, rows});
}

Tensor empty_losses(const Tensor& rows, const Tensor& target, Reduction reduction) {
  return new_empty(rows, reduction == Reduction::kNone ? target.sym_sizes() : c10::SymIntArrayRef(),
                   wide(rows.scalar_type()));
}

Tensor meta_cross_entropy(const Tensor& logits, const Tensor& target, int64_t ignore_index,
                          std::string_view reduction, double label_smoothing, double z_loss,
                          double scale, std::optional<double> softcap) {
  check_loss(logits, target, {ignore_index, label_smoothing, z_loss, scale, softcap});
  return empty_losses(logits, target, parse_reduction(reduction));
}

Tensor meta_linear_cross_entropy(const Tensor& input, const Tensor& weight, const Tensor& target,
                                 const MaybeTensor& bias, int64_t ignore_index,
                                 std::string_view reduction, double label_smoothing, double z_loss,
                                 double scale, std::optional<double> softcap) {
  check_loss(Head{input, weight, or_undefined(bias)}, target,
             {ignore_index, label_smoothing, z_loss, scale, softcap});
  return empty_losses(input, target, parse_reduction(reduction));
}

TensorPair meta_loss_forward(const Tensor& logits, const Tensor& target, int64_t ignore_index,
                             double label_smoothing, double z_loss, double scale,
                             std::optional<double> softcap) {
  const Tensor losses = meta_cross_entropy(logits, target, ignore_index, "none", label_smoothing,
                                           z_loss, scale, softcap);
  return {losses, new_empty(logits, with_last_size(logits, 2), losses.scalar_type())};
}

Tensor meta_loss_backward(const Tensor& /*grad*/, const Tensor& logits, const Tensor& /*target*/,
                          const Tensor& /*statistics*/, int64_t /*ignore_index*/,
                          double /*label_smoothing*/, double /*z_loss*/, double /*scale*/,
                          std::optional<double> /*softcap*/) {
  return empty_rows(logits, logits.sym_size(-1));
}

HeadResults meta_head_loss(const Tensor& input, const Tensor& weight, const Tensor& target,
                           const MaybeTensor& bias, const MaybeTensor& /*grad*/, Wanted wanted,
                           bool defers, bool /*may_wait*/, int64_t ignore_index,
                           double label_smoothing, double z_loss, double scale,
                           std::optional<double> softcap) {
  const ScalarType dtype = input.scalar_type();
  Tensor grad_weight;
  if (wanted[1] && defers) {
    const int64_t classes = weight.sym_size(0).guard_int(__FILE__, __LINE__);
    grad_weight = new_empty(input, {rows_of(input), padded_classes(classes)}, dtype);
  } else if (wanted[1]) {
    grad_weight = new_empty(input, weight.sym_sizes(), wide(dtype));
  }
  return {meta_linear_cross_entropy(input, weight, target, bias, ignore_index, "none",
                                    label_smoothing, z_loss, scale, softcap),
          wanted[0] ? new_empty(input, input.sym_sizes(), unscaled(dtype)) : Tensor(),
          grad_weight,
          wanted[2] ? new_empty(input, {weight.sym_size(0)}, wide(dtype)) : Tensor(),
          {}};
}

Tensor meta_scale_cast(const Tensor& values, const Tensor& /*factor*/, ScalarType dtype) {
  return new_empty(values, values.sym_sizes(), dtype);
}

}  // namespace

Reduction parse_reduction(std::string_view name) {
  if (name == "none") return Reduction::kNone;
  TORCH_CHECK_VALUE(name == "mean" || name == "sum",
                    "reduction must be 'mean', 'sum' or 'none', but got '", name, "'");
  return name == "mean" ? Reduction::kMean : Reduction::kSum;
}

void check_loss(const Tensor& logits, const Tensor& target, const Criterion& criterion) {
  check_criterion(criterion);
  check_target(target, "logits", logits);
  TORCH_CHECK(logits.sym_size(-1) > 0, "there must be a class, but logits is ", describe(logits));
}

void check_loss(const Head& head, const Tensor& target, const Criterion& criterion) {
  check_criterion(criterion);
  check_linear(head.input, head.weight, head.bias, {});
  check_target(target, "input", head.input);
  TORCH_CHECK(head.weight.sym_size(0) > 0, "there must be a class, but weight is ",
              describe(head.weight));
}

Tensor counted(const Tensor& target, const Criterion& criterion) {
  return target.ne(criterion.ignore_index).sum();
}

Tensor reduced(const Tensor& losses, const Tensor& target, const Criterion& criterion,
               Reduction reduction) {
  if (reduction == Reduction::kNone) return losses;
  return reduction == Reduction::kSum ? losses.sum() : losses.sum() / counted(target, criterion);
}

Tensor stock_losses(const Tensor& logits, const Tensor& target, const Criterion& criterion) {
  const Tensor scores = as_rows(scores_of(logits, criterion));
  const Tensor targets = target.reshape_symint({rows_of(logits)});
  Tensor losses = at::cross_entropy_loss(scores, targets, {}, at::Reduction::None,
                                         criterion.ignore_index, criterion.label_smoothing);
  if (criterion.z_loss != 0) {
    const Tensor penalty = scores.logsumexp(-1).square() * criterion.z_loss;
    losses = losses + penalty.masked_fill(targets.eq(criterion.ignore_index), 0);
  }
  return losses.view_symint(target.sym_sizes());
}

Tensor stock_gradient(const Tensor& grad, const Tensor& logits, const Tensor& target,
                      const Criterion& criterion) {
  const Tensor scores = scores_of(logits, criterion);
  const Tensor targets = target.unsqueeze(-1);
  const Tensor classes = at::arange(logits.sym_size(-1), target.options());
  Tensor expected = classes.eq(targets).to(scores.scalar_type());
  if (const double smoothing = criterion.label_smoothing; smoothing != 0) {
    expected = expected * (1 - smoothing) + expected.mean(-1, true) * smoothing;
  }
  Tensor slopes = scores.softmax(-1);
  if (criterion.z_loss != 0) {
    slopes = slopes * (scores.logsumexp(-1, true) * (2 * criterion.z_loss) + 1);
  }
  slopes = (slopes - expected) * criterion.scale;
  if (criterion.softcap) slopes = slopes * (1 - (scores / *criterion.softcap).square());
  // The mean of no tokens sends an infinite gradient, which must not reach a higher derivative.
  const Tensor ignored = targets.eq(criterion.ignore_index);
  const Tensor grads = grad.expand_symint(target.sym_sizes()).unsqueeze(-1).masked_fill(ignored, 0);
  return (slopes.masked_fill(ignored, 0) * grads).to(logits.scalar_type());
}

TensorTriple stock_gradients(const Tensor& grad, const Head& head, const Tensor& target,
                             const Criterion& criterion, Wanted wanted) {
  if (wanted == Wanted{}) return {};
  const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
  const ScalarType sums = wide(head.input.scalar_type());
  const ScalarType kept = unscaled(head.input.scalar_type());
  const Tensor logits = at::linear(head.input, head.weight, or_nullopt(head.bias));
  const Tensor grad_logits = stock_gradient(grad, logits, target, criterion);
  const Tensor rows = as_rows(grad_logits);
  return {wanted[0] ? grad_logits.to(kept).matmul(head.weight.to(kept)) : Tensor(),
          wanted[1] ? rows.t().to(sums).mm(as_rows(head.input).to(sums)) : Tensor(),
          wanted[2] ? rows.sum(0, false, sums) : Tensor()};
}

Tensor stock_scale_cast(const Tensor& values, const Tensor& factor, ScalarType dtype) {
  return (values.to(factor.scalar_type()) * factor).to(dtype).contiguous();
}

Tensor untracked_cross_entropy(const Tensor& logits, const Tensor& target, int64_t ignore_index,
                               std::string_view reduction, double label_smoothing, double z_loss,
                               double scale, std::optional<double> softcap) {
  const Criterion criterion{ignore_index, label_smoothing, z_loss, scale, softcap};
  const Reduction how = parse_reduction(reduction);
  const Tensor losses = std::get<0>(call::cross_entropy_forward(logits, target, criterion));
  return reduced(losses, target, criterion, how);
}

Tensor untracked_linear_cross_entropy(const Tensor& input, const Tensor& weight,
                                      const Tensor& target, const MaybeTensor& bias,
                                      int64_t ignore_index, std::string_view reduction,
                                      double label_smoothing, double z_loss, double scale,
                                      std::optional<double> softcap) {
  const Criterion criterion{ignore_index, label_smoothing, z_loss, scale, softcap};
  const Reduction how = parse_reduction(reduction);
  const Head head{input, weight, or_undefined(bias)};
  return reduced(std::get<0>(call::head_loss(head, target, criterion)), target, criterion, how);
}

namespace call {

TensorPair cross_entropy_forward(const Tensor& logits, const Tensor& target,
                                 const Criterion& criterion) {
  const auto& [ignore_index, label_smoothing, z_loss, scale, softcap] = criterion;
  return op_like<ops::cross_entropy_forward>("_cross_entropy_forward")
      .call(logits, target, ignore_index, label_smoothing, z_loss, scale, softcap);
}

Tensor cross_entropy_backward(const Tensor& grad, const Tensor& logits, const Tensor& target,
                              const Tensor& statistics, const Criterion& criterion) {
  const auto& [ignore_index, label_smoothing, z_loss, scale, softcap] = criterion;
  return op_like<ops::cross_entropy_backward>("_cross_entropy_backward")
      .call(grad, logits, target, statistics, ignore_index, label_smoothing, z_loss, scale,
            softcap);
}

TensorPair losses_and_gradient(const Tensor& grad, const Tensor& logits, const Tensor& target,
                               int64_t ignore_index) {
  return op_like<ops::losses_and_gradient>("_losses_and_gradient")
      .call(grad, logits, target, ignore_index);
}

HeadResults head_loss(const Head& head, const Tensor& target, const Criterion& criterion,
                      const Tensor& grad, Wanted wanted, bool defers) {
  const auto& [ignore_index, label_smoothing, z_loss, scale, softcap] = criterion;
  return op_like<ops::head_loss>("_head_loss")
      .call(head.input, head.weight, target, or_nullopt(head.bias), or_nullopt(grad), wanted,
            defers,
            /*may_wait=*/!may_be_traced(head.input), ignore_index, label_smoothing, z_loss, scale,
            softcap);
}

Tensor scale_cast(const Tensor& values, const Tensor& factor, ScalarType dtype) {
  return op_like<scale_cast>("_scale_cast").call(values, factor, dtype);
}

void scale_in_place(const Tensor& values, const Tensor& factor) {
  op_like<ops::scale_in_place>("_scale_in_place").call(values, factor);
}

}  // namespace call

TORCH_LIBRARY_FRAGMENT(torch_ltmatmul, m) {
  const std::string options =
      "*, int ignore_index=-100, str reduction='mean', float label_smoothing=0.0, "
      "float z_loss=0.0, float scale=1.0, float? softcap=None) -> Tensor";
  const std::string criterion =
      "int ignore_index, float label_smoothing, float z_loss, float scale, float? softcap)";
  for (const std::string& schema : {
           "lt_cross_entropy(Tensor logits, Tensor target, " + options,
           "lt_linear_cross_entropy(Tensor input, Tensor weight, Tensor target, "
           "Tensor? bias=None, " +
               options,
           "_cross_entropy_forward(Tensor logits, Tensor target, " + criterion +
               " -> (Tensor losses, Tensor statistics)",
           "_cross_entropy_backward(Tensor grad, Tensor logits, Tensor target, "
           "Tensor statistics, " +
               criterion + " -> Tensor",
           "_head_loss(Tensor input, Tensor weight, Tensor target, Tensor? bias, Tensor? grad, "
           "bool[3] wanted, bool defers, bool may_wait, " +
               criterion +
               " -> (Tensor losses, Tensor grad_input, Tensor grad_weight, Tensor grad_bias, "
               "Tensor tokens)",
       }) {
    define(m, schema.c_str());
  }
  define(m, "_scale_cast(Tensor values, Tensor factor, ScalarType dtype) -> Tensor");
  // These serve eager calls alone.
  m.def("_early_loss(Tensor logits, Tensor target, Tensor count, int ignore_index) -> Tensor");
  m.def(
      "_losses_and_gradient(Tensor grad, Tensor logits, Tensor target, int ignore_index) "
      "-> (Tensor losses, Tensor grad_logits)");
  m.def("_scale_in_place(Tensor(a!) values, Tensor factor) -> ()");
}

TORCH_LIBRARY_IMPL(torch_ltmatmul, CPU, m) {
  m.impl("lt_cross_entropy", stock_cross_entropy);
  m.impl("lt_linear_cross_entropy", linear_cross_entropy);
  m.impl("_cross_entropy_forward", cross_entropy_forward);
  m.impl("_cross_entropy_backward", cross_entropy_backward);
  m.impl("_head_loss", head_loss);
  m.impl("_losses_and_gradient", losses_and_gradient);
  m.impl("_scale_cast", stock_scale_cast);
  m.impl("_scale_in_place", scale_in_place);
}

TORCH_LIBRARY_IMPL(torch_ltmatmul, Meta, m) {
  m.impl("lt_cross_entropy", meta_cross_entropy);
  m.impl("lt_linear_cross_entropy", meta_linear_cross_entropy);
  m.impl("_cross_entropy_forward", meta_loss_forward);
  m.impl("_cross_entropy_backward", meta_loss_backward);
  m.impl("_head_loss", meta_head_loss);
  m.impl("_scale_cast", meta_scale_cast);
}

LTMATMUL_IMPL_COMPOSED(m, m.impl("lt_cross_entropy", stock_cross_entropy);
                       m.impl("_early_loss", stock_early_loss);
                       m.impl("lt_linear_cross_entropy", stock_linear_cross_entropy))

}  // namespace ltmatmul::ops
