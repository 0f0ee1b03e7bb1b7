// The ops that watch or make cuBLASLt calls, in a build without CUDA: there is no call to record or
// tune, and every explicit plan is refused.
#include <torch/custom_class.h>
#include <torch/library.h>

#include <vector>

#include "ops/core/types.h"

namespace ltmatmul::ops {
namespace {

struct RefusedPlan : torch::CustomClassHolder {
  explicit RefusedPlan(const auto&... /*arguments*/) {}
};

constexpr const char* kRefusal =
    "a plan needs a CUDA GPU, and torch_ltmatmul was built for a PyTorch without CUDA";

}  // namespace

TORCH_LIBRARY_FRAGMENT(torch_ltmatmul, m) {
  m.def("_take_records(bool keep_recording) -> str[]",
        [](bool /*keep_recording*/) { return std::vector<std::string>(); });
  m.def("_tuning_progress() -> (int, str)", [] { return std::tuple<int64_t, std::string>(); });
  m.class_<RefusedPlan>("_Plan")
      .def(torch::init<std::string, std::vector<MaybeTensor>,
                       std::vector<std::optional<ScalarType>>, std::optional<std::string>,
                       std::optional<int64_t>, std::optional<at::Device>, bool>())
      .def("refusal",
           [](const c10::intrusive_ptr<RefusedPlan>& /*plan*/) { return std::string(kRefusal); });
}

}  // namespace ltmatmul::ops
