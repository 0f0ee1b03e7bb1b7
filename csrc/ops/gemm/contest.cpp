#include "ops/gemm/contest.h"

#include <ATen/Context.h>
#include <ATen/TensorOperators.h>
#include <ATen/cuda/CUDAContextLight.h>
#include <c10/util/ScopeExit.h>

#include <algorithm>
#include <limits>
#include <mutex>

#include "lt/library.h"

namespace ltmatmul::ops {
namespace {

// Contests run one at a time, or they would time each other. A route's contains its GEMMs'.
std::recursive_mutex arena;
thread_local int depth = 0;

std::mutex progress_mutex;
int64_t finished = 0;
std::string current;

void report(int64_t newly_finished, const std::string& label) {
  const std::lock_guard lock(progress_mutex);
  finished += newly_finished;
  current = label;
}

// Relative to the largest element. The wide types leave room for another order of a long sum.
double tolerance(ScalarType precision) {
  switch (c10::toRealValueType(precision)) {
    case at::kFloat8_e4m3fn:
    case at::kFloat8_e5m2:
    case at::kFloat4_e2m1fn_x2:
    case at::kBFloat16:
      return 0x1p-6;
    case at::kHalf:
      return 0x1p-9;
    case at::kFloat:
      return 0x1p-15;
    default:
      return 0x1p-40;
  }
}

// A ReLU mask is left out: it flips wherever rounding crosses zero, and its output shows the rest.
bool is_compared(const Tensor& tensor) {
  return tensor.defined() && tensor.numel() > 0 && tensor.scalar_type() != at::kByte;
}

double largest(const Tensor& tensor) { return tensor.abs().max().item<double>(); }

// Afterwards the results are NaN, so the next variant cannot pass by leaving them as they are.
bool agrees(const Results& results, const Results& expected, ScalarType precision) {
  bool close = true;
  for (size_t i = 0; i < results.size(); ++i) {
    if (!is_compared(results[i]) || !expected[i].defined()) continue;
    const bool coarse = is_fp8(results[i].scalar_type());  // its last place is up to a quarter
    const auto widened = [&](const Tensor& tensor) {
      return coarse ? tensor.to(at::kFloat) : tensor;
    };
    close = close && largest(widened(results[i]) - widened(expected[i])) <=
                         (coarse ? 0.25 : tolerance(precision)) * largest(widened(expected[i]));
    results[i].fill_(std::numeric_limits<double>::quiet_NaN());
  }
  return close;
}

std::vector<size_t> qualify(const Contest& contest) {
  std::vector<size_t> qualified;
  Results expected;
  for (size_t variant = 0; variant < contest.variants; ++variant) {
    const std::optional<Results> results = contest.run(variant);
    if (!results) continue;
    if (qualified.empty()) {
      std::transform(results->begin(), results->end(), expected.begin(), [](const Tensor& result) {
        return is_compared(result) ? result.clone() : Tensor();
      });
    }
    if (agrees(*results, expected, contest.precision)) qualified.push_back(variant);
    if (qualified.empty()) break;  // only inf and NaN disagree with themselves
  }
  return qualified;
}

}  // namespace

std::optional<lt::Verdict> judge(const Context& context, const Contest& contest) {
  const std::lock_guard lock(arena);
  const at::AutoDispatchBelowADInplaceOrView below_autograd;
  ++depth;
  const auto leave = c10::make_scope_exit([] { --depth; });
  report(0, contest.label);

  const std::vector<size_t> qualified = qualify(contest);
  if (qualified.empty()) return std::nullopt;
  const size_t flush_bytes =
      2 * static_cast<size_t>(at::cuda::getDeviceProperties(context.device().index())->l2CacheSize);
  const c10::DataPtr flush = context.scratch(flush_bytes);
  const lt::Verdict among_qualified = lt::hold_contest(
      qualified.size(),
      lt::gpu_timer([&](size_t i) { contest.run(qualified[i]); },
                    {static_cast<std::byte*>(flush.get()), flush_bytes}, context.queue().stream));

  lt::Verdict verdict{qualified[among_qualified.winner],
                      lt::Samples(contest.variants, std::numeric_limits<double>::infinity())};
  for (size_t i = 0; i < qualified.size(); ++i) {
    verdict.microseconds[qualified[i]] = among_qualified.microseconds[i];
  }
  report(1, contest.label);
  return verdict;
}

bool is_tuning(const Context& context) {
  if (!is_on(Switch::kAutotune) || context.policy().batch_invariant) return false;
  // Two runs may time differently, and so choose other bits.
  return !at::globalContext().deterministicAlgorithms() &&
         !lt::cublaslt().is_capturing(context.queue().stream);
}

bool is_in_contest() { return depth > 0; }

std::tuple<int64_t, std::string> tuning_progress() {
  const std::lock_guard lock(progress_mutex);
  return {finished, current};
}

}  // namespace ltmatmul::ops
