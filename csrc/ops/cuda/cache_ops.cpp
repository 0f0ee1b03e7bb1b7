// The ops behind the Python functions for the cache, tuning and plan files. None needs a GPU.
#include <torch/library.h>

#include <algorithm>
#include <bit>
#include <limits>

#include "lt/buckets.h"
#include "lt/plan_cache.h"
#include "ops/cuda/steps.h"

namespace ltmatmul::ops {
namespace {

using Row = std::vector<int64_t>;
using Table = std::vector<Row>;
using Names = std::vector<std::string>;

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

Row cache_info() {
  const lt::CacheInfo info = lt::plan_cache().info();
  return to_row(info);
}

void cache_clear() {
  lt::plan_cache().clear();
  clear_tuned_routes();
}

void set_cache_capacity(int64_t capacity) {
  TORCH_CHECK_VALUE(capacity >= 0, "the cache's capacity must be 0 or more, but got ", capacity);
  lt::plan_cache().set_capacity(capacity);
}

Row bucket_edges(int64_t max_tokens) {
  constexpr int64_t kMost = std::numeric_limits<int32_t>::max();
  TORCH_CHECK_VALUE(max_tokens >= 1 && max_tokens <= kMost, "max_tokens must be from 1 to ", kMost,
                    ", but got ", max_tokens);
  return lt::bucket_edges(max_tokens);
}

std::tuple<Names, Names, Names> tuned_fields() {
  return {lt::problem_field_names(),
          {lt::kConfigFieldNames.begin(), lt::kConfigFieldNames.end()},
          {kStepFieldNames.begin(), kStepFieldNames.end()}};
}

std::tuple<Table, Table, Table, Names> tuned_choices() {
  auto choices = std::tuple<Table, Table, Table, Names>();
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

}  // namespace

TORCH_LIBRARY_FRAGMENT(torch_ltmatmul, m) {
  m.def("_cublaslt_version() -> int", [] { return static_cast<int64_t>(cublasLtGetVersion()); });
  m.def("_cache_info() -> int[]", cache_info);
  m.def("_cache_clear() -> ()", cache_clear);
  m.def("_set_cache_capacity(int capacity) -> ()", set_cache_capacity);
  m.def("_bucket_edges(int max_tokens) -> int[]", bucket_edges);
  m.def("_tuned_fields() -> (str[], str[], str[])", tuned_fields);
  m.def("_tuned_choices() -> (int[][], int[][], int[][], str[])", tuned_choices);
  m.def("_load_tuned(int[][] problems, int[][] algorithms, int[][] steps, str[] routes) -> ()",
        load_tuned);
}

}  // namespace ltmatmul::ops
