#include "ops/fp8/cast.h"

#include "ops/core/activations.h"
#include "ops/core/dispatch.h"
#include "ops/core/find_op.h"

namespace ltmatmul::ops {
namespace {

enum class Part : uint8_t { kData, kScale, kSums };

// Visits the tensors that the op computes, in the order in which it returns them.
template <typename Visitor>
void for_each_computed(CastResults& results, const CastRequest& request, Visitor visit) {
  const bool straight = request.straight != Grain::kNone;
  const bool transposed = request.transposed != Grain::kNone;
  for (size_t i = 0; i < (request.producer == Producer::kGateBackward ? 2U : 1U); ++i) {
    CastResult& result = results[i];
    result.straight.scale =
        result.straight.scale.defined() ? result.straight.scale : request.straight_scale;
    if (straight) visit(result.straight.data, Part::kData, false);
    if (straight && !request.straight_scale.defined())
      visit(result.straight.scale, Part::kScale, false);
    if (transposed && request.transposed_data) visit(result.transposed.data, Part::kData, true);
    if (request.shares_scale()) {
      result.transposed.scale = result.straight.scale;
    } else if (request.transposed_scale.defined()) {
      result.transposed.scale = request.transposed_scale;
    } else if (transposed) {
      visit(result.transposed.scale, Part::kScale, true);
    }
    if (request.sums) visit(result.sums, Part::kSums, false);
  }
}

at::SymDimVector scale_strides(Grain grain, const at::SymDimVector& sizes) {
  if (grain == Grain::kTensor) return {1};
  if (grain == Grain::k1x128) return {1, sizes[0].max(1)};
  return {grain == Grain::kRow ? 1 : round_up(sizes[1], 4), 1};
}

}  // namespace

CastResults cast_fp8(at::TensorList operands, const CastRequest& request) {
  static const auto op = find_op<decltype(cast_op<cast_fp8>)>("_cast_fp8");
  std::vector<Tensor> tensors = op.call(
      operands, static_cast<int64_t>(request.producer), static_cast<int64_t>(request.activation),
      request.dtype, static_cast<int64_t>(request.straight),
      static_cast<int64_t>(request.transposed), request.transposed_data,
      or_nullopt(request.straight_scale), or_nullopt(request.transposed_scale), request.sums);
  CastResults results;
  auto next = tensors.begin();
  for_each_computed(results, request,
                    [&](Tensor& tensor, Part, bool) { tensor = std::move(*next++); });
  return results;
}

Quantized without_padding(const Quantized& matrix) {
  const c10::SymInt blocks = blocks_in(matrix.data.sym_size(1));
  if (matrix.scale.dim() < 2 || matrix.scale.sym_size(1) <= blocks || matrix.scale.numel() == 1)
    return matrix;
  return {matrix.data, matrix.scale.narrow_symint(1, 0, blocks)};
}

CastResults allocate_results(const Tensor& operand, const CastRequest& request,
                             Allocator allocate) {
  const std::array<c10::SymInt, 2> sides{rows_of(operand), operand.sym_size(-1)};
  CastResults results;
  for_each_computed(results, request, [&](Tensor& tensor, Part part, bool transposed) {
    const c10::SymInt& rows = sides[transposed ? 1 : 0];
    const c10::SymInt& columns = sides[transposed ? 0 : 1];
    if (part == Part::kData) {
      const c10::SymInt padded = round_up(columns, kFp8Multiple);
      tensor = allocate({rows, padded}, {padded.max(1), 1}, request.dtype);
    } else if (part == Part::kScale) {
      const Grain grain = transposed ? request.transposed : request.straight;
      at::SymDimVector sizes = scale_sizes(grain, rows, columns);
      const at::SymDimVector strides = scale_strides(grain, sizes);
      if (transposed && grain >= Grain::k1x128)
        sizes[1] = round_up(sizes[1], 4);  // see without_padding
      tensor = allocate(sizes, strides, at::kFloat);
    } else {
      tensor = allocate({columns}, {1}, request.sums.value_or(at::kFloat));
    }
  });
  return results;
}

std::vector<Tensor> computed_tensors(CastResults results, const CastRequest& request) {
  std::vector<Tensor> tensors;
  for_each_computed(results, request,
                    [&](Tensor& tensor, Part, bool) { tensors.push_back(tensor); });
  return tensors;
}

std::vector<Tensor> produced_values(at::TensorList operands, const CastRequest& request) {
  const std::string_view activation = name_of(request.activation);
  switch (request.producer) {
    case Producer::kCopy:
      break;
    case Producer::kActivation:
      return {call::activate(operands[0], activation, std::nullopt)};
    case Producer::kGate:
      return {call::activate(operands[0], activation, operands[1])};
    case Producer::kDerivative:
      return {apply_derivative(operands[0], operands[1], request.activation)};
    case Producer::kGateBackward: {
      auto [gate, up] = call::gate_backward(operands[0], operands[1], operands[2], activation);
      return {std::move(gate), std::move(up)};
    }
  }
  return {operands[0]};
}

}  // namespace ltmatmul::ops
