// The kernels of a mixture of experts. ops/experts/steps.h explains slots, groups and the tail.
// None of them makes the host wait, and every sum has a fixed order.
#pragma once

#include "common/experts.h"
#include "kernels/kernels.h"

namespace ltmatmul::kernels {

// Group g has the rows from ends[g - 1] up to ends[g], and group `count` is the tail. A launch
// covers the groups from `first` up to `last`.
struct Groups {
  const int32_t* ends = nullptr;
  int count = 0;
  int rows = 0;
  int first = 0, last = count + 1;
};

// Fails a device assertion if the ends fall, or pass the rows. The other kernels only clamp them.
cudaError_t check_groups(const Groups& groups, const Queue& queue);

// A stable sort.
struct SortSlots {
  const void* index = nullptr;
  bool wide_index = false;  // int64, and not int32
  int count = 0, top = 0, experts = 0;
  int32_t *ends = nullptr, *tokens = nullptr, *slots = nullptr, *places = nullptr;
};
cudaError_t sort_slots(const SortSlots& args, const Queue& queue);

// Copies each token to the `top` rows that `places` gives it, and clears those without a source.
struct GatherRows {
  Extent extent;  // of the input
  Rows input;
  const int32_t *sources = nullptr, *places = nullptr;
  int top = 1;
  Rows out;
};
cudaError_t gather_rows(const GatherRows& args, const Queue& queue);

// Row m of `out` is the sum over j of weights[m, j] * input[places[m, j]]. A place that is no row
// adds nothing.
struct CombineRows {
  Extent extent;  // of the output
  Rows input;
  int64_t input_rows = 0;
  const int32_t* places = nullptr;
  int top = 1;
  const void* weights = nullptr;
  bool wide_weights = false;  // of the type that is summed in, and not of the rows'
  Rows out;
};
cudaError_t combine_rows(const CombineRows& args, const Queue& queue);

struct GroupSums {
  Groups groups;
  Extent extent;  // of the input
  Rows input;
  const void* factors = nullptr;  // one for each row, of the type that is summed in
  Rows out;
};
cudaError_t group_sums(const GroupSums& args, const Queue& queue);

struct GateRows {
  Extent extent;  // of the hidden layer
  ExpertGate gate;
  Rows pre, hidden;

  // Backward alone has these, and it may go without `hidden`.
  Rows grad, grad_pre;
  const void* factors = nullptr;
  void* grad_factors = nullptr;
};
cudaError_t expert_gate(const GateRows& args, const Queue& queue);
cudaError_t expert_gate_backward(const GateRows& args, const Queue& queue);

// The scale of element (r, c) of matrix g is
// data[g * group_stride + (r >> row_shift) * row_stride + (c >> column_shift) * column_stride].
struct StackScales {
  const float* data = nullptr;
  int64_t group_stride = 0, row_stride = 0, column_stride = 0;
  int row_shift = 0, column_shift = 0;
};

// Each group's rows of input [rows, k], times its weight [n, k] transposed, plus its bias. The tail
// gives zeros. All are dense, and the weights start with that of the first group that is covered.
struct GroupedProduct {
  Groups groups;
  int64_t n = 0, k = 0;
  Dtype dtype = Dtype::kFloat;
  const void* input = nullptr;
  const void* weight = nullptr;
  bool transposed = false;  // the weights are stored as [k, n]
  const void* bias = nullptr;
  void* out = nullptr;
};

// out[g] = left.T @ right over the rows of group g, for dense left [rows, n] and right [rows, k].
struct OuterProducts {
  Groups groups;
  int64_t n = 0, k = 0;
  Dtype dtype = Dtype::kFloat;
  const void* left = nullptr;
  const void* right = nullptr;
  void* out = nullptr;
};

// For any dtype, size and alignment, without tensor cores.
cudaError_t tiled_product(const GroupedProduct& args, const Queue& queue);
cudaError_t tiled_product(const OuterProducts& args, const Queue& queue);

// For a few 16-bit rows in each group. Weights are not transposed, and are e4m3 if they have
// scales, each of which covers whole blocks of columns. Rows of both operands must start on 16
// bytes.
struct StreamedProduct : GroupedProduct {
  StackScales scales;
  const int32_t* sources = nullptr;  // the input's row for each of the groups' rows
  int64_t input_rows = 0;
};
cudaError_t streamed_product(const StreamedProduct& args, const Queue& queue);

// These complete a library's products: the first adds the bias and clears the tail, and the second
// clears the results of empty groups.
cudaError_t complete_product(const GroupedProduct& args, const Queue& queue);
cudaError_t complete_product(const OuterProducts& args, const Queue& queue);

// The real values of the dense e4m3 matrices of those groups that are covered and not empty.
struct DequantizeStack {
  Groups groups;
  Extent extent;               // of one matrix, with the output's dtype
  const void* data = nullptr;  // from group 0 on
  StackScales scales;
  void* out = nullptr;  // from the first that is covered on
};
cudaError_t dequantize_stack(const DequantizeStack& args, const Queue& queue);

}  // namespace ltmatmul::kernels
