// What lt_linear_fp8 and the FP8 blocks are made of: a layer's checks, casts and GEMMs, the same on
// every device. Scaling is stateless, and weights are cast again in backward: a saved copy would go
// stale unnoticed, and would undo the sharding of a sharded weight.
#pragma once

#include <span>

#include "ops/core/autograd.h"
#include "ops/fp8/cast.h"
#include "ops/fp8/gemm.h"

namespace ltmatmul::ops {

// It fits an integer, which backward can keep.
struct Fp8Settings {
  Grain input = Grain::kNone;  // and gradients; kNone leaves them unquantised
  Grain weight = Grain::kRow;
  ScalarType input_dtype = at::kBFloat16;  // of the input's gradient
  ScalarType out_dtype = at::kBFloat16;
  ScalarType grad_dtype = at::kFloat8_e4m3fn;
  Activation activation = Activation::kNone;
  bool fast_accum = false;
  uint8_t unused = 0;
};

inline bool is_castable(ScalarType dtype) { return is_16_bit(dtype) || dtype == at::kFloat; }

Fp8Settings settings_for(const Tensor& input, std::string_view scaling,
                         std::string_view activation);

// Only a lone layer takes operands that are FP8 already.
void check_fp8_input(const Tensor& input, bool may_be_fp8);
void check_fp8_layer(const Tensor& input, const Layer& layer, const c10::SymInt& k,
                     const Fp8Settings& settings, bool may_be_fp8);
void check_fp8_output(const Tensor& input, const Layer& last, const Tensor& residual,
                      const Fp8Settings& settings, bool has_input_scale);

// Raises for the derivatives that FP8 does not have.
void check_fp8_trainable(const Tensor& input, const Layers& layers, const MaybeTensor& residual);

// What a layer keeps for backward.
struct KeptLayer {
  Tensor weight;          // if the input's gradient is tracked
  Quantized input_t;      // if the weight trains
  Tensor weight_t_scale;  // where it spares backward a pass over the weight
  Tensor pre;             // its output before the activation, if that has a derivative to take
};

// The weight as the forward GEMM reads it.
CastResult cast_weight(const Tensor& weight, const Tensor& scale, const Fp8Settings& settings,
                       bool for_backward = false);

// The same without padding, for a product with an operand that stays as it is.
Quantized stored_weight(const Tensor& weight, const Tensor& scale, const Fp8Settings& settings);

// The grain of a given scale, or else `dynamic`.
Grain given_or(Grain dynamic, const Tensor& scale, const Tensor& operand);

inline Tensor as_dtype(const Tensor& tensor, ScalarType dtype) {
  return !tensor.defined() || tensor.scalar_type() == dtype ? tensor : tensor.to(dtype);
}

// Casts the weight and describes input @ weight.T + bias, with the leading sizes of `like`. It
// fills `kept`, if there is one; `passes_back` says that the input's gradient is tracked.
Fp8Gemm forward_gemm(const Tensor& like, const CastResult& input, const Layer& layer,
                     const Tensor& weight_scale, const Fp8Settings& settings, KeptLayer* kept,
                     bool passes_back);

// For each slot from the first on.
void save_for_fp8_backward(AutogradContext* ctx, const Fp8Settings& settings,
                           std::span<KeptLayer> kept);

// The backward of layers whose three GEMMs are all FP8. Gradients pass straight through the casts.
class Fp8Backward {
 public:
  // Unpacks the saved tensors, so autograd must still be on: a checkpoint recomputes them.
  Fp8Backward(AutogradContext* ctx, const Tensor& grad_output);

  // Casts what `producer` makes of the operands, as the gradient of the layer in `slot`, and of the
  // up layer too where the producer has two outputs.
  [[nodiscard]] CastResults cast(at::TensorList operands, Producer producer, LayerSlot slot,
                                 bool to_input) const;

  // The same for the gradient of the first layer's activated output.
  [[nodiscard]] CastResult cast_derivative(const Tensor& grad) const;

  // With `to_input`, also the gradient of the layer's input plus the addend.
  [[nodiscard]] LayerGradients through(LayerSlot slot, const CastResult& grad, bool to_input,
                                       const Tensor& addend = {}) const;

  Memo memo;
  Fp8Settings settings;
  std::array<KeptLayer, 3> kept;

 private:
  const Tensor& grad_output_;
};

}  // namespace ltmatmul::ops
