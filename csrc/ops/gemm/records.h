// The list of launched GEMMs that `explain` shows.
#pragma once

#include "ops/gemm/gemm.h"

namespace ltmatmul::ops {

struct Record {
  const char* op = "";
  int64_t m = 0, k = 0, n = 0;
  ScalarType dtype = at::kFloat;
  std::string route;
  lt::Epilogue epilogue = lt::Epilogue::kNone;
  std::string algorithm = "ours";
};

// Both do nothing unless an `explain` is running.
void record(const Record& entry);
void record(const lt::Plan& plan, const Gemm& gemm, const Label& label);

}  // namespace ltmatmul::ops
