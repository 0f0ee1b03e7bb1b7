#include "lt/plan.h"

#include "lt/contexts.h"
#include "lt/error.h"

namespace ltmatmul::lt {

void Plan::launch(const Pointers& pointers, cudaStream_t stream) const {
  Operation operation(problem_, pointers);
  // Without c the output stands in for it, unless it is FP8 or FP4 and so has another layout. Then
  // a beta on the device, which the library cannot see to be zero, still needs some other address.
  const void* stand_in = pointers.d;
  if (element_bytes(problem_.d.type) == 1) {
    stand_in = problem_.device_scalars != 0 ? pointers.a : nullptr;
  }
  require(cublasLtMatmul(handle_for(problem_.device), operation.handle(), pointers.alpha,
                         pointers.a, &layouts_.a, pointers.b, &layouts_.b, pointers.beta,
                         problem_.c.present() ? pointers.c : stand_in, &layouts_.c, pointers.d,
                         &layouts_.d, &algorithm_.opaque, pointers.workspace,
                         algorithm_.workspace_bytes, stream),
          "cublasLtMatmul", &problem_);
}

}  // namespace ltmatmul::lt
