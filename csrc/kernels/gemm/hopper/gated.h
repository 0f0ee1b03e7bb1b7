// GEMMs with a gate in the epilogue, for 16-bit matrices whose rows start on 16 bytes. No size may
// be 0. They round the products to 16 bits before the gate, as a GEMM and then a kernel do.
//
// A plain layer is a gate with no up: all that belongs to up is absent, and its factor is 1.
#pragma once

#include "common/activation.h"
#include "kernels/gemm/hopper/launch.h"

namespace ltmatmul::kernels::hopper {

enum class Pass : uint8_t { kForward, kBackward };

// The tile's width and the cluster's size that should be fastest. They change no bit of a result.
struct Tiling {
  int columns = 0, cluster = 0;
  double microseconds = 0;
};
Tiling tiling_for(Pass pass, bool has_up, Shape hidden, int64_t k, const Queue& queue);

// gate = input @ gate_weight.T + gate_bias, up likewise, and hidden = activation(gate) * up.
struct GatedForward {
  Extent extent;  // of hidden
  int64_t k = 0;
  Activation activation = Activation::kNone;
  Rows input, gate_weight, up_weight;
  const void* gate_bias = nullptr;
  const void* up_bias = nullptr;
  Rows hidden;
  Rows gate, up;  // both may be absent
};
cudaError_t gated_forward(const GatedForward& args, const Queue& queue);

// The gradients of gate and up, where that of hidden is grad @ down_weight.
struct GatedBackward {
  Extent extent;  // of hidden
  int64_t k = 0;
  Activation activation = Activation::kNone;
  Rows grad, down_weight, gate, up;
  Rows grad_gate, grad_up;
  float* partial_sums = nullptr;  // only without up: [slabs_of(rows), columns], to be added up
};

// How many partial sums each column of grad_gate has.
int64_t slabs_of(int64_t rows);

cudaError_t gated_backward(const GatedBackward& args, const Queue& queue);

}  // namespace ltmatmul::kernels::hopper
