// The one way to cuBLASLt. Every GEMM of every op is described here in row-major terms, and the
// swap to the library's column-major ones happens in this file and nowhere else.
#pragma once

#include <c10/util/complex.h>

#include "common/fp8_types.h"
#include "lt/plan.h"
#include "ops/gemm/matrix.h"

namespace ltmatmul::ops {

// Which of M and K counts tokens, and so changes from call to call.
enum class Tokens : uint8_t { kRows, kInner };

struct Scale {
  Tensor values;
  Grain grain = Grain::kNone;
};

// out = epilogue(alpha * a @ b + beta * c + bias). All but a and b are row-major.
struct Gemm {
  Matrix a, b, out;
  lt::Epilogue epilogue = lt::Epilogue::kNone;
  Matrix vector;  // one row: the bias, or the sums that the epilogue writes
  Matrix aux;
  Matrix c;
  c10::complex<double> alpha = 1, beta = 1;
  const void* device_alpha = nullptr;  // these two replace the host's
  const void* device_beta = nullptr;
  Tokens tokens = Tokens::kRows;

  // For FP8 operands.
  Scale a_scale, b_scale;
  bool fast_accum = false;
  Tensor out_multiplier;  // the reciprocal of an FP8 output's scale
  Scale out_block_scale;  // written
  Tensor amax;

  [[nodiscard]] int64_t m() const { return a.rows; }
  [[nodiscard]] int64_t k() const { return a.columns; }
  [[nodiscard]] int64_t n() const { return b.columns; }
};

// How `explain` names a GEMM.
struct Label {
  const char* op = "";
  Route route = Route::kPlain;
  const Gemm* unpadded = nullptr;  // the GEMM that a padded one stands for
};

// Whether PyTorch's switches let a GEMM of this dtype use tensor cores at less than full precision.
bool uses_tf32(ScalarType dtype);

// The compute type and reductions follow PyTorch's switches.
lt::Problem problem_of(const Context& context, const Gemm& gemm);

// Without a workspace, one is taken from the caching allocator.
void launch(const Context& context, const lt::Plan& plan, const Gemm& gemm, const Label& label,
            void* workspace = nullptr);

// Runs the GEMM as it is, through the plan cache. False if cuBLASLt has no algorithm for it.
bool run_gemm(const Context& context, const Gemm& gemm, const Label& label);

}  // namespace ltmatmul::ops
