// The cuBLASLt back end. The swap from row-major terms to the library's column-major ones happens
// here and nowhere else.
#pragma once

#include "lt/plan.h"
#include "ops/gemm/gemm.h"

namespace ltmatmul::ops {

// The epilogue that does all of the tail, if the library has one.
std::optional<lt::Epilogue> epilogue_for(const Tail& tail);

// Whether PyTorch's switches let a GEMM of this dtype use tensor cores at less than full precision.
bool uses_tf32(ScalarType dtype);

// The compute type, the reductions and the multiprocessors follow PyTorch's switches.
lt::Problem problem_of(const Context& context, const Gemm& gemm);

// Without a workspace, one is taken from the caching allocator.
void launch(const Context& context, const lt::Plan& plan, const Gemm& gemm, const Label& label,
            void* workspace = nullptr);

}  // namespace ltmatmul::ops
