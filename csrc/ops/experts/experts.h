// lt_grouped_linear and lt_experts. Their passes are the same on every device, and call the private
// ops in steps.h.
#pragma once

#include "ops/experts/steps.h"

namespace ltmatmul::ops::experts {

// One layer of every expert. An FP8 weight has a scale.
struct Stack {
  Tensor weight, bias, scale;
};

struct GroupedArguments {
  Tensor input, offsets;
  Stack layer;
};

struct Arguments {
  Tensor input, index, routing_weights;
  Stack first, down;
  GateArguments gate;
};

GateArguments parse_gate(std::string_view activation, std::string_view layout,
                         std::optional<double> limit, double up_offset);

template <auto kRun>
Tensor grouped_linear_op(const Tensor& input, const Tensor& weight, const Tensor& offsets,
                         const MaybeTensor& bias, const MaybeTensor& weight_scale) {
  return kRun(
      GroupedArguments{input, offsets, {weight, or_undefined(bias), or_undefined(weight_scale)}});
}

template <auto kRun>
Tensor experts_op(const Tensor& input, const Tensor& index, const Tensor& routing_weights,
                  const Tensor& gate_up_weight, const Tensor& down_weight,
                  std::string_view activation, const MaybeTensor& gate_up_bias,
                  const MaybeTensor& down_bias, std::string_view gate, std::optional<double> limit,
                  double up_offset, const MaybeTensor& gate_up_scale,
                  const MaybeTensor& down_scale) {
  return kRun(Arguments{input,
                        index,
                        routing_weights,
                        {gate_up_weight, or_undefined(gate_up_bias), or_undefined(gate_up_scale)},
                        {down_weight, or_undefined(down_bias), or_undefined(down_scale)},
                        parse_gate(activation, gate, limit, up_offset)});
}

// These raise for bad arguments, and give them back with float32 scales and with tokens as rows.
GroupedArguments checked(const GroupedArguments& args);
Arguments checked(const Arguments& args);

// The rows of a result with the input's leading dimensions.
Tensor shaped_like(const Tensor& input, const Tensor& rows);

// What backward needs beside the arguments.
struct Kept {
  Sorted sorted;
  Tensor pre;
};

// For checked arguments. The second is made of differentiable ops.
Tensor forward(const Arguments& args, Kept* kept = nullptr);
Tensor composed_forward(const Arguments& args);

namespace call {

Tensor run(const GroupedArguments& args);
Tensor run(const Arguments& args);

}  // namespace call

}  // namespace ltmatmul::ops::experts
