// The plan cache and the tuned choices, as rows of integers. None of this needs a GPU.
#include <c10/util/Exception.h>

#include <algorithm>
#include <bit>

#include "lt/plan_cache.h"
#include "ops/control/cache.h"
#include "ops/routes/choice.h"

namespace ltmatmul::ops::cache {
namespace {

template <typename Record>
using Fields = std::array<int64_t, sizeof(Record) / sizeof(int64_t)>;

template <typename Record>
Row to_row(const Record& record) {
  const auto fields = std::bit_cast<Fields<Record>>(record);
  return {fields.begin(), fields.end()};
}

template <typename Record>
Record from_row(const Row& row) {
  Fields<Record> fields{};
  TORCH_CHECK_VALUE(row.size() == fields.size(), "expected ", fields.size(), " fields, but got ",
                    row.size());
  std::copy(row.begin(), row.end(), fields.begin());
  return std::bit_cast<Record>(fields);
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
    new_routes[from_row<Step>(steps[i])] = parse_route(routes[i]);
  }
  lt::plan_cache().add_tuned(new_algorithms);
  add_tuned_routes(new_routes);
}

}  // namespace ltmatmul::ops::cache
