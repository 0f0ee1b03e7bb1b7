// lt_cross_entropy and lt_linear_cross_entropy, and the private ops that train them.
#pragma once

#include <array>

#include "ops/core/types.h"

namespace ltmatmul::ops {

enum class Reduction : uint8_t { kNone, kMean, kSum };

// What turns a row of logits and its target into a loss.
struct Criterion {
  int64_t ignore_index = 0;
  double label_smoothing = 0, z_loss = 0, scale = 1;
  std::optional<double> softcap;
};

// The layer that makes the logits. The bias may be undefined.
struct Head {
  Tensor input, weight, bias;
};

using Wanted = std::array<bool, 3>;  // the gradients of a head's input, weight and bias
// Each token's loss, those three gradients, and the indices of the tokens that took part in a
// deferred one if some did not.
using HeadResults = std::tuple<Tensor, Tensor, Tensor, Tensor, Tensor>;

// The dtype of losses and of sums.
inline ScalarType wide(ScalarType dtype) { return dtype == at::kDouble ? dtype : at::kFloat; }

// The dtype of the input's gradient while it may still lack a factor, for which float16 has no
// range.
inline ScalarType unscaled(ScalarType dtype) { return dtype == at::kHalf ? at::kFloat : dtype; }

// The fast GEMMs need rows of logits in multiples of 16 bytes, and like whole cache lines.
int64_t padded_classes(int64_t classes);

// Whether the tensor may be a tracer's, whose values cannot be looked at.
inline bool may_be_traced(const Tensor& tensor) {
  return tensor.key_set().has(c10::DispatchKey::Python);
}

Reduction parse_reduction(std::string_view name);
void check_loss(const Tensor& logits, const Tensor& target, const Criterion& criterion);
void check_loss(const Head& head, const Tensor& target, const Criterion& criterion);

// The number of tokens that are not ignored.
Tensor counted(const Tensor& target, const Criterion& criterion);
Tensor reduced(const Tensor& losses, const Tensor& target, const Criterion& criterion,
               Reduction reduction);

// Each token's loss, and the gradients for `grad` of those losses, in differentiable stock ops.
// `grad` has the target's shape, or no dimension.
Tensor stock_losses(const Tensor& logits, const Tensor& target, const Criterion& criterion);
Tensor stock_gradient(const Tensor& grad, const Tensor& logits, const Tensor& target,
                      const Criterion& criterion);
TensorTriple stock_gradients(const Tensor& grad, const Head& head, const Tensor& target,
                             const Criterion& criterion, Wanted wanted);

// The public ops without autograd, on any device that has the private ones.
Tensor untracked_cross_entropy(const Tensor& logits, const Tensor& target, int64_t ignore_index,
                               std::string_view reduction, double label_smoothing, double z_loss,
                               double scale, std::optional<double> softcap);
Tensor untracked_linear_cross_entropy(const Tensor& input, const Tensor& weight,
                                      const Tensor& target, const MaybeTensor& bias,
                                      int64_t ignore_index, std::string_view reduction,
                                      double label_smoothing, double z_loss, double scale,
                                      std::optional<double> softcap);

// _scale_cast in stock ops.
Tensor stock_scale_cast(const Tensor& values, const Tensor& factor, ScalarType dtype);

namespace call {

// Each token's loss, and two numbers a token from which backward gets the softmax.
TensorPair cross_entropy_forward(const Tensor& logits, const Tensor& target,
                                 const Criterion& criterion);
Tensor cross_entropy_backward(const Tensor& grad, const Tensor& logits, const Tensor& target,
                              const Tensor& statistics, const Criterion& criterion);

// Both in one pass, for the plain criterion.
TensorPair losses_and_gradient(const Tensor& grad, const Tensor& logits, const Tensor& target,
                               int64_t ignore_index);

// Each token's loss, and the wanted gradients for `grad`; the others are None. The input's has the
// `unscaled` dtype and the parameters' the `wide` one. Where the host may wait for the device,
// ignored tokens are left out of the GEMMs. With `defers`, the logits' gradient stands in for the
// weight's, as a matrix of `padded_classes` columns.
HeadResults head_loss(const Head& head, const Tensor& target, const Criterion& criterion,
                      const Tensor& grad = {}, Wanted wanted = {}, bool defers = false);

// values * factor, rounded once. The factor is wide and has no dimension.
Tensor scale_cast(const Tensor& values, const Tensor& factor, ScalarType dtype);

// On a GPU a factor of 1 costs no pass over 16-bit values.
void scale_in_place(const Tensor& values, const Tensor& factor);

}  // namespace call

}  // namespace ltmatmul::ops
