// The private ops that lt_grouped_linear and lt_experts are made of.
//
// A slot is one choice of one token. Sorted by expert, slots become rows, and an expert's rows are
// its group. Slots that name no expert come last, as the tail. All results are contiguous.
#pragma once

#include "common/experts.h"
#include "ops/core/types.h"

namespace ltmatmul::ops::experts {

using SortedTensors = std::tuple<Tensor, Tensor, Tensor, Tensor>;

// All are int32, and -1 stands for the tail.
struct Sorted {
  Tensor offsets;        // [E], where each group ends
  Tensor tokens, slots;  // [rows], where each row comes from
  Tensor places;         // [M, top], the row of each slot
};

inline ScalarType summed_in(const Tensor& tensor) {
  return tensor.scalar_type() == at::kDouble ? at::kDouble : at::kFloat;
}

// An ExpertGate as the arguments of an op.
struct GateArguments {
  int64_t activation = 0, layout = 0;
  std::optional<double> limit;
  double up_offset = 0;

  [[nodiscard]] ExpertGate parsed() const;
};

// Each group's rows times its weight [N, K], transposed. The tail gives zeros.
struct Product {
  const Tensor& input;
  const Tensor& weight;
  const Tensor& offsets;
  Tensor bias, scale;
  Tensor sources, places;         // if given, the rows are gathered from the input
  std::optional<int64_t> policy;  // the forward's, if this is a backward
};

template <auto kRun>
Tensor product_op(const Tensor& input, const Tensor& weight, const Tensor& offsets,
                  const MaybeTensor& bias, const MaybeTensor& scale, const MaybeTensor& sources,
                  const MaybeTensor& places, std::optional<int64_t> policy) {
  return kRun({input, weight, offsets, or_undefined(bias), or_undefined(scale),
               or_undefined(sources), or_undefined(places), policy});
}

// left.T @ right for each group.
struct Outer {
  const Tensor& left;
  const Tensor& right;
  const Tensor& offsets;
  int64_t policy = 0;
  Tensor sources, places;  // if given, the rows of one operand are gathered
  bool gathers_left = false;
};

template <auto kRun>
Tensor outer_op(const Tensor& left, const Tensor& right, const Tensor& offsets, int64_t policy,
                const MaybeTensor& sources, const MaybeTensor& places, bool gathers_left) {
  return kRun(
      {left, right, offsets, policy, or_undefined(sources), or_undefined(places), gathers_left});
}

template <auto kRun>
Tensor gate_op(const Tensor& pre, int64_t activation, int64_t layout, std::optional<double> limit,
               double up_offset) {
  return kRun(pre, GateArguments{activation, layout, limit, up_offset}.parsed());
}

template <auto kRun>
TensorTriple gate_backward_op(const Tensor& grad, const Tensor& pre, const Tensor& factors,
                              bool keep_hidden, int64_t activation, int64_t layout,
                              std::optional<double> limit, double up_offset) {
  return kRun(grad, pre, factors, keep_hidden,
              GateArguments{activation, layout, limit, up_offset}.parsed());
}

namespace call {

Sorted sort_slots(const Tensor& index, const c10::SymInt& experts);

// Row i is input[sources[i]], or zeros. `places` says where each of the input's rows went. This op
// and the next are each other's gradient.
Tensor gather_rows(const Tensor& input, const Tensor& sources, const Tensor& places);

// Row m is the sum over j of weights[m, j] * rows[places[m, j]].
Tensor combine_rows(const Tensor& rows, const Tensor& sources, const Tensor& places,
                    const MaybeTensor& weights = std::nullopt);

Tensor product(const Product& args);
Tensor outer_products(const Outer& args);

// The sum of each group's rows, each times its one of factors [rows, 1].
Tensor group_sums(const Tensor& rows, const Tensor& offsets, const MaybeTensor& factors);

Tensor gate(const Tensor& pre, const GateArguments& gate);

// Where the hidden layer's gradient is factors * grad: the gradient of `pre`, the hidden layer
// times the factors (if it is kept), and the factors' gradient. So no expert's output is needed
// again.
TensorTriple gate_backward(const Tensor& grad, const Tensor& pre, const Tensor& factors,
                           bool keep_hidden, const GateArguments& gate);

}  // namespace call

// In differentiable ATen.
namespace stock {

Tensor gather_rows(const Tensor& input, const Tensor& sources, const Tensor& places);
Tensor combine_rows(const Tensor& rows, const Tensor& sources, const Tensor& places,
                    const MaybeTensor& weights);
Tensor product(const Product& args);
Tensor outer_products(const Outer& args);
Tensor group_sums(const Tensor& rows, const Tensor& offsets, const MaybeTensor& factors);
Tensor gate(const Tensor& pre, const ExpertGate& gate);

}  // namespace stock

}  // namespace ltmatmul::ops::experts
