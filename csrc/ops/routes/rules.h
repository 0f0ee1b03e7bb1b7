// The routes of each step, best first. All that was measured about routes is in rules.cpp.
#pragma once

#include "ops/gemm/gemm.h"
#include "ops/routes/choice.h"

namespace ltmatmul::ops {

// `copied` is what the padded route would copy, in bytes and in kernels.
struct PaddingCost {
  double copied_bytes = 0;
  int copies = 0;
  int64_t alignment = 16;  // of the worst operand as it is
};
bool padding_pays(const Context& context, const Gemm& gemm, const PaddingCost& cost);

// `aligned` says that the GEMM's operands are aligned or will be padded.
Routes forward_routes(const Context& context, const Gemm& gemm, Activation activation,
                      bool aligned);

// For the GEMM that gives the gradient of an activation's output. `fusable` says that what was
// saved is the aux of a backward epilogue.
Routes hidden_gradient_routes(const Context& context, const Gemm& gemm, Activation activation,
                              bool fusable, bool aligned);

// For the weight gradient's GEMM.
Routes bias_gradient_routes(const Context& context, const Gemm& gemm, bool transposed_weight,
                            bool aligned);

}  // namespace ltmatmul::ops
