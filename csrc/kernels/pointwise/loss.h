// The kernels of the cross-entropy loss. "Wide" values are float32, or float64 beside float64.
#pragma once

#include "kernels/kernels.h"

namespace ltmatmul::kernels {

// Each row's loss, its gradient, or both. A target that is out of range fails a device assertion.
struct CrossEntropy {
  Extent extent;
  Rows logits;
  const int64_t* target = nullptr;
  int64_t ignore_index = 0;
  double label_smoothing = 0, z_loss = 0, scale = 1;
  double softcap = 0;  // 0 for none

  void* losses = nullptr;      // wide; without them `statistics` are read, and otherwise written
  void* statistics = nullptr;  // wide: each row's largest score, and its sum of exp(score - that)

  Rows grad_logits;            // may be the logits, or absent
  const void* grad = nullptr;  // wide, of each row's loss
  int64_t grad_stride = 0;

  bool batch_invariant = false;  // a row's sums must not depend on its address
};
cudaError_t cross_entropy(const CrossEntropy& args, const Queue& queue);

// out = values * factor, rounded once to 16 bits. Both are contiguous and 16-byte aligned.
struct ScaleCast {
  int64_t count = 0;
  void* values = nullptr;
  bool wide_values = false;  // otherwise they have the output's type
  const float* factor = nullptr;
  void* out = nullptr;  // may be the values
  Dtype dtype = Dtype::kBFloat16;
};
cudaError_t scale_cast(const ScaleCast& args, const Queue& queue);

}  // namespace ltmatmul::kernels
