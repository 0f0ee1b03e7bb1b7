// A problem is everything that selects a cuBLASLt algorithm, and no pointer. It is the cache key.
// Sizes here are cuBLAS's column-major ones: D[m, n] = op(A)[m, k] op(B)[k, n].
#pragma once

#include <cublasLt.h>

#include <array>
#include <cstddef>
#include <cstdint>
#include <string>
#include <type_traits>
#include <vector>

#include "lt/epilogue.h"
#include "lt/field_names.h"

namespace ltmatmul::lt {

inline constexpr int64_t kAbsent = -1;

struct Operand {
  int64_t type = kAbsent;  // cudaDataType_t
  int64_t ld = 0;
  int64_t batch_stride = 0;
  int64_t alignment = 0;  // see alignment_class

  [[nodiscard]] bool present() const { return type != kAbsent; }
  bool operator==(const Operand&) const = default;
};

// Which size counts tokens, and so changes from call to call.
enum class Tokens : int64_t { kNeither, kN, kK };

// Every member has 64 bits, so a problem hashes and serialises as a row of integers.
// field_names.h names them.
struct Problem {
  int64_t device = 0;
  int64_t m = 0, n = 0, k = 0, batch = 1;
  int64_t op_a = CUBLAS_OP_N, op_b = CUBLAS_OP_N;
  Operand a, b, c, d;  // without c, beta is zero
  Operand bias, aux;   // a ReLU mask counts ld and batch_stride in bits
  Epilogue epilogue = Epilogue::kNone;
  int64_t compute = CUBLAS_COMPUTE_32F;
  int64_t scalar_type = CUDA_R_32F;  // of alpha and beta
  int64_t device_scalars = 0;
  int64_t reduction_mask = CUBLASLT_REDUCTION_SCHEME_MASK;
  int64_t workspace_limit = 0;
  Tokens tokens = Tokens::kNeither;
  int64_t batch_invariant = 0;
  int64_t measured_gpu = 0;     // whether what was measured on Hopper applies
  int64_t multiprocessors = 0;  // that the GEMM is planned for
  // For FP8: one more than the cublasLtMatmulMatrixScale_t of each scale, or 0 without it.
  int64_t a_scale = 0, b_scale = 0, d_scale = 0, d_out_scale = 0;
  int64_t fast_accum = 0;
  int64_t amax = 0;
  // Why `multiprocessors` is less than the GPU has. Plan files do not store these.
  int64_t carved_out = 0;   // how many of its context's it leaves to other kernels
  int64_t partitioned = 0;  // whether that context has only a part of the GPU

  bool operator==(const Problem&) const = default;
};
static_assert(std::has_unique_object_representations_v<Problem>);

using ProblemFields = std::array<int64_t, sizeof(Problem) / sizeof(int64_t)>;

struct ProblemHash {
  size_t operator()(const Problem& problem) const noexcept;
};

std::string to_string(const Problem& problem);

// Plans for a context that has `owned` of the GPU's multiprocessors, while `carve_out` of the GPU's
// are to stay free.
void share_gpu(Problem& problem, int64_t gpu, int64_t owned, int64_t carve_out);

int64_t element_bytes(int64_t type);

// The library needs a layout for c even without one: the output's, but never FP8 or FP4.
Operand c_of(const Problem& problem);

// The alignment that a problem records for an address: 1, 2, 4, 8, 16 or 256 bytes. No kernel
// distinguishes 32 to 128 from 16, and recording them would only split the cache.
int64_t alignment_class(uintptr_t address);

}  // namespace ltmatmul::lt
