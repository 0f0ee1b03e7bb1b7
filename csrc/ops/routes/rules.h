// Which route each step prefers, from measurements. The steps' tables say which routes can run, and
// lt/ranking.cpp prefers among cuBLASLt's algorithms.
#pragma once

#include <array>

#include "kernels/gemm/narrow.h"
#include "ops/gemm/gemm.h"

namespace ltmatmul::ops {

// What the padded route would copy, in bytes and in kernels.
struct PaddingCost {
  double copied_bytes = 0;
  int copies = 0;
  int64_t alignment = 16;  // of the worst operand as it is
};
bool padding_pays(const Context& context, const Gemm& gemm, const PaddingCost& cost);

bool narrow_kernel_pays(const Context& context, const Gemm& gemm, kernels::NarrowSize size,
                        bool aligned);

// Whether cuBLASLt's form of the activation may run without being forced.
bool is_accurate_when_fused(Activation activation, ScalarType dtype);

// `aligned` says that the GEMM's operands are aligned or will be padded.
Route forward_route(const Context& context, const Gemm& gemm, bool aligned);

// For the GEMM that gives the gradient of an activation's output.
Route hidden_gradient_route(const Context& context, const Gemm& gemm, bool aligned);

// Whether our own GEMM beats those two steps' routes, where it can read the operands.
bool own_epilogue_pays(const Context& context, const Gemm& gemm, const Tail& tail);

// For the weight gradient's GEMM.
Route bias_gradient_route(const Context& context, const Gemm& gemm, bool aligned);

// Whether the input gradient's GEMM, which is given, runs before the weight gradient's.
bool input_gradient_goes_first(const Gemm& gemm);

// Tokens, the length of the sum, and outputs or hidden units.
using Sizes = std::array<int64_t, 3>;

Route gated_forward_route(const Context& context, const Sizes& mkn);
Route gated_backward_route(const Context& context, const Sizes& mkn);

// For an FP8 weight against an input or a gradient that stays as it is. The first two flags say
// which of our two kernels can read the operands.
struct WeightOnlyCase {
  Sizes mkn;
  bool decodes, widens;
  bool block_scales, backward;
};
Route weight_only_route(const Context& context, const WeightOnlyCase& call);

// Whether one of those kernels should run in place of the input's cast and an FP8 GEMM.
bool spares_input_cast(const Context& context, const WeightOnlyCase& call);

}  // namespace ltmatmul::ops
