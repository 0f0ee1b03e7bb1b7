// The back end for GEMMs with a gate or an activation in the epilogue, on Hopper. It copies no
// operand: it serves 16-bit tensors whose rows start and end on 16 bytes.
#pragma once

#include "ops/gemm/contest.h"
#include "ops/gemm/gemm.h"

namespace ltmatmul::ops {

// These must have passed check_linear.
struct GatedLayers {
  const Tensor& input;
  const Layer &gate, &up;  // the second has no weight if the first is packed
  Tail tail;
  bool gate_first = true;
};

struct GatedGradient {
  const Tensor &grad, &down_weight;
  const Tensor &gate, &up;  // the second is undefined if the first is packed
  Tail tail;
  bool gate_first = true;
};

bool can_fuse_gate(const Context& context, const GatedLayers& layers);
bool can_fuse_gate(const Context& context, const GatedGradient& gradient);

// The hidden layer, then what is kept. Nothing if the GPU has no room for the kernel.
std::optional<Results> run_fused_gate(const Context& context, const GatedLayers& layers);

// The gradients of gate and up, or one that is packed.
std::optional<Results> run_fused_gate(const Context& context, const GatedGradient& gradient);

// A plain layer's activation, or its derivative. The GEMM has the bias for its vector, and for aux
// what is kept.
bool can_fuse_activation(const Context& context, const Gemm& gemm, const Tail& tail);

// The output and what is kept.
std::optional<Results> run_fused_activation(const Context& context, const Gemm& gemm,
                                            Activation activation);

// The output, and its column sums if they have a dtype.
std::optional<Results> run_fused_derivative(const Context& context, const Gemm& gemm,
                                            Activation activation, std::optional<ScalarType> sums);

// Persistent blocks stay until the end, so they must leave the multiprocessors that PyTorch is told
// to leave for other kernels, such as NCCL's.
kernels::Queue carved_queue(const Context& context);

// Whether a kernel of kernels/gemm/hopper started. Raises for all failures but the lack of room for
// a cluster, which a small share of a GPU can cause.
bool was_launched(cudaError_t status, const char* kernel);

}  // namespace ltmatmul::ops
