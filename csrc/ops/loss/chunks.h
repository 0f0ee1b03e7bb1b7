// A head and its loss, a chunk of tokens at a time. A device supplies the GEMM and the row kernel.
#pragma once

#include <c10/util/FunctionRef.h>

#include "ops/loss/loss.h"

namespace ltmatmul::ops {

// out = a @ b + bias, or with `accumulates` out += a @ b. The output may be wider than the factors.
struct ChunkProduct {
  const char* op;  // for `explain`
  Tensor out, a, b, bias;
  bool accumulates = false;
  bool sums_tokens = false;
};

struct ChunkSteps {
  c10::function_ref<void(const ChunkProduct& product)> multiply;

  // Writes the losses. If `grad` is defined, it also replaces the logits by their gradient.
  c10::function_ref<void(const Tensor& losses, const Tensor& logits, const Tensor& target,
                         const Tensor& grad)>
      rows;
};

struct HeadRequest {
  const Head& head;
  const Tensor& target;
  const Tensor& grad;
  Wanted wanted{};
  bool defers = false;
  std::optional<int64_t> dropped;  // tokens with this target are left out, which needs their count
};

HeadResults head_loss_in_chunks(const HeadRequest& request, const ChunkSteps& steps);

}  // namespace ltmatmul::ops
