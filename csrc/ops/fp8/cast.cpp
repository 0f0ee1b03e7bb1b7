#include "ops/fp8/cast.h"

#include <ATen/TensorOperators.h>

#include <limits>

#include "ops/core/activations.h"
#include "ops/core/dispatch.h"
#include "ops/linear/linear.h"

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

CastResults meta_cast(at::TensorList operands, const CastRequest& request) {
  const Tensor& like = operands[0];
  return allocate_results(like, request, [&](auto sizes, auto strides, ScalarType dtype) {
    return like.new_empty_strided_symint(sizes, strides, like.options().dtype(dtype));
  });
}

// In the sizes and strides that allocate_results gives.
Tensor stock_scale(const Tensor& matrix, Grain grain, ScalarType fp8, bool transposed) {
  const auto scale_for = [&](const Tensor& largest) {
    return (largest / largest_finite(fp8)).clamp_min(std::numeric_limits<float>::min());
  };
  const Tensor magnitudes = matrix.to(at::kFloat).abs();
  if (grain == Grain::kTensor) return scale_for(largest_of(magnitudes.flatten()));
  if (grain == Grain::kRow) return scale_for(largest_of(magnitudes));

  const int64_t height = grain == Grain::k1x128 ? 1 : kScaleBlock;
  const int64_t multiple = transposed || grain == Grain::k128x128 ? 4 : 1;
  const c10::SymInt across = ceil_div(matrix.sym_size(1), kScaleBlock * multiple) * multiple;
  const Tensor scale = scale_for(
      filled_up(magnitudes, height, kScaleBlock * multiple)
          .reshape_symint({ceil_div(matrix.sym_size(0), height), height, across, kScaleBlock})
          .amax({1, 3}));
  if (grain == Grain::k1x128) return scale.t().clone(at::MemoryFormat::Contiguous).t();
  return transposed ? scale : scale.slice_symint(1, 0, blocks_in(matrix.sym_size(1)));
}

// Values are produced in fp32 and rounded once, as in the kernel.
CastResults stock_cast(at::TensorList operands, const CastRequest& request) {
  std::vector<Tensor> wide;
  for (const Tensor& operand : operands) wide.push_back(as_rows(operand).to(at::kFloat));
  const std::vector<Tensor> produced = produced_values(wide, request);
  const auto quantized = [&](const Tensor& matrix, Grain grain, const Tensor& given,
                             bool transposed) {
    if (grain == Grain::kNone) return Quantized();
    const Tensor scale =
        given.defined() ? given : stock_scale(matrix, grain, request.dtype, transposed);
    if (transposed && !request.transposed_data) return Quantized{{}, scale};
    const Tensor values = saturated(matrix, spread_scale(scale, matrix), request.dtype);
    return Quantized{filled_up(values, 1, kFp8Multiple).contiguous().to(request.dtype), scale};
  };
  CastResults results;
  for (size_t i = 0; i < produced.size(); ++i) {
    const Tensor values = produced[i].to(operands[0].scalar_type());
    auto& [straight, transposed, sums] = results[i];
    straight = quantized(values, request.straight, request.straight_scale, false);
    transposed =
        quantized(values.t(), request.transposed,
                  request.shares_scale() ? straight.scale : request.transposed_scale, true);
    if (request.sums) sums = values.sum(0, false, at::kFloat).to(*request.sums);
  }
  return results;
}

}  // namespace

CastResults call::cast_fp8(at::TensorList operands, const CastRequest& request) {
  std::vector<Tensor> tensors =
      op_like<cast_op<cast_fp8>>("_cast_fp8")
          .call(operands, static_cast<int64_t>(request.producer),
                static_cast<int64_t>(request.activation), request.dtype,
                static_cast<int64_t>(request.straight), static_cast<int64_t>(request.transposed),
                request.transposed_data, or_nullopt(request.straight_scale),
                or_nullopt(request.transposed_scale), request.sums);
  CastResults results;
  auto next = tensors.begin();
  for_each_computed(results, request,
                    [&](Tensor& tensor, Part, bool) { tensor = std::move(*next++); });
  return results;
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
      if (transposed && grain >= Grain::k1x128) sizes[1] = round_up(sizes[1], 4);  // see CastResult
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

TORCH_LIBRARY_FRAGMENT(torch_ltmatmul, m) {
  // Integers stand for enums.
  define(
      m,
      "_cast_fp8(Tensor[] operands, int producer, int activation, ScalarType dtype, int straight, "
      "int transposed, bool transposed_data, Tensor? straight_scale, Tensor? transposed_scale, "
      "ScalarType? sums) -> Tensor[]");
}

TORCH_LIBRARY_IMPL(torch_ltmatmul, CPU, m) { m.impl("_cast_fp8", cast_op<stock_cast>); }
TORCH_LIBRARY_IMPL(torch_ltmatmul, Meta, m) { m.impl("_cast_fp8", cast_op<meta_cast>); }

}  // namespace ltmatmul::ops
