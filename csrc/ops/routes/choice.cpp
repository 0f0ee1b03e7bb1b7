#include "ops/routes/choice.h"

#include <algorithm>
#include <atomic>
#include <mutex>

#include "lt/buckets.h"
#include "ops/gemm/cublaslt.h"

namespace ltmatmul::ops {
namespace {

std::mutex tuned_mutex;
TunedRoutes tuned;
std::atomic<bool> any_tuned{false};  // spares untuned programs the lock

std::optional<Route> find_tuned(const StepKey& key) {
  if (!any_tuned.load(std::memory_order_relaxed)) return std::nullopt;
  const std::lock_guard lock(tuned_mutex);
  const auto found = tuned.find(key);
  return found == tuned.end() ? std::nullopt : std::optional(found->second);
}

std::optional<Route> tune(const Context& context, const StepKey& key, const Routes& routes,
                          RouteRunner run) {
  const auto dtype = static_cast<ScalarType>(key.dtype);
  const auto verdict = judge(context, {c10::str(key.m, "x", key.k, "x", key.n, " routes"),
                                       routes.size(), uses_tf32(dtype) ? at::kHalf : dtype,
                                       [&](size_t i) { return run(routes[i], /*timed=*/true); }});
  if (!verdict) return std::nullopt;
  add_tuned_routes({{key, routes[verdict->winner]}});
  return routes[verdict->winner];
}

std::optional<Route> tuned_route(const Context& context, StepKey key, const Routes& routes,
                                 RouteRunner run) {
  if (routes.size() <= 1 || context.policy().batch_invariant) return std::nullopt;
  if (const auto route = find_tuned(key)) return route;
  if (is_tuning(context)) return tune(context, key, routes, run);
  key.m = lt::bucket_edge(key.m);
  return find_tuned(key);
}

bool move_to_front(Routes& routes, std::optional<Route> route) {
  auto* const found = std::ranges::find(routes, route);
  if (found != routes.end()) std::rotate(routes.begin(), found, found + 1);
  return found != routes.end();
}

}  // namespace

StepKey key_of(const Context& context, StepKind kind, std::array<int64_t, 3> mkn, ScalarType dtype,
               Activation activation, std::initializer_list<bool> flags) {
  int64_t variant = 0;
  for (const bool flag : flags) variant = 2 * variant + (flag ? 1 : 0);
  return {context.device().index(),
          kind,
          mkn[0],
          mkn[1],
          mkn[2],
          static_cast<int64_t>(dtype),
          static_cast<int64_t>(activation),
          2 * variant + (uses_tf32(dtype) ? 1 : 0)};
}

std::optional<Results> run_first(const Context& context, Routes& routes, const Choice& choice,
                                 RouteRunner run) {
  move_to_front(routes, choice.preferred);
  if (!move_to_front(routes, choice.forced) && choice.key) {
    move_to_front(routes, tuned_route(context, *choice.key, routes, run));
  }
  for (const Route route : routes) {
    if (auto results = run(route, /*timed=*/false)) return results;
  }
  return std::nullopt;
}

TunedRoutes tuned_routes() {
  const std::lock_guard lock(tuned_mutex);
  return tuned;
}

void add_tuned_routes(const TunedRoutes& routes) {
  const std::lock_guard lock(tuned_mutex);
  for (const auto& [key, route] : routes) tuned[key] = route;
  any_tuned = !tuned.empty();
}

void clear_tuned_routes() {
  const std::lock_guard lock(tuned_mutex);
  tuned.clear();
  any_tuned = false;
}

}  // namespace ltmatmul::ops
