// Measured on an H100 with cuBLASLt 13.1; the `routes`, `others`, `gated` and `decode` benchmarks
// show the evidence. Other GPUs fuse only bias and residual, and pad only where the gain is plain.
#include "ops/routes/rules.h"

#include <algorithm>

#include "common/rounding.h"
#include "kernels/gemm/hopper/gated.h"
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
  return alignment >= 4 ? Speed{2.9e8, 2.4e6} : Speed{1.3e8, 1.0e6};
}

bool uses_tensor_cores(ScalarType dtype) { return is_16_bit(dtype) || uses_tf32(dtype); }

constexpr double kCopiedBytesPerMicrosecond = 1.3e6;  // each is read and written
constexpr double kMicrosecondsPerCopy = 2.6;
constexpr double kUnpaddedStartMicroseconds = 3;  // the older kernels start this much later

// Below this many elements a hidden layer stays largely in L2, where our kernel beats DGELU's slow
// GEMM.
constexpr int64_t kFewestElementsForDgelu = int64_t{1} << 25;

// BGRADB starts 2 microseconds sooner than our column sum, but it reads the gradient more slowly
// and it slows the GEMM of a large weight. The limit holds for both. In float16 it has older
// kernels.
constexpr int64_t kMostElementsForBgradB = int64_t{1} << 23;
constexpr int64_t kMostHalfElementsForBgradB = int64_t{3} << 20;

// Above this, dequantising the weight for cuBLASLt costs less than reading it again and again.
constexpr int64_t kMostTokensForWeightOnly = 64;

// Up to here, reading FP8 weights against the unquantised input beats casting it for cuBLASLt.
constexpr int64_t kMostTokensToSpareCast = 32;

// The fast kernels with activation epilogues exist only for aligned 16-bit and FP8 operands.
bool fuses_fast(const Context& context, const Gemm& gemm, bool aligned) {
  return context.is_measured() && c10::elementSize(gemm.a.dtype()) <= 2 && aligned;
}

using kernels::hopper::Pass;

// Our GEMM's tiles are coarser than cuBLASLt's. It runs where the pass that it spares is worth more
// than what its last wave leaves idle. It loads slowly with fewer tokens than a tile
// has, and narrower blocks are not measured.
bool own_gemm_pays(const Context& context, Pass pass, bool has_up, const Sizes& mkn) {
  const auto [tokens, k, width] = mkn;
  if (!context.is_measured() || tokens < 128 || k < 512 || width < 512) return false;
  if (is_on(Switch::kLibraryOnly)) return false;
  const bool forward = pass == Pass::kForward;
  const double elements = static_cast<double>(tokens) * static_cast<double>(width);
  const double flops = (forward && has_up ? 4 : 2) * elements * static_cast<double>(k);
  const double gate = forward ? 7 + elements / 3e5 : 5 + elements / 4e5;
  const double activation = forward ? 3 + elements / 7e5 : 4 + elements / 5e5;
  const double unfused = flops / speed_of(at::kBFloat16, 16).flops + (has_up ? gate : activation);
  return kernels::hopper::tiling_for(pass, has_up, {tokens, width}, k, context.queue())
             .microseconds < unfused;
}

Route gated_route(const Context& context, Pass pass, const Sizes& mkn) {
  return own_gemm_pays(context, pass, /*has_up=*/true, mkn) ? Route::kFusedGate : Route::kUnfused;
}

bool widening_pays(const WeightOnlyCase& call) {
  const auto [tokens, k, n] = call.mkn;
  // With many tokens or a small weight, a dequantised copy costs less than our slower products.
  if (tokens > std::min<int64_t>(2048, k / 2) || n < 512 || k * n < 1 << 21) return false;
  // A transposed weight takes longer to widen.
  if (call.backward) return tokens <= std::min({int64_t{1024}, k / 4, n / 4});
  // The weight-only kernel starts sooner. But it reads the weight again for each 16 tokens, and
  // few outputs give it too few blocks.
  if (tokens > kMostTokensForWeightOnly || (n <= 2048 && k >= 4096)) return true;
  return tokens > 8 && ceil_div(tokens, 16) * k * n >= 3 << 22;
}

// FP8 products are twice as fast, which repays the cast from these sizes on. cuBLASLt's kernels
// for block scales suit few tokens better than its others do.
bool widening_beats_cast(const WeightOnlyCase& call) {
  const auto [tokens, k, n] = call.mkn;
  if (tokens <= 64) return true;
  if (tokens <= 128 && !call.block_scales && k * n <= 1 << 26) return true;
  return tokens <= 256 && tokens * k * n <= int64_t{3} << 30;
}

// Where the outputs about fill one tile and the tokens fill the GPU, the older kernels read an
// aligned input almost as fast as the new ones. Only a long K then repays cropping the output.
bool streams_unpadded(const Gemm& gemm, int64_t alignment) {
  return is_16_bit(gemm.a.dtype()) && gemm.tokens == Tokens::kRows && alignment >= 4 &&
         gemm.a.alignment() == 16 && gemm.m() >= 16384 && gemm.k() < 2048 && gemm.n() > 32 &&
         gemm.n() <= 128;
}

bool narrow_forward_pays(const Gemm& gemm) {
  const int64_t tokens = gemm.m();
  const int64_t outputs = gemm.n();
  // For one token cuBLASLt shares out a long sum, where a few outputs give us a few blocks.
  if (tokens == 1 && outputs > 1 && outputs < 2048 && gemm.k() >= 4096) return false;
  const int64_t least = std::min(tokens, outputs);
  const int64_t elements = std::max(tokens, outputs) * gemm.k();
  if (!is_16_bit(gemm.a.dtype()))
    return least <= 2 || !uses_tensor_cores(gemm.a.dtype()) || elements <= 1 << 24;
  if (outputs > kernels::kMostNarrow && gemm.k() < 128) return false;  // warps would mostly store
  // Over 16, we read the large operand twice. cuBLASLt is slower still on an odd vocabulary.
  return least <= 16 || elements <= 1 << 23 || (tokens < outputs && outputs % 2 == 1);
}

}  // namespace

bool padding_pays(const Context& context, const Gemm& gemm, const PaddingCost& cost) {
  const ScalarType dtype = gemm.a.dtype();
  // Kernels without tensor cores, and those for a single row or column, do not mind alignment.
  if (!uses_tensor_cores(dtype)) return false;
  if (std::min({gemm.m(), gemm.k(), gemm.n()}) == 1) return false;
  if (streams_unpadded(gemm, cost.alignment)) return false;

  const auto m = static_cast<double>(gemm.m());
  const auto k = static_cast<double>(gemm.k());
  const auto n = static_cast<double>(gemm.n());
  const auto batch = static_cast<double>(gemm.out.batch);
  const double flops = 2 * batch * m * k * n;
  const double bytes =
      batch * (m * k + k * n + m * n) * static_cast<double>(c10::elementSize(dtype));
  const Speed slow = speed_of(dtype, cost.alignment);
  const Speed fast = speed_of(dtype, 16);
  const double as_it_is = flops / slow.flops + bytes / slow.bytes + kUnpaddedStartMicroseconds;
  const double padded = std::max(flops / fast.flops, bytes / fast.bytes) +
                        cost.copied_bytes / kCopiedBytesPerMicrosecond +
                        cost.copies * kMicrosecondsPerCopy;
  return padded * (context.is_measured() ? 1 : 2) < as_it_is;
}

// Only where a width is narrow or unaligned. For a few tokens of any other layer, cuBLASLt has good
// kernels.
bool narrow_kernel_pays(const Context& context, const Gemm& gemm, kernels::NarrowSize size,
                        bool aligned) {
  if (!context.is_measured()) return false;
  if (size == kernels::NarrowSize::kN || size == kernels::NarrowSize::kTokens)
    return (!aligned || gemm.n() <= kernels::kMostNarrow) && narrow_forward_pays(gemm);
  const int64_t least = std::min({gemm.m(), gemm.k(), gemm.n()});
  const bool of_width = gemm.tokens == Tokens::kInner ? gemm.m() <= kernels::kMostNarrow
                                                      : size != kernels::NarrowSize::kM;
  if (!of_width) return !aligned && is_16_bit(gemm.a.dtype()) && least <= 2;
  // With over two outputs the gradients' kernels wait for their arithmetic, and lose on large
  // layers.
  if (least <= 2 || !uses_tensor_cores(gemm.a.dtype())) return true;
  return gemm.m() * gemm.k() * gemm.n() / least <= (least <= 4 ? 1 << 23 : 1 << 21);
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

// In forward, cuBLASLt's epilogues leave no pass to spare. In backward, the second kernel for the
// bias gradient outweighs a small pass.
bool own_epilogue_pays(const Context& context, const Gemm& gemm, const Tail& tail) {
  if (tail.derivative ? gemm.m() * gemm.n() < 1 << 23 : epilogue_for(tail).has_value())
    return false;
  return own_gemm_pays(context, tail.derivative ? Pass::kBackward : Pass::kForward,
                       /*has_up=*/false, {gemm.m(), gemm.k(), gemm.n()});
}

Route bias_gradient_route(const Context& context, const Gemm& gemm, bool aligned) {
  const int64_t most =
      gemm.a.dtype() == at::kHalf ? kMostHalfElementsForBgradB : kMostElementsForBgradB;
  const bool small = gemm.k() > 1 && gemm.m() * std::max(gemm.k(), gemm.n()) <= most;
  return small && fuses_fast(context, gemm, aligned) ? Route::kBgradB : Route::kColumnSum;
}

// With few tokens its time goes to reading the weight, and a large weight's gradient would push out
// of L2 whatever of that is there. Otherwise it goes last, so that the next layer finds it in L2.
bool input_gradient_goes_first(const Gemm& gemm) {
  return gemm.m() <= 512 && gemm.k() * gemm.n() >= 1 << 22;
}

Route gated_forward_route(const Context& context, const Sizes& mkn) {
  return gated_route(context, Pass::kForward, mkn);
}

Route gated_backward_route(const Context& context, const Sizes& mkn) {
  return gated_route(context, Pass::kBackward, mkn);
}

Route weight_only_route(const Context& context, const WeightOnlyCase& call) {
  if (call.widens && context.is_measured() && widening_pays(call)) return Route::kWidened;
  const bool few = call.mkn[0] <= kMostTokensForWeightOnly;
  return call.decodes && few ? Route::kWeightOnly : Route::kDequantized;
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
  if (route == Route::kWidened) return widening_beats_cast(call);
  return route == Route::kWeightOnly && call.mkn[0] <= kMostTokensToSpareCast;
}

}  // namespace ltmatmul::ops
