// A contest between variants that should all compute the same tensors.
#pragma once

#include <c10/util/FunctionRef.h>

#include <array>
#include <string>

#include "lt/tuner.h"
#include "ops/gemm/context.h"

namespace ltmatmul::ops {

using Results = std::array<Tensor, 3>;  // some may be undefined

struct Contest {
  std::string label;  // for the progress bar
  size_t variants = 0;
  ScalarType precision = at::kFloat;  // the narrowest type that the computation rounds to

  // Enqueues a variant, or gives nothing if it cannot run. The results may be overwritten.
  c10::function_ref<std::optional<Results>(size_t)> run;
};

// The first variant that can run is the default. One that cannot, or that disagrees with the
// default, gets an infinite time. There is no verdict without finite results to compare with.
std::optional<lt::Verdict> judge(const Context& context, const Contest& contest);

// Inside `autotune`, unless a graph is being captured or bits must stay the same.
bool is_tuning(const Context& context);

bool is_in_contest();

// How many contests have ended, and the label of the last to start or end.
std::tuple<int64_t, std::string> tuning_progress();

}  // namespace ltmatmul::ops
