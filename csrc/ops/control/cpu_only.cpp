// A build without CUDA has no plan to hold, no GEMM to record or tune, and refuses explicit plans.
#include <torch/custom_class.h>
#include <torch/library.h>

#include <atomic>

#include "ops/control/control.h"
#include "ops/core/types.h"

namespace ltmatmul::ops::control {
namespace {

std::atomic<int64_t> chosen_capacity{0};

struct RefusedPlan : torch::CustomClassHolder {
  explicit RefusedPlan(const auto&... /*arguments*/) {}
};

constexpr const char* kRefusal =
    "a plan needs a CUDA GPU, and torch_ltmatmul was built for a PyTorch without CUDA";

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

std::tuple<int64_t, std::string> progress() { return {}; }

std::vector<Launch> take_launches(bool /*keep_recording*/) { return {}; }

TORCH_LIBRARY_FRAGMENT(torch_ltmatmul, m) {
  m.class_<RefusedPlan>("_Plan")
      .def(torch::init<std::string, std::vector<MaybeTensor>,
                       std::vector<std::optional<ScalarType>>, std::optional<std::string>,
                       std::optional<int64_t>, std::optional<at::Device>, bool>())
      .def("refusal",
           [](const c10::intrusive_ptr<RefusedPlan>& /*plan*/) { return std::string(kRefusal); });
}

}  // namespace ltmatmul::ops::control
