// One FP8 layer, an MLP or a gated MLP, as a chain of casts and GEMMs that is the same on every
// device. Scaling is stateless, and weights are cast again in backward: a saved copy would go stale
// unnoticed, and would undo the sharding of a sharded weight.
#pragma once

#include <c10/util/SmallVector.h>

#include "ops/core/tracked.h"
#include "ops/fp8/cast.h"

namespace ltmatmul::ops {

// It fits an integer, which backward can keep.
struct Recipe {
  Grain input = Grain::kNone;  // and gradients; kNone leaves them unquantised
  Grain weight = Grain::kRow;
  ScalarType input_dtype = at::kBFloat16;  // of the input's gradient
  ScalarType out_dtype = at::kBFloat16;
  ScalarType grad_dtype = at::kFloat8_e4m3fn;
  Activation activation = Activation::kNone;
  bool fast_accum = false;
  bool recompute = false;
};

// The layers are one, two (an MLP) or three (gate, up and down). All but a lone layer have float
// weights and no scales.
struct Network {
  Tensor input;
  c10::SmallVector<Layer, 3> layers;
  Tensor residual, input_scale, weight_scale;
  Recipe recipe;

  [[nodiscard]] size_t branches() const { return std::max<size_t>(1, layers.size() - 1); }
};

struct LinearFp8Options {
  std::string_view activation;
  MaybeTensor residual, weight_scale, input_scale;
  std::string_view scaling;
  std::optional<ScalarType> out_dtype, grad_dtype;
  std::optional<bool> fast_accum;
};

// Both check all of their arguments.
Network linear_network(const Tensor& input, const Layer& layer, const LinearFp8Options& options);
Network block_network(const Tensor& input, std::initializer_list<Layer> layers,
                      const BlockOptions& options);

// What a layer keeps for backward.
struct KeptLayer {
  Quantized input_t;      // if the weight trains
  Tensor weight_t_scale;  // where it spares backward a pass over the weight
  Tensor pre;             // its output before the activation, if that has a derivative to take
};
using Kept = std::array<KeptLayer, 3>;

// With `kept`, also what the gradients that are tracked will need.
Tensor run_forward(const Network& network, Kept* kept = nullptr);

// The cast of a block's hidden layer.
CastResult cast_hidden(const Kept& kept, size_t branches, const Recipe& recipe, Grain straight,
                       Grain transposed);

// The weight as the forward GEMM reads it.
CastResult cast_weight(const Tensor& weight, const Tensor& scale, const Recipe& recipe,
                       bool for_backward = false);

// With history, and under autocast with the cast input. `untracked` calls the op below autograd.
Tensor tracked_fp8(const Network& network, c10::function_ref<Tensor()> untracked);
Tensor tracked_linear_fp8(const Tensor& input, const Layer& layer, const LinearFp8Options& options);

}  // namespace ltmatmul::ops
