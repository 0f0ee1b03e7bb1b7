#include "ops/loss/chunks.h"

#include <ATen/ops/constant_pad_nd.h>

#include <algorithm>

#include "common/rounding.h"

namespace ltmatmul::ops {
namespace {

// Each chunk reads and writes the weight's float32 gradient, which only a long product hides.
constexpr int64_t kMostTokens = 4096;
constexpr int64_t kTokensOfTile = 256;

// Chunks are about equal, so that the last is no sliver.
int64_t chunk_length(int64_t tokens) {
  const int64_t chunks = std::max<int64_t>(1, ceil_div(tokens, kMostTokens));
  return std::min(tokens, round_up(ceil_div(tokens, chunks), kTokensOfTile));
}

// The tokens that take part, as consecutive rows.
class Selection {
 public:
  Selection(const Tensor& target, std::optional<int64_t> dropped) : count_(target.numel()) {
    if (!dropped || count_ == 0) return;
    Tensor kept = target.ne(*dropped).nonzero().view(-1);
    if (kept.numel() == count_) return;
    count_ = kept.numel();
    index_ = std::move(kept);
  }

  [[nodiscard]] int64_t count() const { return count_; }
  [[nodiscard]] const Tensor& index() const { return index_; }

  [[nodiscard]] Tensor read(const Tensor& all, int64_t start, int64_t length) const {
    return index_.defined() ? all.index_select(0, index_.narrow(0, start, length))
                            : all.narrow(0, start, length);
  }

  // A result with a row for every token, in which those that are left out have zeros.
  [[nodiscard]] Tensor result(const Tensor& like, at::IntArrayRef sizes, ScalarType dtype) const {
    const Tensor all = like.new_empty(sizes, dtype);
    return index_.defined() ? all.zero_() : all;
  }

  // Calls `fill` with a contiguous tensor, whose rows end up in `all`.
  template <typename Fill>
  void write(const Tensor& all, int64_t start, int64_t length, Fill fill) const {
    const Tensor rows = all.narrow(0, start, length);
    const Tensor part = index_.defined() ? all.new_empty(rows.sizes()) : rows;
    fill(part);
    if (index_.defined()) all.index_copy_(0, index_.narrow(0, start, length), part);
  }

 private:
  int64_t count_;
  Tensor index_;  // undefined where all take part
};

}  // namespace

int64_t padded_classes(int64_t classes) {
  return classes % 8 == 0 ? classes : round_up(classes, 64);
}

HeadResults head_loss_in_chunks(const HeadRequest& request, const ChunkSteps& steps) {
  const auto [wants_input, wants_weight, wants_bias] = request.wanted;
  const bool sums_weight = wants_weight && !request.defers;
  const ScalarType dtype = request.head.input.scalar_type();
  const Tensor input = as_rows(request.head.input);
  const Tensor target = request.target.reshape(-1).contiguous();
  const Tensor grad = wants_input || wants_weight || wants_bias
                          ? request.grad.expand(request.target.sizes()).reshape(-1)
                          : Tensor();
  const Selection tokens(target, request.dropped);

  // Added classes have logits of zero. The row kernel passes them by, so their gradient is zero
  // too.
  Tensor weight = request.head.weight;
  Tensor bias = request.head.bias;
  const int64_t classes = weight.size(0);
  const int64_t width = padded_classes(classes);
  if (width != classes) {
    weight = at::constant_pad_nd(weight, {0, 0, 0, width - classes});
    if (bias.defined()) bias = at::constant_pad_nd(bias, {0, width - classes});
  }

  const Tensor losses = tokens.result(input, {input.size(0)}, wide(dtype));
  Tensor grad_input;
  Tensor grad_weight;
  Tensor grad_bias;
  if (wants_input) grad_input = tokens.result(input, input.sizes(), unscaled(dtype));
  if (sums_weight) grad_weight = input.new_empty(weight.sizes(), wide(dtype));
  if (sums_weight && tokens.count() == 0) grad_weight.zero_();
  if (wants_bias) grad_bias = input.new_zeros({classes}, wide(dtype));

  const int64_t step = request.defers ? tokens.count() : chunk_length(tokens.count());
  const Tensor buffer = input.new_empty({step, width});
  for (int64_t start = 0; start < tokens.count(); start += step) {
    const int64_t length = std::min(step, tokens.count() - start);
    const Tensor rows = tokens.read(input, start, length);
    const Tensor padded = buffer.narrow(0, 0, length);
    const Tensor logits = padded.narrow(1, 0, classes);
    steps.multiply({"forward", padded, rows, weight.t(), bias});
    tokens.write(losses, start, length, [&](const Tensor& part) {
      steps.rows(part, logits, tokens.read(target, start, length),
                 grad.defined() ? tokens.read(grad, start, length) : grad);
    });
    if (wants_input) {
      tokens.write(grad_input, start, length, [&](const Tensor& part) {
        steps.multiply({"grad_input", part, padded, weight});
      });
    }
    if (sums_weight) {
      steps.multiply({.op = "grad_weight",
                      .out = grad_weight,
                      .a = padded.t(),
                      .b = rows,
                      .accumulates = start > 0,
                      .sums_tokens = true});
    }
    if (wants_bias) grad_bias.add_(logits.sum(0, false, wide(dtype)));
  }
  return {losses.view(request.target.sizes()),
          wants_input ? grad_input.view(request.head.input.sizes()) : grad_input,
          sums_weight ? grad_weight.narrow(0, 0, classes) : only_if(wants_weight, buffer),
          grad_bias, only_if(request.defers, tokens.index())};
}

}  // namespace ltmatmul::ops
