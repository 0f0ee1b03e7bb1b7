#include "ops/routes/padding.h"

#include <torch/library.h>

#include <algorithm>

#include "common/rounding.h"
#include "ops/gemm/algorithms.h"
#include "ops/gemm/narrow.h"
#include "ops/routes/choice.h"
#include "ops/routes/rules.h"

namespace ltmatmul::ops {
namespace {

// Sixteen bytes of the narrowest type, and also what a GELU aux needs in every type.
constexpr int64_t kMultiple = 8;

// One operand of a GEMM with its padded size.
struct Slot {
  Matrix Gemm::* operand;
  int64_t rows, columns;
  bool written;
};
using Slots = std::array<Slot, 6>;

// Only sizes that run along some operand's lines need padding, unless `everything` is asked for.
PaddedSizes padded_sizes(const Gemm& gemm, bool everything) {
  const bool m_along_lines =
      gemm.a.column_major || lt::info(gemm.epilogue).vector == lt::Vector::kSumOfA;
  const bool k_along_lines = !gemm.a.column_major || gemm.b.column_major;
  return {everything || m_along_lines ? padded_size(gemm.m()) : gemm.m(),
          everything || k_along_lines ? padded_size(gemm.k()) : gemm.k(), padded_size(gemm.n())};
}

Slots slots_of(const Gemm& gemm, PaddedSizes sizes) {
  const auto [m, k, n] = sizes;
  const lt::EpilogueInfo& epilogue = lt::info(gemm.epilogue);
  const bool sums_a = epilogue.vector == lt::Vector::kSumOfA;
  return {{{&Gemm::a, m, k, false},
           {&Gemm::b, k, n, false},
           {&Gemm::c, m, n, false},
           {&Gemm::out, m, n, true},
           {&Gemm::aux, m, epilogue.has_mask() ? lt::mask_bytes(n) : n,
            epilogue.aux == lt::Aux::kWritten},
           {&Gemm::vector, 1, sums_a ? m : n, epilogue.writes_sum()}}};
}

int64_t alignment_of(const Gemm& gemm) {
  return std::min({gemm.a.alignment(), gemm.b.alignment(), gemm.c.alignment(), gemm.out.alignment(),
                   gemm.aux.alignment()});
}

// Kernels read aux and each batch's bias in whole vectors, whatever the heuristic was told.
bool has_ragged_extras(const Gemm& gemm) {
  return (gemm.aux && gemm.aux.ld % kMultiple != 0) ||
         (gemm.vector && gemm.vector.batch_stride * gemm.vector.owner.element_size() % 16 != 0);
}

// Under batch invariance, a row must meet the same layout wherever it lies in memory.
bool must_pad(const Context& context, const Gemm& gemm) {
  return has_ragged_extras(gemm) ||
         (context.policy().batch_invariant && gemm.tokens == Tokens::kRows);
}

bool padding_is_faster(const Context& context, const Gemm& gemm) {
  PaddingCost cost{.alignment = alignment_of(gemm)};
  for (const Slot& slot : slots_of(gemm, padded_sizes(gemm, false))) {
    const Matrix& matrix = gemm.*slot.operand;
    if (!needs_copy(matrix, slot.rows, slot.columns)) continue;
    const int64_t stored = matrix.batch_stride == 0 ? 1 : matrix.batch;
    cost.copied_bytes +=
        static_cast<double>(stored * slot.rows * slot.columns * matrix.owner.element_size());
    ++cost.copies;
  }
  return padding_pays(context, gemm, cost);
}

bool run_padded(const Context& context, const Gemm& gemm, const Label& label, bool everything) {
  return run_resized(context, gemm, padded_sizes(gemm, everything), label);
}

bool run_unpadded(const Context& context, const Gemm& gemm, const Label& label) {
  if (reinterpret_cast<uintptr_t>(gemm.vector.data()) % 16 == 0) {
    return run_gemm(context, gemm, label);
  }
  Gemm fixed = gemm;
  fixed.vector = resized(context, gemm.vector, 1, gemm.vector.columns);
  return run_gemm(context, fixed, label);
}

struct PaddingStep {
  const Context& context;
  const Gemm& gemm;
  const Label& label;
  std::optional<kernels::NarrowSize> narrow;
};

std::optional<Results> run_either(const PaddingStep& step, Route route, bool /*timed*/) {
  const auto& [context, gemm, label, narrow] = step;
  const bool ran = route == Route::kPadded ? run_padded(context, gemm, label, false)
                                           : run_unpadded(context, gemm, label);
  return ran ? std::optional(Results{gemm.out.owner}) : std::nullopt;
}

bool is_narrow_step(const PaddingStep& step, Route /*route*/) { return step.narrow.has_value(); }

std::optional<Results> run_narrow_step(const PaddingStep& step, Route /*route*/, bool /*timed*/) {
  if (!step.narrow) return std::nullopt;
  run_narrow(step.context, step.gemm, *step.narrow, step.label);
  return Results{step.gemm.out.owner};
}

constexpr auto kPaddingRoutes = std::to_array<RouteRow<PaddingStep>>({
    {Route::kUnpadded, always, run_either},
    {Route::kPadded, always, run_either},
    {Route::kNarrow, is_narrow_step, run_narrow_step},
});

// Whether our kernel for a small size would run, untuned.
bool would_run_narrow(const Context& context, const Gemm& gemm) {
  const auto size = narrow_size(context, gemm);
  const Route forced = context.policy().padding;
  return size && (forced == Route::kNarrow ||
                  (forced == Route::kPlain &&
                   narrow_kernel_pays(context, gemm, *size, alignment_of(gemm) == 16)));
}

bool run_unaligned(const Context& context, const Gemm& gemm, const Label& label) {
  if (must_pad(context, gemm)) return run_padded(context, gemm, label, false);
  std::array sizes{gemm.m(), gemm.k(), gemm.n()};
  if (gemm.tokens == Tokens::kInner) std::swap(sizes[0], sizes[1]);  // a key's first counts tokens
  const Route in_library = padding_is_faster(context, gemm) ? Route::kPadded : Route::kUnpadded;
  const Choice choice{would_run_narrow(context, gemm) ? Route::kNarrow : in_library,
                      context.policy().padding,
                      key_of(context, StepKind::kPadding, sizes, gemm.a.dtype(), Activation::kNone,
                             {gemm.a.column_major, gemm.b.column_major, gemm.out.batch > 1,
                              gemm.a.zeros + gemm.b.zeros > 0})};
  return try_step(kPaddingRoutes, {context, gemm, label, narrow_size(context, gemm)}, choice)
      .has_value();
}

Tensor pad(const Tensor& tensor, int64_t rows, int64_t columns) {
  const Context context(tensor.device());
  const Matrix source = matrix_of(tensor, Order::kRowMajor);
  TORCH_CHECK(is_served(source.dtype()), "_pad takes floating point, but got ", source.dtype());
  const Matrix target = empty_like(context, source, rows, columns);
  copy_into(context, target, source);
  return target.owner.view({rows, columns});
}

}  // namespace

int64_t padded_size(int64_t size) { return std::max(kMultiple, round_up(size, kMultiple)); }

bool run_resized(const Context& context, const Gemm& gemm, PaddedSizes sizes, Label label) {
  const Slots slots = slots_of(gemm, sizes);
  Gemm padded = gemm;
  for (const auto& [operand, rows, columns, written] : slots) {
    const Matrix& matrix = gemm.*operand;
    const bool copies = needs_copy(matrix, rows, columns);
    if (copies || (matrix && matrix.zeros > 0)) label.unpadded = &gemm;
    padded.*operand = written && copies ? empty_like(context, matrix, rows, columns)
                                        : resized(context, matrix, rows, columns);
  }
  if (!run_gemm(context, padded, label)) return false;
  for (const Slot& slot : slots) {
    const Matrix& result = padded.*slot.operand;
    if (slot.written && !result.owner.is_same((gemm.*slot.operand).owner)) {
      copy_into(context, gemm.*slot.operand, result);
    }
  }
  return true;
}

bool try_any_alignment(const Context& context, const Gemm& gemm, const Label& label) {
  // With K padded by zeros, an empty product needs no case of its own.
  if (gemm.k() == 0) return run_padded(context, gemm, label, true);
  const bool aligned =
      alignment_of(gemm) == 16 && !has_ragged_extras(gemm) && !would_run_narrow(context, gemm);
  if (aligned ? run_unpadded(context, gemm, label) : run_unaligned(context, gemm, label))
    return true;
  // Some epilogues, and some versions of the library, refuse a size of 1.
  return std::min({gemm.m(), gemm.k(), gemm.n()}) == 1 && run_padded(context, gemm, label, true);
}

bool would_pad(const Context& context, const Gemm& gemm) {
  if (alignment_of(gemm) == 16 || would_run_narrow(context, gemm)) return false;
  const Route forced = context.policy().padding;
  return must_pad(context, gemm) || forced == Route::kPadded ||
         (forced != Route::kUnpadded && padding_is_faster(context, gemm));
}

bool runs_aligned(const Context& context, const Gemm& gemm) {
  return gemm.a_scale.values.defined() || alignment_of(gemm) == 16 || would_pad(context, gemm);
}

Matrix with_padding(const Context& context, const Matrix& matrix) {
  const Matrix lines = matrix.column_major ? matrix.t() : matrix;
  Matrix padded = resized(context, lines, lines.rows, padded_size(lines.columns));
  padded.zeros = padded.columns - lines.columns;
  padded.columns = lines.columns;
  return matrix.column_major ? padded.t() : padded;
}

// The kernel alone, for its tests and its benchmark.
TORCH_LIBRARY_FRAGMENT(torch_ltmatmul, m) {
  m.def("_pad(Tensor tensor, int rows, int columns) -> Tensor", torch::dispatch(at::kCUDA, pad));
}

}  // namespace ltmatmul::ops
