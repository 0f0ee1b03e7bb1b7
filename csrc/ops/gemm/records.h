// The list of launched GEMMs that `explain` shows.
#pragma once

#include <vector>

#include "ops/core/policy.h"
#include "ops/core/types.h"

namespace ltmatmul::ops {

struct Record {
  const char* op = "";
  int64_t m = 0, k = 0, n = 0;
  ScalarType dtype = at::kFloat;
  Route route = Route::kPlain;
  bool padded = false;
  std::string_view epilogue;
  std::string algorithm = "ours";
};

// Whether an `explain` is running. A contest's launches do not count.
bool is_recording();

void record(Record entry);
std::vector<Record> take_records(bool keep_recording);

}  // namespace ltmatmul::ops
