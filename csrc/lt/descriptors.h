// A problem in the form that cuBLASLt reads. Descriptors live in the caller's memory, so they need
// no heap and cannot leak.
#pragma once

#include <cublasLt.h>

#include <cstddef>

#include "lt/problem.h"

namespace ltmatmul::lt {

// What changes from one call of a problem to the next.
struct Pointers {
  const void* alpha = nullptr;
  const void* beta = nullptr;
  const void* a = nullptr;
  const void* b = nullptr;
  const void* c = nullptr;
  void* d = nullptr;
  void* bias = nullptr;
  void* aux = nullptr;
  void* workspace = nullptr;
  const void* a_scale = nullptr;
  const void* b_scale = nullptr;
  const void* d_scale = nullptr;
  void* d_out_scale = nullptr;
  void* amax = nullptr;
};

struct Layouts {
  explicit Layouts(const Problem& problem);

  // The library takes non-const handles even where it only reads.
  mutable cublasLtMatrixLayoutOpaque_t a{}, b{}, c{}, d{};
};

class Operation {
 public:
  Operation(const Problem& problem, const Pointers& pointers);

  // For questions to the library, which reads addresses only for their presence and alignment.
  explicit Operation(const Problem& problem);

  cublasLtMatmulDesc_t handle() { return &opaque_; }

 private:
  template <typename T>
  void set(cublasLtMatmulDescAttributes_t attribute, T value);
  void set_epilogue(const Pointers& pointers);
  void set_scales(const Pointers& pointers);

  const Problem& problem_;
  cublasLtMatmulDescOpaque_t opaque_{};
};

}  // namespace ltmatmul::lt
