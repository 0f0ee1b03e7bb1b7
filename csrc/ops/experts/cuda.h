// What the CUDA kernels of this folder share.
#pragma once

#include "kernels/experts/experts.h"
#include "ops/experts/steps.h"
#include "ops/gemm/context.h"

namespace ltmatmul::ops::experts {

bool is_aligned(const Tensor& tensor);

// Contiguous, and starting on 16 bytes. An undefined tensor stays so.
Tensor dense(const Tensor& tensor);

// Null for an undefined tensor.
void* data_of(const Tensor& tensor);

kernels::Dtype dtype_of(const Tensor& tensor);

// For contiguous offsets.
kernels::Groups groups_of(const Tensor& offsets, int64_t rows);

Tensor cuda_gather_rows(const Tensor& input, const Tensor& sources, const Tensor& places);
Tensor cuda_product(const Product& args);
Tensor cuda_outer_products(const Outer& args);

}  // namespace ltmatmul::ops::experts
