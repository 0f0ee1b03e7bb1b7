#include "ops/gemm/narrow.h"

#include <algorithm>

#include "lt/error.h"
#include "ops/gemm/decode.h"
#include "ops/gemm/records.h"

namespace ltmatmul::ops {
namespace {

using kernels::NarrowSize;

bool has_whole_chunks(const Matrix& matrix, bool column_major) {
  return matrix.column_major == column_major && matrix.alignment() == 16 &&
         matrix.line_length() % 8 == 0;
}

bool is_bare_product(const Gemm& gemm) {
  const ScalarType dtype = gemm.a.dtype();
  return (is_16_bit(dtype) || dtype == at::kFloat) && gemm.b.dtype() == dtype &&
         (gemm.out.dtype() == dtype || gemm.out.dtype() == at::kFloat) && gemm.out.batch == 1 &&
         gemm.out.ld == gemm.n() && !gemm.c && gemm.alpha == 1.0 && gemm.device_alpha == nullptr &&
         !gemm.amax.defined();
}

}  // namespace

std::optional<NarrowSize> narrow_size(const Context& context, const Gemm& gemm) {
  const int64_t least = std::min({gemm.m(), gemm.k(), gemm.n()});
  if (least > kernels::kMostNarrowInTiles || least == 0 || !is_bare_product(gemm)) return {};
  // The order of the sums depends on the number of rows.
  if (context.policy().batch_invariant || !may_split(gemm.a.dtype())) return {};

  const bool plain = gemm.epilogue == lt::Epilogue::kNone;
  const bool biased = gemm.epilogue == lt::Epilogue::kBias && gemm.vector.dtype() == gemm.a.dtype();
  if ((plain || biased) && has_whole_chunks(gemm.a, false) && has_whole_chunks(gemm.b, true)) {
    if (gemm.n() <= kernels::kMostNarrow) return NarrowSize::kN;
    if (!is_16_bit(gemm.a.dtype()) || std::min(gemm.m(), gemm.n()) > kernels::kMostNarrowInTiles)
      return {};
    return gemm.n() <= gemm.m() ? NarrowSize::kN : NarrowSize::kTokens;
  }
  if (least > kernels::kMostNarrow || !plain) return {};
  if (!has_whole_chunks(gemm.b, false) || !has_whole_chunks(gemm.out, false)) return {};
  return gemm.k() <= kernels::kMostNarrow ? NarrowSize::kK : NarrowSize::kM;
}

void run_narrow(const Context& context, const Gemm& gemm, NarrowSize size, const Label& label) {
  kernels::Narrow args{.size = size,
                       .extent = {gemm.m(), gemm.n(), gemm.a.extent().dtype},
                       .k = gemm.k(),
                       .a = gemm.a.as_rows(),
                       .a_is_transposed = gemm.a.column_major,
                       .b = gemm.b.as_rows(),
                       .bias = gemm.epilogue == lt::Epilogue::kBias ? gemm.vector.data() : nullptr,
                       .out = gemm.out.as_rows(),
                       .wide_out = gemm.out.dtype() != gemm.a.dtype()};
  const c10::DataPtr scratch = context.scratch(narrow_scratch_bytes(args, context.queue()));
  args.scratch = scratch.get();
  lt::require(narrow_gemm(args, context.queue()), "the narrow GEMM");
  if (is_recording()) {
    // These routes say how the operands came about, which matters more to the reader.
    const bool is_part = label.route == Route::kDequantized || label.route == Route::kLooped;
    record({label.op, gemm.m(), gemm.k(), gemm.n(), gemm.a.dtype(),
            is_part ? label.route : Route::kNarrow, false, lt::info(gemm.epilogue).name});
  }
}

}  // namespace ltmatmul::ops
