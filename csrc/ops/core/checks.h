// Argument checks, shared by the CPU, CUDA and meta kernels. Their errors show the values.
#pragma once

#include <string>

#include "lt/epilogue.h"
#include "ops/core/types.h"

namespace ltmatmul::ops {

// Such as "bfloat16 [4, 8] on cuda:0".
std::string describe(const Tensor& tensor);

// An undefined tensor passes both.
void check_same_device(const char* name, const Tensor& tensor, const char* other_name,
                       const Tensor& other);
void check_same_kind(const char* name, const Tensor& tensor, const char* other_name,
                     const Tensor& other);

void check_broadcasts(const char* name, const Tensor& tensor, c10::SymIntArrayRef sizes);
void check_same_sizes(const char* name, const Tensor& tensor, const char* other_name,
                      const Tensor& other);

void check_bias(const Tensor& bias, const Tensor& weight);
void check_chain(const char* name, const Tensor& weight, const char* next_name, const Tensor& next);
void check_constant(const char* name, const Tensor& scale);

void check_linear(const Tensor& input, const Tensor& weight, const Tensor& bias,
                  const Tensor& residual);

// The sizes of a batched GEMM's outputs. Those that its epilogue does not touch are {0}.
struct MatmulSizes {
  at::SymDimVector out, aux{0}, sums{0};
};

struct MatmulOperands {
  const Tensor &a, &b;
  const Tensor &bias, &aux, &c;  // may be undefined
};

const lt::EpilogueInfo& parse_epilogue(std::string_view name);

// Checks sizes, and that the epilogue gets the operands that it reads.
MatmulSizes check_matmul_sizes(const MatmulOperands& operands, const lt::EpilogueInfo& epilogue);

ScalarType checked_out_dtype(const Tensor& a, std::optional<ScalarType> out_dtype);

}  // namespace ltmatmul::ops
