// A step is a piece of an op that can take one of several routes. This is where one is picked:
// a forced route first, then a tuned one, then the rules' own order.
#pragma once

#include <c10/util/SmallVector.h>

#include <map>

#include "ops/core/step.h"
#include "ops/gemm/contest.h"

namespace ltmatmul::ops {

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
