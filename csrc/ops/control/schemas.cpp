// The ops behind the Python functions for the cache, warm-up, plan files and `explain`.
#include <torch/library.h>

#include "lt/edges.h"
#include "lt/field_names.h"
#include "ops/control/control.h"
#include "ops/core/step_key.h"

namespace ltmatmul::ops::control {
namespace {

void checked_set_capacity(int64_t capacity) {
  TORCH_CHECK_VALUE(capacity >= 0, "the cache's capacity must be 0 or more, but got ", capacity);
  set_capacity(capacity);
}

Row bucket_edges(int64_t max_tokens) {
  TORCH_CHECK_VALUE(max_tokens >= 1 && max_tokens <= lt::kMostTokens,
                    "max_tokens must be from 1 to ", lt::kMostTokens, ", but got ", max_tokens);
  return lt::bucket_edges(max_tokens);
}

std::tuple<Names, Names, Names> tuned_fields() {
  const Names& problem = lt::problem_field_names();
  return {{problem.begin(), problem.end() - lt::kUnstoredProblemFields},
          {lt::kConfigFieldNames.begin(), lt::kConfigFieldNames.end()},
          {kStepFieldNames.begin(), kStepFieldNames.end()}};
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(torch_ltmatmul, m) {
  m.def("_cublaslt_version() -> int", cublaslt_version);
  m.def("_cache_info() -> int[]", info);
  m.def("_cache_clear() -> ()", clear);
  m.def("_set_cache_capacity(int capacity) -> ()", checked_set_capacity);
  m.def("_bucket_edges(int max_tokens) -> int[]", bucket_edges);
  m.def("_tuned_fields() -> (str[], str[], str[])", tuned_fields);
  m.def("_tuned_choices() -> (int[][], int[][], int[][], str[])", tuned_choices);
  m.def("_load_tuned(int[][] problems, int[][] algorithms, int[][] steps, str[] routes) -> ()",
        load_tuned);
  m.def("_tuning_progress() -> (int, str)", progress);
  m.def("_take_records(bool keep_recording) -> ((str, int, int, int, str, str, bool, str, str)[])",
        take_launches);
}

}  // namespace ltmatmul::ops::control
