// The op _cast_fp8: a matrix to FP8, as it is and transposed, with its column sums. What the
// meta, CPU and CUDA kernels and their callers share is the shape of its request and results.
#pragma once

#include <c10/util/FunctionRef.h>

#include <array>
#include <vector>

#include "ops/core/scales.h"

namespace ltmatmul::ops {

// Leading dimensions of the operands count as rows.
struct CastRequest {
  Producer producer = Producer::kCopy;
  Activation activation = Activation::kNone;
  ScalarType dtype = at::kFloat8_e4m3fn;
  Grain straight = Grain::kNone;  // kNone if that orientation is not wanted
  Grain transposed = Grain::kNone;
  bool transposed_data = true;              // false for its scale alone
  Tensor straight_scale, transposed_scale;  // if given, they are used and not computed
  std::optional<ScalarType> sums;           // the operands' dtype or float32

  // One tensor scale serves both orientations.
  [[nodiscard]] bool shares_scale() const {
    return straight == Grain::kTensor && transposed == Grain::kTensor &&
           !transposed_scale.defined();
  }
};

// The data's rows are filled up with zeros to a multiple of 16. Block scales have the strides that
// cuBLASLt reads. Transposed ones have unused columns, up to a multiple of four: their number
// follows the token count, and if it could be 1, torch.compile would compile again on each side of
// 128 tokens.
struct CastResult {
  Quantized straight, transposed;
  Tensor sums;
};
using CastResults = std::array<CastResult, 2>;  // the second is kGateBackward's

namespace call {
CastResults cast_fp8(at::TensorList operands, const CastRequest& request);
}  // namespace call

using Allocator =
    c10::function_ref<Tensor(c10::SymIntArrayRef sizes, c10::SymIntArrayRef strides, ScalarType)>;
CastResults allocate_results(const Tensor& operand, const CastRequest& request, Allocator allocate);

// The op's own signature around a kernel that takes a request.
using CastKernel = CastResults(at::TensorList operands, const CastRequest& request);
std::vector<Tensor> computed_tensors(CastResults results, const CastRequest& request);

template <CastKernel kKernel>
std::vector<Tensor> cast_op(at::TensorList operands, int64_t producer, int64_t activation,
                            ScalarType dtype, int64_t straight, int64_t transposed,
                            bool transposed_data, const MaybeTensor& straight_scale,
                            const MaybeTensor& transposed_scale, std::optional<ScalarType> sums) {
  const CastRequest request{
      static_cast<Producer>(producer), static_cast<Activation>(activation), dtype,
      static_cast<Grain>(straight),    static_cast<Grain>(transposed),      transposed_data,
      or_undefined(straight_scale),    or_undefined(transposed_scale),      sums};
  return computed_tensors(kKernel(operands, request), request);
}

// The values that are cast, each in a tensor of its own, through our pointwise ops.
std::vector<Tensor> produced_values(at::TensorList operands, const CastRequest& request);

}  // namespace ltmatmul::ops
