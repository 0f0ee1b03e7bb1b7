// The tensors of an explicit plan: what its examples promise, and the check that a call keeps it.
#pragma once

#include <array>
#include <vector>

#include "ops/matmul/matmul.h"

namespace ltmatmul::ops {

// The order in which Python passes them.
enum PlanOperand : uint8_t {
  kA,
  kB,
  kBias,
  kAux,
  kC,
  kOut,
  kSums,
  kAlpha,
  kBeta,
  kAScale,
  kBScale,
  kCScale,
  kOutScale,
  kOutBlockScale,
  kAmax,
  kWorkspace
};
inline constexpr std::array<const char*, 16> kPlanOperandNames{
    "a",     "b",        "bias",    "aux",     "c",       "out",       "bias_grad",
    "alpha", "beta",     "a_scale", "b_scale", "c_scale", "out_scale", "out_block_scale",
    "amax",  "workspace"};

using PlanTensors = std::array<Tensor, kPlanOperandNames.size()>;

PlanTensors plan_tensors(const std::vector<MaybeTensor>& tensors);

struct PlanDtypes {
  std::optional<ScalarType> out, sums, aux;
};

// Meta tensors with the layout of each operand, the outputs included. Their storage offset stands
// for the alignment, of which at most 16 bytes are promised.
class PlanLayouts {
 public:
  // Raises for a malformed request.
  PlanLayouts(const PlanTensors& examples, const lt::EpilogueInfo& epilogue, PlanDtypes dtypes);

  const Tensor& operator[](PlanOperand operand) const { return layouts_[operand]; }
  [[nodiscard]] int64_t alignment(PlanOperand operand) const;
  [[nodiscard]] bool is_written(PlanOperand operand) const;

  // Raises unless the tensors keep the promise. Outputs may be missing.
  void check(const PlanTensors& tensors, at::Device device) const;

 private:
  void check_one(PlanOperand operand, const Tensor& tensor, at::Device device) const;

  const lt::EpilogueInfo* epilogue_;
  PlanTensors layouts_;
};

}  // namespace ltmatmul::ops
