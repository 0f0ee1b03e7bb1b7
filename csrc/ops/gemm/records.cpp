#include "ops/gemm/records.h"

#include <atomic>
#include <mutex>
#include <utility>

#include "ops/gemm/contest.h"

namespace ltmatmul::ops {
namespace {

std::atomic<bool> recording{false};
std::mutex mutex;
std::vector<Record> records;

}  // namespace

bool is_recording() { return recording.load(std::memory_order_relaxed) && !is_in_contest(); }

void record(Record entry) {
  const std::lock_guard lock(mutex);
  if (recording) records.push_back(std::move(entry));
}

std::vector<Record> take_records(bool keep_recording) {
  const std::lock_guard lock(mutex);
  recording = keep_recording;
  return std::exchange(records, {});
}

}  // namespace ltmatmul::ops
