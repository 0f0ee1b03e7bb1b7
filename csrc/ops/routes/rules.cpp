// Measured on an H100 with cuBLASLt 13.1; the `routes` and `others` benchmarks show the evidence.
// Other GPUs fuse only bias and residual, and pad only where the gain is plain.
#include "ops/routes/rules.h"

#include <algorithm>

#include "ops/gemm/cublaslt.h"

namespace ltmatmul::ops {
namespace {

// What a GEMM reaches, in operations and in bytes a microsecond.
struct Speed {
  double flops, bytes;
};

Speed speed_of(ScalarType dtype, int64_t alignment) {
  if (dtype == at::kFloat) return alignment == 16 ? Speed{3.3e8, 2.4e6} : Speed{0.9e8, 1.7e6};
  if (alignment == 16) return {7.2e8, 2.4e6};
  return alignment >= 4 ? Speed{2.9e8, 1.7e6} : Speed{1.3e8, 1.0e6};
}

constexpr double kCopiedBytesPerMicrosecond = 1.3e6;  // each is read and written
constexpr double kMicrosecondsPerCopy = 2.6;

// Below this many elements a hidden layer stays largely in L2, where our kernel beats DGELU's slow
// GEMM.
constexpr int64_t kFewestElementsForDgelu = int64_t{1} << 25;

// BGRADB starts 2 microseconds sooner than our column sum, but it reads the gradient more slowly
// and it slows the GEMM of a large weight. The limit holds for both.
constexpr int64_t kMostElementsForBgradB = int64_t{1} << 23;

// Above this, dequantising the weight for cuBLASLt costs less than reading it again and again.
constexpr int64_t kMostTokensForWeightOnly = 64;

// Up to here, reading FP8 weights against the unquantised input beats casting it for cuBLASLt.
constexpr int64_t kMostTokensToSpareCast = 32;

// The fast kernels with activation epilogues exist only for aligned 16-bit and FP8 operands.
bool fuses_fast(const Context& context, const Gemm& gemm, bool aligned) {
  return context.is_measured() && c10::elementSize(gemm.a.dtype()) <= 2 && aligned;
}

}  // namespace

bool padding_pays(const Context& context, const Gemm& gemm, const PaddingCost& cost) {
  const ScalarType dtype = gemm.a.dtype();
  // Kernels without tensor cores, and those for a single row or column, do not mind alignment.
  if (!is_16_bit(dtype) && !uses_tf32(dtype)) return false;
  if (std::min({gemm.m(), gemm.k(), gemm.n()}) == 1) return false;

  const auto m = static_cast<double>(gemm.m());
  const auto k = static_cast<double>(gemm.k());
  const auto n = static_cast<double>(gemm.n());
  const auto batch = static_cast<double>(gemm.out.batch);
  const double flops = 2 * batch * m * k * n;
  const double bytes =
      batch * (m * k + k * n + m * n) * static_cast<double>(c10::elementSize(dtype));
  const Speed slow = speed_of(dtype, cost.alignment);
  const Speed fast = speed_of(dtype, 16);
  const double as_it_is = flops / slow.flops + bytes / slow.bytes + 1;
  const double padded = std::max(flops / fast.flops, bytes / fast.bytes) +
                        cost.copied_bytes / kCopiedBytesPerMicrosecond +
                        cost.copies * kMicrosecondsPerCopy;
  return padded * (context.is_measured() ? 1 : 2) < as_it_is;
}

// The library's GELU is off by 5e-6, which only 16-bit and TF32 results hide.
bool is_accurate_when_fused(Activation activation, ScalarType dtype) {
  return activation != Activation::kGeluTanh || c10::elementSize(dtype) <= 2 || uses_tf32(dtype);
}

Route forward_route(const Context& context, const Gemm& gemm, bool aligned) {
  return fuses_fast(context, gemm, aligned) ? Route::kFused : Route::kUnfused;
}

// In 16 bits, DRELU and both BGRAD forms take as long as three or four plain GEMMs.
Route hidden_gradient_route(const Context& context, const Gemm& gemm, bool aligned) {
  const bool large = gemm.m() * gemm.n() >= kFewestElementsForDgelu;
  return large && fuses_fast(context, gemm, aligned) ? Route::kDgelu : Route::kUnfused;
}

Route bias_gradient_route(const Context& context, const Gemm& gemm, bool aligned) {
  const bool small =
      gemm.k() > 1 && gemm.m() * std::max(gemm.k(), gemm.n()) <= kMostElementsForBgradB;
  return small && fuses_fast(context, gemm, aligned) ? Route::kBgradB : Route::kColumnSum;
}

Route gated_forward_route(const Context& context, const Sizes& mkn) {
  return context.is_measured() && mkn[0] * mkn[2] >= (1 << 22) ? Route::kFusedGate : Route::kUnfused;
}

Route gated_backward_route(const Context& context, const Sizes& mkn) {
  return gated_forward_route(context, mkn);
}

Route weight_only_route(const Context& context, const WeightOnlyCase& call) {
  const auto [tokens, k, n] = call.mkn;
  if (call.widens && context.is_measured() && k * n >= (1 << 22) && tokens > 16 && tokens <= 1024) return Route::kWidened;
  return call.decodes && tokens <= kMostTokensForWeightOnly ? Route::kWeightOnly : Route::kDequantized;
}

bool spares_input_cast(const Context& context, const WeightOnlyCase& call) {
  switch (context.policy().fp8) {
    case Route::kPlain:
      break;
    case Route::kWeightOnly:
      return call.decodes;
    case Route::kWidened:
      return call.widens;
    default:
      return false;
  }
  const Route route = weight_only_route(context, call);
  if (route == Route::kWidened) return call.mkn[0] <= 128;
  return route == Route::kWeightOnly && call.mkn[0] <= kMostTokensToSpareCast;
}

}  // namespace ltmatmul::ops
