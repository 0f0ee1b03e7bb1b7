#include "ops/gemm/records.h"

#include <torch/library.h>

#include <atomic>
#include <mutex>
#include <utility>

#include "ops/gemm/contest.h"

namespace ltmatmul::ops {
namespace {

std::atomic<bool> recording{false};
std::mutex mutex;
std::vector<std::string> records;  // fields between tabs

std::vector<std::string> take_records(bool keep_recording) {
  const std::lock_guard lock(mutex);
  recording = keep_recording;
  return std::exchange(records, {});
}

}  // namespace

void record(const lt::Plan& plan, const Gemm& gemm, const Label& label) {
  if (!recording.load(std::memory_order_relaxed) || is_in_contest()) return;
  const bool padded = label.unpadded != nullptr;
  const Gemm& asked = padded ? *label.unpadded : gemm;
  // The bias gradient's route is named for the library's B, which is the caller's a.
  const lt::Epilogue epilogue =
      label.route == Route::kBgradB ? plan.problem().epilogue : gemm.epilogue;
  record({label.op, asked.m(), asked.k(), asked.n(), gemm.a.dtype(),
          c10::str(name_of(label.route), padded ? "+padded" : ""), epilogue,
          lt::to_string(plan.algorithm().config)});
}

void record(const Record& entry) {
  if (!recording.load(std::memory_order_relaxed)) return;
  std::string line =
      c10::str(entry.op, '\t', entry.m, '\t', entry.k, '\t', entry.n, '\t', name_of(entry.dtype),
               '\t', entry.route, '\t', lt::info(entry.epilogue).name, '\t', entry.algorithm);
  const std::lock_guard lock(mutex);
  if (recording) records.push_back(std::move(line));
}

TORCH_LIBRARY_FRAGMENT(torch_ltmatmul, m) {
  m.def("_take_records(bool keep_recording) -> str[]", take_records);
}

}  // namespace ltmatmul::ops
