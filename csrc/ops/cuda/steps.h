// A step is a piece of an op that can take one of several routes. This is where one is picked:
// a forced route first, then a tuned one, then the rules' own order.
#pragma once

#include <c10/util/SmallVector.h>

#include <map>

#include "ops/cuda/contest.h"

namespace ltmatmul::ops {

// Plan files store these values.
enum class StepKind : int64_t { kForward, kBiasGradient, kHiddenGradient, kPadding };

// The key of a tuned route. Every member has 64 bits, so it serialises as a row of integers.
struct Step {
  int64_t device = 0;
  StepKind kind = StepKind::kForward;
  int64_t m = 0, k = 0, n = 0;
  int64_t dtype = 0;
  int64_t activation = 0;
  int64_t variant = 0;  // flags for whatever else changes the step's work

  auto operator<=>(const Step&) const = default;
};

inline constexpr std::array<std::string_view, 8> kStepFieldNames{
    "device", "step", "m", "k", "n", "dtype", "activation", "variant"};

Step step_of(const Context& context, StepKind kind, std::array<int64_t, 3> mkn, ScalarType dtype,
             Activation activation, std::initializer_list<bool> flags);

using Routes = c10::SmallVector<Route, 4>;

// Enqueues a route, or gives nothing where cuBLASLt cannot serve it. While `timed`, it must also do
// the work that it would otherwise leave to a later step, so that routes are compared fairly.
using RouteRunner = c10::function_ref<std::optional<Results>(Route route, bool timed)>;

// Runs the first route that can run.
std::optional<Results> run_step(const Context& context, const Step& step, Routes routes,
                                Route forced, RouteRunner run);

using TunedRoutes = std::map<Step, Route>;
TunedRoutes tuned_routes();
void add_tuned_routes(const TunedRoutes& routes);
void clear_tuned_routes();

}  // namespace ltmatmul::ops
