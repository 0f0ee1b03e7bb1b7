// From an explicit plan's layouts to the GEMM that they describe. Nothing here needs a GPU.
#pragma once

#include "ops/gemm/cublaslt.h"
#include "ops/plan/operands.h"

namespace ltmatmul::ops {

struct ComputeType {
  std::string_view name;
  cublasComputeType_t type;
  ScalarType inputs;  // of their real part; "fp32" also takes 16-bit inputs
};

const ComputeType& parse_compute(std::string_view name);

// The GEMM's matrix for each operand.
inline constexpr std::array<std::pair<PlanOperand, Matrix Gemm::*>, 7> kMatrices{
    {{kA, &Gemm::a},
     {kB, &Gemm::b},
     {kBias, &Gemm::vector},
     {kAux, &Gemm::aux},
     {kC, &Gemm::c},
     {kOut, &Gemm::out},
     {kSums, &Gemm::vector}}};

// Of alpha and beta. `compute` is null for the default type, here and below.
ScalarType scalar_dtype(const PlanLayouts& layouts, const ComputeType* compute);

// Fills the GEMM's operands. It raises for a malformed request, and returns what cuBLASLt's
// descriptors cannot express, or nothing.
std::string describe_gemm(const PlanLayouts& layouts, const ComputeType* compute, Gemm& gemm);

}  // namespace ltmatmul::ops
