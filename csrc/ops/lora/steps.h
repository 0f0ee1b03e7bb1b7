// The private ops that adapted layers are made of. An adapter's `low` is its rank-sized
// intermediate, scale * dropout(input) @ a.T, so that its output is low @ b.T.
#pragma once

#include <vector>

#include "ops/fp8/gemm.h"

namespace ltmatmul::ops {

enum class LoraKind : uint8_t { kLinear, kMlp, kGated, kPacked };

// alpha * product + addend. For kForward the product is a @ b.T, for kGradInput a @ b, and for
// kGradWeight a.T @ b. Leading dimensions count as rows.
struct Product {
  Role role = Role::kForward;
  Tensor a, b;
  double alpha = 1;
  Tensor addend;
  bool wide = false;  // the result is float32
  int64_t policy = 0;

  [[nodiscard]] at::SymDimVector sizes() const;
  [[nodiscard]] ScalarType dtype() const { return wide ? at::kFloat : a.scalar_type(); }
};

// A dropout's mask is a function of these and of each element's place, so it is never stored.
struct Mask {
  Tensor seed;         // one int64
  int64_t stream = 0;  // tells the layers of one call apart
  double dropout = 0;

  explicit operator bool() const { return dropout > 0; }
};

// A block's hidden layer from the outputs of its first layers' bases. Any adapter may be absent.
struct Hidden {
  LoraKind kind = LoraKind::kMlp;
  Activation activation = Activation::kNone;
  bool gate_first = true;
  Tensor first, first_low, first_b;
  Tensor up, up_low, up_b;  // only for kGated
  Tensor last_a;
  Mask mask;  // the last layer's
};

struct HiddenBackward {
  Hidden hidden;
  Tensor grad;  // through the last layer's base
  Tensor grad_last_low;
  double first_scale = 1, up_scale = 1;
  bool wide = false;  // the factors' gradients are float32
  int64_t policy = 0;
};

// The gradients of first and up; of their lows, scaled and side by side; and of first_b, up_b and
// last_a.
using HiddenGradients = std::tuple<Tensor, Tensor, Tensor, Tensor, Tensor, Tensor>;

// Three of the ops below in terms of others, for the CPU and wherever our kernels do not serve.
std::vector<Tensor> composed_factors(at::TensorList factors, ScalarType dtype, bool stacks);
TensorPair composed_hidden(const Hidden& hidden, double last_scale);
HiddenGradients composed_hidden_backward(const HiddenBackward& args);

// The hidden layer, and the gradients of `first` and `up`, where those two hold their adapters'
// outputs already.
Tensor activated(const Hidden& hidden);
TensorPair through_activation(const Hidden& hidden, const Tensor& grad);

Tensor side_by_side(const Tensor& left, const Tensor& right);

namespace call {

Tensor lora_product(const Product& product);

// Contiguous copies in `dtype`. With `stacks`, the first two become one, the second below the
// first.
std::vector<Tensor> lora_factors(at::TensorList factors, ScalarType dtype, bool stacks);

// input * mask + addend, without the scale 1 / (1 - dropout). Without a mask it is the input.
Tensor lora_dropout(const Tensor& input, const Mask& mask, const Tensor& addend = {});

// The hidden layer, and the last adapter's low.
TensorPair lora_hidden(const Hidden& hidden, double last_scale);
HiddenGradients lora_hidden_backward(const HiddenBackward& args);

}  // namespace call

// The ops' own signatures around kernels that take the structs.
template <Tensor kKernel(const Product&)>
Tensor product_op(const Tensor& a, const Tensor& b, int64_t role, double alpha,
                  const MaybeTensor& addend, bool wide, int64_t policy) {
  return kKernel({static_cast<Role>(role), a, b, alpha, or_undefined(addend), wide, policy});
}

template <Tensor kKernel(const Tensor&, const Mask&, const Tensor&)>
Tensor dropout_op(const Tensor& input, const Tensor& seed, int64_t stream, double dropout,
                  const MaybeTensor& addend) {
  return kKernel(input, {seed, stream, dropout}, or_undefined(addend));
}

template <TensorPair kKernel(const Hidden&, double)>
TensorPair hidden_op(const Tensor& first, const MaybeTensor& first_low, const MaybeTensor& first_b,
                     const MaybeTensor& up, const MaybeTensor& up_low, const MaybeTensor& up_b,
                     const MaybeTensor& last_a, const MaybeTensor& seed, int64_t stream,
                     double dropout, int64_t kind, int64_t activation, bool gate_first,
                     double last_scale) {
  return kKernel({static_cast<LoraKind>(kind),
                  static_cast<Activation>(activation),
                  gate_first,
                  first,
                  or_undefined(first_low),
                  or_undefined(first_b),
                  or_undefined(up),
                  or_undefined(up_low),
                  or_undefined(up_b),
                  or_undefined(last_a),
                  {or_undefined(seed), stream, dropout}},
                 last_scale);
}

template <HiddenGradients kKernel(const HiddenBackward&)>
HiddenGradients hidden_backward_op(const Tensor& first, const MaybeTensor& first_low,
                                   const MaybeTensor& first_b, const MaybeTensor& up,
                                   const MaybeTensor& up_low, const MaybeTensor& up_b,
                                   const MaybeTensor& last_a, const MaybeTensor& seed,
                                   int64_t stream, double dropout, int64_t kind, int64_t activation,
                                   bool gate_first, const Tensor& grad,
                                   const MaybeTensor& grad_last_low, double first_scale,
                                   double up_scale, bool wide, int64_t policy) {
  return kKernel({{static_cast<LoraKind>(kind),
                   static_cast<Activation>(activation),
                   gate_first,
                   first,
                   or_undefined(first_low),
                   or_undefined(first_b),
                   or_undefined(up),
                   or_undefined(up_low),
                   or_undefined(up_b),
                   or_undefined(last_a),
                   {or_undefined(seed), stream, dropout}},
                  grad,
                  or_undefined(grad_last_low),
                  first_scale,
                  up_scale,
                  wide,
                  policy});
}

}  // namespace ltmatmul::ops
