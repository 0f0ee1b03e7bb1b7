// One GEMM and what follows it, in row-major terms. A back end, such as cublaslt.h or decode.h,
// says which GEMMs it serves and runs them; a step's table of routes chooses among back ends.
#pragma once

#include <c10/util/complex.h>

#include "common/fp8_types.h"
#include "lt/epilogue.h"
#include "ops/gemm/matrix.h"

namespace ltmatmul::ops {

// Which of M and K counts tokens, and so changes from call to call.
enum class Tokens : uint8_t { kRows, kInner };

struct Scale {
  Tensor values;
  Grain grain = Grain::kNone;
};

// What backward needs of a layer beside its output.
enum class Keep : uint8_t { kNothing, kPreActivation, kMask };

enum class Sums : uint8_t { kNone, kOfOutputColumns, kOfRowsOfA };

// The work that a step wants done after a @ b, in this order.
struct Tail {
  bool bias = false;
  Keep keep = Keep::kNothing;  // written, or read for a derivative
  Activation activation = Activation::kNone;
  bool derivative = false;  // multiplies by the activation's slope, and does not apply it
  bool gate = false;        // the activation multiplies a second layer's output
  bool residual = false;
  Sums sums = Sums::kNone;
};

// out = epilogue(alpha * a @ b + beta * c + bias). All but a and b are row-major.
struct Gemm {
  Matrix a, b, out;
  lt::Epilogue epilogue = lt::Epilogue::kNone;  // cuBLASLt's; see epilogue_for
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
  // What they are dequantised to, where they must be, for a float32 output. Any other output gives
  // them its own dtype.
  ScalarType dequantized_dtype = at::kFloat;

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

}  // namespace ltmatmul::ops
