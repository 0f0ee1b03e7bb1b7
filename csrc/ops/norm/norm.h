// lt_rms_norm and lt_rotary. Their results are dense and keep the input's memory order, as do the
// inputs' gradients, so that heads which were a view of a projection go back to it as a view.
#pragma once

#include <ATen/core/DimVector.h>

#include "ops/core/types.h"

namespace ltmatmul::ops {

// The dimensions from the largest stride to the smallest. The last dimension keeps its place, as
// does any that has one element or is expanded.
at::DimVector memory_order(const Tensor& tensor);

// The values, dense in that order.
Tensor laid_out(const Tensor& tensor, at::IntArrayRef order);

inline ScalarType computed_in(const Tensor& input) {
  return input.scalar_type() == at::kDouble ? at::kDouble : at::kFloat;
}

void check_rms_norm(const Tensor& input, const Tensor& weight, double eps);
void check_rotary(const Tensor& input, const Tensor& cos, const Tensor& sin);
void check_order(const Tensor& tensor, at::IntArrayRef order);

// In differentiable ATen, with no promise about strides.
namespace composed {

Tensor rms_norm(const Tensor& input, const MaybeTensor& weight, double eps, double offset);
TensorPair rms_norm_backward(const Tensor& grad, const Tensor& input, const MaybeTensor& weight,
                             double eps, double offset, bool input_grad, bool weight_grad);
Tensor rotary(const Tensor& input, const Tensor& cos, const Tensor& sin, bool interleaved);
Tensor rotary_backward(const Tensor& grad, const Tensor& cos, const Tensor& sin, bool interleaved);

}  // namespace composed

namespace call {

Tensor rms_norm(const Tensor& input, const MaybeTensor& weight, double eps, double offset);

// The gradients of the input and the weight. One that is not asked for is None.
TensorPair rms_norm_backward(const Tensor& grad, const Tensor& input, const MaybeTensor& weight,
                             double eps, double offset, bool input_grad, bool weight_grad);

Tensor rotary(const Tensor& input, const Tensor& cos, const Tensor& sin, bool interleaved);

// `order` is the input's memory order.
Tensor rotary_backward(const Tensor& grad, const Tensor& cos, const Tensor& sin, bool interleaved,
                       at::IntArrayRef order);

}  // namespace call

}  // namespace ltmatmul::ops
