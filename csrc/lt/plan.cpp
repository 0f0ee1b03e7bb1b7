#include "lt/plan.h"

#include "lt/error.h"
#include "lt/library.h"

namespace ltmatmul::lt {

void Plan::launch(const Pointers& pointers, cudaStream_t stream) const {
  Operation operation(problem_, pointers);
  require(cublasLtMatmul(handle_for(problem_.device), operation.handle(), pointers.alpha,
                         pointers.a, &layouts_.a, pointers.b, &layouts_.b, pointers.beta,
                         problem_.c.present() ? pointers.c : pointers.d, &layouts_.c, pointers.d,
                         &layouts_.d, &algorithm_.opaque, pointers.workspace,
                         algorithm_.workspace_bytes, stream),
          "cublasLtMatmul", &problem_);
}

}  // namespace ltmatmul::lt
