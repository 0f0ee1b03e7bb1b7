// A step is a part of an op that can run in several ways, its routes. It lists them in a table, and
// one of those that support the call is picked here: a forced one, else a tuned one, else the one
// that the rules prefer. A route that turns out to have no kernel yields to the next in the table.
#pragma once

#include <c10/util/SmallVector.h>

#include <algorithm>
#include <map>

#include "ops/core/step_key.h"
#include "ops/gemm/contest.h"

namespace ltmatmul::ops {

// `Step` holds the operands of one call, and its `context`.
template <typename Step>
struct RouteRow {
  Route route;
  bool (*supports)(const Step& step, Route route);

  // Enqueues the work, or gives nothing where the back end has no kernel. While `timed`, it must
  // also do what it would leave to a later step, so that routes are compared fairly.
  std::optional<Results> (*run)(const Step& step, Route route, bool timed);
};

template <typename Step>
bool always(const Step& /*step*/, Route /*route*/) {
  return true;
}

struct Choice {
  Route preferred = Route::kPlain;
  Route forced = Route::kPlain;
  std::optional<StepKey> key;  // a step without one is never tuned
};

StepKey key_of(const Context& context, StepKind kind, std::array<int64_t, 3> mkn, ScalarType dtype,
               Activation activation, std::initializer_list<bool> flags);

using Routes = c10::SmallVector<Route, 8>;
using RouteRunner = c10::function_ref<std::optional<Results>(Route route, bool timed)>;
std::optional<Results> run_first(const Context& context, Routes& routes, const Choice& choice,
                                 RouteRunner run);

// Nothing if no route could run.
template <typename Step, size_t kCount>
std::optional<Results> try_step(const std::array<RouteRow<Step>, kCount>& table, const Step& step,
                                const Choice& choice) {
  Routes routes;
  for (const RouteRow<Step>& row : table) {
    if (row.supports(step, row.route)) routes.push_back(row.route);
  }
  return run_first(step.context, routes, choice, [&](Route route, bool timed) {
    return std::ranges::find(table, route, &RouteRow<Step>::route)->run(step, route, timed);
  });
}

template <typename Step, size_t kCount>
Results run_step(const std::array<RouteRow<Step>, kCount>& table, const Step& step,
                 const Choice& choice) {
  if (std::optional<Results> results = try_step(table, step, choice)) return std::move(*results);
  C10_THROW_ERROR(Error, c10::str("neither the route '", name_of(table[0].route),
                                  "' nor another of its step can run this call"));
}

using TunedRoutes = std::map<StepKey, Route>;
TunedRoutes tuned_routes();
void add_tuned_routes(const TunedRoutes& routes);
void clear_tuned_routes();

}  // namespace ltmatmul::ops
