#include "ops/core/policy.h"

#include <torch/library.h>

#include <algorithm>
#include <atomic>
#include <bit>
#include <string>
#include <vector>

namespace ltmatmul::ops {
namespace {

constexpr std::array<std::string_view, 4> kSwitchNames{"batch_invariant", "autotune",
                                                       "unmeasured_gpu", "poison"};

struct StepRoute {
  Route Policy::* step;
  Route route;
};

constexpr std::array<StepRoute, 13> kStepRoutes{{
    {&Policy::forward, Route::kFused},
    {&Policy::forward, Route::kUnfused},
    {&Policy::gelu_gradient, Route::kDgeluBgrad},
    {&Policy::gelu_gradient, Route::kDgelu},
    {&Policy::gelu_gradient, Route::kUnfused},
    {&Policy::relu_gradient, Route::kDreluBgrad},
    {&Policy::relu_gradient, Route::kDrelu},
    {&Policy::relu_gradient, Route::kUnfused},
    {&Policy::bias_gradient, Route::kBgradB},
    {&Policy::bias_gradient, Route::kColumnSum},
    {&Policy::padding, Route::kPadded},
    {&Policy::padding, Route::kUnpadded},
    {&Policy::fp8, Route::kDequantized},
}};

std::atomic<int64_t> forced_routes{0};
std::array<std::atomic<bool>, kSwitchNames.size()> switches{};

void force_routes(const std::vector<std::string>& names) {
  Policy policy;
  for (const std::string& name : names) {
    const Route named = parse_route(name);
    for (const auto& [step, route] : kStepRoutes) {
      if (route == named) policy.*step = route;
    }
  }
  forced_routes = std::bit_cast<int64_t>(policy);
}

std::vector<std::string> route_names() { return {kRouteNames.begin() + 1, kRouteNames.end()}; }

void set_switch(std::string_view name, bool on) {
  const auto* const found = std::ranges::find(kSwitchNames, name);
  TORCH_CHECK_VALUE(found != kSwitchNames.end(), "there is no switch named '", name, "'");
  switches[found - kSwitchNames.begin()] = on;
}

}  // namespace

Route parse_route(std::string_view name) {
  const auto* const found = std::find(kRouteNames.begin() + 1, kRouteNames.end(), name);
  TORCH_CHECK_VALUE(found != kRouteNames.end(), "there is no route named '", name, "'");
  return static_cast<Route>(found - kRouteNames.begin());
}

bool is_on(Switch which) {
  return switches[static_cast<size_t>(which)].load(std::memory_order_relaxed);
}

Policy current_policy() {
  auto policy = std::bit_cast<Policy>(forced_routes.load(std::memory_order_relaxed));
  policy.batch_invariant = is_on(Switch::kBatchInvariant);
  return policy;
}

Policy backward_policy(int64_t forward) {
  const auto kept = std::bit_cast<Policy>(forward);
  Policy policy = current_policy();
  policy.batch_invariant |= kept.batch_invariant;
  for (const auto& [step, route] : kStepRoutes) {
    if (kept.*step == route) policy.*step = route;
  }
  return policy;
}

TORCH_LIBRARY_FRAGMENT(torch_ltmatmul, m) {
  m.def("_force_routes(str[] names) -> ()", force_routes);
  m.def("_route_names() -> str[]", route_names);
  m.def("_set_switch(str name, bool on) -> ()", set_switch);
}

}  // namespace ltmatmul::ops
