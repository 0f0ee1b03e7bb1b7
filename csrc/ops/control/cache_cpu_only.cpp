// The cache of a build without CUDA, which never has a plan to hold.
#include "ops/control/cache.h"

#include <c10/util/Exception.h>

#include <atomic>

namespace ltmatmul::ops::cache {
namespace {

std::atomic<int64_t> chosen_capacity{0};

}  // namespace

int64_t cublaslt_version() { return 0; }

Row info() { return {0, 0, chosen_capacity, 0}; }

void set_capacity(size_t capacity) { chosen_capacity = static_cast<int64_t>(capacity); }

void clear() {}

Choices tuned_choices() { return {}; }

void load_tuned(const Table& problems, const Table& /*algorithms*/, const Table& steps,
                const Names& /*routes*/) {
  TORCH_CHECK_VALUE(problems.empty() && steps.empty(), "this build has no CUDA, so it cannot use ",
                    problems.size() + steps.size(), " tuned choices");
}

}  // namespace ltmatmul::ops::cache
