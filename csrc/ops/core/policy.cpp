#include "ops/core/policy.h"

#include <torch/library.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <bit>
#include <string>
#include <vector>

namespace ltmatmul::ops {
namespace {

constexpr auto kSwitchNames = std::to_array<std::string_view>(
    {"batch_invariant", "autotune", "unmeasured_gpu", "poison", "library_only"});

using Forced = Route Policy::*;

struct RouteName {
  std::string_view name;        // plan files store it
  std::array<Forced, 4> steps;  // those that forcing the name steers
};

// In the order of the enum.
constexpr auto kRouteNames = std::to_array<RouteName>({
    {"plain", {}},
    {"fused", {&Policy::forward}},
    {"unfused", {&Policy::forward, &Policy::gelu_gradient, &Policy::relu_gradient, &Policy::gate}},
    {"dgelu_bgrad", {&Policy::gelu_gradient}},
    {"dgelu", {&Policy::gelu_gradient}},
    {"drelu_bgrad", {&Policy::relu_gradient}},
    {"drelu", {&Policy::relu_gradient}},
    {"bgradb", {&Policy::bias_gradient}},
    {"column_sum", {&Policy::bias_gradient}},
    {"padded", {&Policy::padding}},
    {"unpadded", {&Policy::padding}},
    {"dequantized", {&Policy::fp8}},
    {"weight_only", {&Policy::fp8}},
    {"fused_gate",
     {&Policy::forward, &Policy::gelu_gradient, &Policy::relu_gradient, &Policy::gate}},
    {"widened", {&Policy::fp8}},
    {"grouped", {&Policy::gate}},
    {"streamed", {&Policy::gate}},
    {"grouped_mm", {&Policy::gate}},
    {"looped", {&Policy::gate}},
    {"tiled", {&Policy::gate}},
    {"narrow", {&Policy::padding}},
});

std::atomic<int64_t> forced_routes{0};
std::array<std::atomic<bool>, kSwitchNames.size()> switches{};

void force_routes(const std::vector<std::string>& names) {
  Policy policy;
  for (const std::string& name : names) {
    const Route route = parse_route(name);
    for (const Forced step : kRouteNames[static_cast<size_t>(route)].steps) {
      if (step != nullptr) policy.*step = route;
    }
  }
  forced_routes = std::bit_cast<int64_t>(policy);
}

std::vector<std::string> route_names() {
  std::vector<std::string> names;
  for (size_t i = 1; i < kRouteNames.size(); ++i) names.emplace_back(kRouteNames[i].name);
  return names;
}

void set_switch(std::string_view name, bool on) {
  const auto* const found = std::ranges::find(kSwitchNames, name);
  TORCH_CHECK_VALUE(found != kSwitchNames.end(), "there is no switch named '", name, "'");
  switches[found - kSwitchNames.begin()] = on;
}

}  // namespace

std::string_view name_of(Route route) { return kRouteNames.at(static_cast<size_t>(route)).name; }

Route parse_route(std::string_view name) {
  const auto* const found =
      std::ranges::find(kRouteNames.begin() + 1, kRouteNames.end(), name, &RouteName::name);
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
  using Bytes =
      std::array<uint8_t, sizeof(Policy)>;  // each is a setting, and 0 where it is not set
  const auto kept = std::bit_cast<Bytes>(forward);
  auto settings = std::bit_cast<Bytes>(current_policy());
  for (size_t i = 0; i < kept.size(); ++i) {
    if (kept[i] != 0) settings[i] = kept[i];
  }
  return std::bit_cast<Policy>(settings);
}

TORCH_LIBRARY(torch_ltmatmul, m) {
  m.def("_force_routes(str[] names) -> ()", force_routes);
  m.def("_route_names() -> str[]", route_names);
  m.def("_set_switch(str name, bool on) -> ()", set_switch);
}

}  // namespace ltmatmul::ops
