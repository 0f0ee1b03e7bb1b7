// FP8 operands are fitted to what cuBLASLt takes: a row-major, b column-major, and scales of one
// kind in the library's layouts. A GPU that lacks the mode multiplies dequantised operands.
#include "ops/routes/multiply.h"

#include <ATen/ops/constant_pad_nd.h>

#include <algorithm>

#include "common/rounding.h"
#include "ops/routes/padding.h"

namespace ltmatmul::ops {
namespace {

Tensor bytes_of(const Matrix& matrix) {
  const Tensor bytes =
      matrix.owner.as_strided({matrix.lines(), matrix.line_length()}, {matrix.ld, 1})
          .view(at::kByte);
  return matrix.column_major ? bytes.t() : bytes;
}

Matrix row_major(const Matrix& matrix) {
  return matrix.column_major ? matrix_of(bytes_of(matrix).contiguous().view(matrix.dtype()))
                             : matrix;
}

// Row-major with aligned rows of k elements.
Matrix with_rows_of(const Matrix& given, int64_t k) {
  Matrix matrix = row_major(given);
  if (matrix.columns == k && matrix.alignment() == 16) return matrix;
  const Tensor padded = at::constant_pad_nd(bytes_of(matrix), {0, k - matrix.columns});
  return matrix_of(padded.contiguous().view(matrix.dtype()));
}

// The finest kinds that the library takes together.
std::pair<Grain, Grain> common_grains(Grain a, Grain b) {
  if (a <= Grain::kRow && b <= Grain::kRow) return {std::max(a, b), std::max(a, b)};
  const auto fits_blocks = [](Grain grain) {
    return grain == Grain::kTensor || grain == Grain::k128x128;
  };
  if (fits_blocks(b)) return {Grain::k1x128, Grain::k128x128};
  return {fits_blocks(a) ? Grain::k128x128 : Grain::k1x128, Grain::k1x128};
}

// The scale of a matrix with `rows` rows, for the padded one with `padded_rows`. Our casts write
// these layouts themselves, so they are copied only for odd sizes.
Scale packed(const Context& context, const Scale& scale, Grain grain, int64_t rows,
             int64_t padded_rows, int64_t k) {
  const Tensor& values = scale.values;
  const int64_t height = grain == Grain::k128x128 ? kScaleBlock : 1;
  const int64_t given = grain == Grain::kTensor ? 1 : ceil_div(rows, height);
  const int64_t needed = grain == Grain::kTensor ? 1 : ceil_div(padded_rows, height);
  const int64_t blocks = grain <= Grain::kRow ? 1 : ceil_div(k, kScaleBlock);
  const std::array<int64_t, 2> strides{grain == Grain::k128x128 ? round_up(blocks, 4) : 1,
                                       grain == Grain::k1x128 ? needed : 1};

  const auto has_strides = [&] {
    return values.dim() == 2 && (needed == 1 || values.stride(0) == strides[0]) &&
           (blocks == 1 || values.stride(1) == strides[1]);
  };
  if (values.numel() == needed * blocks && given == needed &&
      (values.numel() == 1 || has_strides()) &&
      reinterpret_cast<uintptr_t>(values.const_data_ptr()) % 16 == 0) {
    return {values, grain};
  }
  Tensor source = values;
  if (scale.grain == Grain::k128x128 && grain == Grain::k1x128) {
    source = values.repeat_interleave(kScaleBlock, 0).narrow(0, 0, rows);
  }
  const Tensor target = context.empty_strided({needed, blocks}, strides, at::kFloat);
  if (given != needed) target.fill_(1);
  target.narrow(0, 0, given).copy_(source);
  return {target, grain};
}

bool run_native(const Context& context, const Gemm& given, const Label& label) {
  // With FP8 inputs the library has only 16-bit biases and sums, and no sums of a or b.
  const lt::EpilogueInfo& epilogue = lt::info(given.epilogue);
  if (given.vector && (!is_16_bit(given.vector.dtype()) ||
                       (epilogue.writes_sum() && epilogue.aux == lt::Aux::kUnused)))
    return false;

  const int64_t k = round_up(std::max(given.a.columns, given.b.rows), kFp8Multiple);
  Gemm gemm = given;
  gemm.a = with_rows_of(given.a, k);
  gemm.b = with_rows_of(given.b.t(), k).t();
  const auto [a_grain, b_grain] = common_grains(given.a_scale.grain, given.b_scale.grain);
  const bool blocks = a_grain >= Grain::k1x128;
  const int64_t m = round_up(gemm.m(), blocks ? 4 : 1);
  const int64_t n = round_up(gemm.n(), is_fp8(gemm.out.dtype()) ? 16 : 8);
  gemm.a_scale = packed(context, given.a_scale, a_grain, gemm.m(), m, k);
  gemm.b_scale = packed(context, given.b_scale, b_grain, gemm.n(), n, k);
  gemm.fast_accum = given.fast_accum && !blocks;
  return run_resized(context, gemm, {m, k, n}, label);
}

bool run_dequantized(const Context& context, const Gemm& given, const Label& label) {
  const ScalarType dtype =
      given.out.dtype() == at::kFloat ? given.dequantized_dtype : given.out.dtype();
  Gemm gemm = given;
  gemm.a = dequantized(context, row_major(given.a), given.a_scale.values, dtype);
  gemm.b = dequantized(context, row_major(given.b.t()), given.b_scale.values, dtype).t();
  gemm.a.columns = gemm.b.rows = std::min(gemm.a.columns, gemm.b.rows);
  gemm.a_scale = gemm.b_scale = {};
  gemm.fast_accum = false;
  return try_any_alignment(context, gemm, {label.op, Route::kDequantized});
}

}  // namespace

bool try_multiply(const Context& context, const Gemm& gemm, const Label& label) {
  if (gemm.out.owner.numel() == 0) return !lt::info(gemm.epilogue).writes_sum();
  if (!gemm.a_scale.values.defined()) return try_any_alignment(context, gemm, label);
  const bool native = context.queue().compute_capability >= 89 &&
                      context.policy().fp8 != Route::kDequantized && gemm.k() > 0;
  if (native && run_native(context, gemm, label)) return true;
  // A missing epilogue is no reason to leave FP8: the caller has an unfused route.
  if (is_fp8(gemm.out.dtype()) || (native && gemm.epilogue != lt::Epilogue::kNone)) return false;
  return run_dequantized(context, gemm, label);
}

void multiply(const Context& context, const Gemm& gemm, const Label& label) {
  TORCH_CHECK(try_multiply(context, gemm, label), "cuBLASLt ", cublasLtGetVersion(),
              " has no safe algorithm for the ", lt::to_string(problem_of(context, gemm)));
}

}  // namespace ltmatmul::ops
