// The memory-bound kernels around the GEMMs. They use 64-bit indices, 16-byte accesses wherever
// the operands' alignment allows, and sums in a fixed order, in fp32 (fp64 for fp64).
#pragma once

#include <cstddef>

#include "common/activation.h"
#include "kernels/kernels.h"

namespace ltmatmul::kernels {

struct Activate {
  Extent extent;
  Activation activation = Activation::kNone;
  Rows input;
  void* bias = nullptr;
  Rows other;  // multiplies the activation if `gated`, and is otherwise added to it
  bool gated = false;
  Rows out;   // may be the input, or absent
  Rows pre;   // receives input + bias; may be the input
  Rows mask;  // receives a bit for each column, set where ReLU passes the value
};
cudaError_t activate(const Activate& args, const Queue& queue);

// out = grad * activation'(saved), and its column sums, in one pass. Without an activation, only
// the sums of grad.
struct ActivationBackward {
  Extent extent;
  Activation activation = Activation::kNone;
  Rows grad;
  Rows saved;  // the pre-activation; for ReLU also its output, or its mask
  bool saved_is_mask = false;
  Rows out;  // may be grad
  void* sums = nullptr;
  bool wide_sums = false;   // sums has the type that they are added in, not the extent's
  void* scratch = nullptr;  // of column_sum_scratch_bytes, if there are sums
};
cudaError_t activation_backward(const ActivationBackward& args, const Queue& queue);
size_t column_sum_scratch_bytes(const Extent& extent, const Queue& queue);

// The column sums of partial sums. The extent has the partials' sizes and the data's dtype.
struct SlabSums {
  Extent extent;
  const void* partials = nullptr;
  void* sums = nullptr;
  bool wide_sums = false;
};
cudaError_t sum_slabs(const SlabSums& args, const Queue& queue);

// The gradients of activation(gate) * up.
struct GateBackward {
  Extent extent;
  Activation activation = Activation::kNone;
  Rows grad, gate, up;
  Rows grad_gate, grad_up;
};
cudaError_t gate_backward(const GateBackward& args, const Queue& queue);

// Copies matrices into contiguous, 16-byte aligned ones of another size, cropping them or filling
// them up with zeros. Source rows may start at any even address; all rows have an even length in
// bytes.
struct PadCopy {
  int64_t element_bytes = 2;
  int64_t batch = 1;
  Rows source;
  int64_t source_rows = 0, source_columns = 0, source_batch_stride = 0;
  void* target = nullptr;
  int64_t target_rows = 0, target_columns = 0;
};
cudaError_t pad_copy(const PadCopy& args, const Queue& queue);

// Sixteen zero bytes on the current device, which stay there until the process ends.
cudaError_t device_zero(void** address);

}  // namespace ltmatmul::kernels
