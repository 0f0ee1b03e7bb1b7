// The plan cache and the tuned choices, as rows of integers. None of this needs a GPU.
#include <c10/util/Exception.h>

#include <algorithm>
#include <bit>

#include "lt/plan_cache.h"
#include "ops/control/control.h"
#include "ops/gemm/records.h"
#include "ops/routes/choice.h"

namespace ltmatmul::ops::control {
namespace {

template <typename Struct>
using Fields = std::array<int64_t, sizeof(Struct) / sizeof(int64_t)>;

template <typename Struct>
constexpr size_t kStoredFields =
    Fields<Struct>().size() -
    (std::is_same_v<Struct, lt::Problem> ? lt::kUnstoredProblemFields : 0);

template <typename Struct>
Row to_row(const Struct& value) {
  const auto fields = std::bit_cast<Fields<Struct>>(value);
  return {fields.begin(), fields.begin() + kStoredFields<Struct>};
}

template <typename Struct>
Struct from_row(const Row& row) {
  Fields<Struct> fields{};
  TORCH_CHECK_VALUE(row.size() == kStoredFields<Struct>, "expected ", kStoredFields<Struct>,
                    " fields, but got ", row.size());
  std::copy(row.begin(), row.end(), fields.begin());
  return std::bit_cast<Struct>(fields);
}

}  // namespace

int64_t cublaslt_version() { return static_cast<int64_t>(cublasLtGetVersion()); }

Row info() { return to_row(lt::plan_cache().info()); }

void set_capacity(size_t capacity) { lt::plan_cache().set_capacity(capacity); }

void clear() {
  lt::plan_cache().clear();
  clear_tuned_routes();
}

Choices tuned_choices() {
  Choices choices;
  auto& [problems, algorithms, steps, routes] = choices;
  for (const auto& [problem, config] : lt::plan_cache().tuned()) {
    problems.push_back(to_row(problem));
    algorithms.push_back(to_row(config));
  }
  for (const auto& [step, route] : tuned_routes()) {
    steps.push_back(to_row(step));
    routes.emplace_back(name_of(route));
  }
  return choices;
}

// Problems and steps serve only as keys, so one that makes no sense is never found.
void load_tuned(const Table& problems, const Table& algorithms, const Table& steps,
                const Names& routes) {
  TORCH_CHECK_VALUE(problems.size() == algorithms.size() && steps.size() == routes.size(), "got ",
                    problems.size(), " problems for ", algorithms.size(), " algorithms, and ",
                    steps.size(), " steps for ", routes.size(), " routes");
  lt::TunedChoices new_algorithms;
  TunedRoutes new_routes;
  for (size_t i = 0; i < problems.size(); ++i) {
    new_algorithms[from_row<lt::Problem>(problems[i])] = from_row<lt::Config>(algorithms[i]);
  }
  for (size_t i = 0; i < steps.size(); ++i) {
    new_routes[from_row<StepKey>(steps[i])] = parse_route(routes[i]);
  }
  lt::plan_cache().add_tuned(new_algorithms);
  add_tuned_routes(new_routes);
}

std::tuple<int64_t, std::string> progress() { return tuning_progress(); }

std::vector<Launch> take_launches(bool keep_recording) {
  std::vector<Launch> launches;
  for (const Record& entry : take_records(keep_recording)) {
    launches.emplace_back(entry.op, entry.m, entry.k, entry.n, name_of(entry.dtype),
                          name_of(entry.route), entry.padded, entry.epilogue, entry.algorithm);
  }
  return launches;
}

}  // namespace ltmatmul::ops::control
