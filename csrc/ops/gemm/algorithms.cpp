#include "ops/gemm/algorithms.h"

#include "lt/plan_cache.h"
#include "ops/gemm/contest.h"

namespace ltmatmul::ops {
namespace {

ScalarType precision_of(const lt::Problem& problem, const Gemm& gemm) {
  if (problem.compute == CUBLAS_COMPUTE_32F_FAST_16BF || problem.compute == CUBLAS_COMPUTE_16F) {
    return at::kBFloat16;
  }
  const bool has_half_mantissa = problem.compute == CUBLAS_COMPUTE_32F_FAST_TF32 ||
                                 problem.compute == CUBLAS_COMPUTE_32F_FAST_16F;
  return has_half_mantissa ? at::kHalf : gemm.a.dtype();
}

void tune_cached_plan(const Context& context, const lt::Problem& problem, const Gemm& gemm) {
  constexpr size_t kCandidates = 8;
  lt::PlanCache& cache = lt::plan_cache();
  if (cache.is_tuned(problem)) return;
  const std::vector<lt::Algorithm> algorithms = cache.selector().candidates(problem, kCandidates);
  if (const auto verdict = time_algorithms(context, problem, gemm, algorithms)) {
    cache.add_tuned({{problem, algorithms[verdict->winner].config}});
  }
}

}  // namespace

std::optional<lt::Verdict> time_algorithms(const Context& context, const lt::Problem& problem,
                                           const Gemm& gemm,
                                           const std::vector<lt::Algorithm>& algorithms) {
  const lt::EpilogueInfo& epilogue = lt::info(gemm.epilogue);
  const Results results{gemm.out.owner,
                        epilogue.aux == lt::Aux::kWritten ? gemm.aux.owner : Tensor(),
                        epilogue.writes_sum() ? gemm.vector.owner : Tensor()};
  const auto run = [&](size_t i) -> std::optional<Results> {
    launch(context, lt::Plan(problem, algorithms[i]), gemm, {});
    return results;
  };
  return judge(context, {c10::str(gemm.m(), "x", gemm.k(), "x", gemm.n(), " ", epilogue.name),
                         algorithms.size(), precision_of(problem, gemm), run});
}

bool run_gemm(const Context& context, const Gemm& gemm, const Label& label) {
  const lt::Problem problem = problem_of(context, gemm);
  if (is_tuning(context)) tune_cached_plan(context, problem, gemm);
  const auto plan = lt::plan_cache().find(problem, context.queue().stream);
  if (plan != nullptr) launch(context, *plan, gemm, label);
  return plan != nullptr;
}

}  // namespace ltmatmul::ops
