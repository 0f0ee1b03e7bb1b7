// Our ops in PyTorch's dispatcher. Names with an underscore are private to the package. Ops call
// one another through the functions in `call`, so that tracing and fake tensors see them.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>
#include <torch/library.h>

#include <string>

namespace ltmatmul::ops {

inline void define(torch::Library& m, const char* schema) {
  m.def(schema, {at::Tag::pt2_compliant_tag});
}

// The handle of the op whose signature `kFunction` has. The slow lookup is made once.
template <auto* kFunction>
const auto& op_like(const char* name) {
  static const auto handle =
      c10::Dispatcher::singleton()
          .findSchemaOrThrow((std::string("torch_ltmatmul::") + name).c_str(), "")
          .typed<std::remove_pointer_t<decltype(kFunction)>>();
  return handle;
}

// Registers `impl(m)` for the calls that no kernel of ours serves: on other back ends, on nested
// tensors, and under torch.func or the older vmap.
#define LTMATMUL_IMPL_COMPOSED(m, impl)                                                  \
  TORCH_LIBRARY_IMPL(torch_ltmatmul, CompositeExplicitAutograd, m) { impl; }             \
  TORCH_LIBRARY_IMPL(torch_ltmatmul, CompositeImplicitAutogradNestedTensor, m) { impl; } \
  TORCH_LIBRARY_IMPL(torch_ltmatmul, FuncTorchDynamicLayerFrontMode, m) { impl; }        \
  TORCH_LIBRARY_IMPL(torch_ltmatmul, Batched, m) { impl; }

}  // namespace ltmatmul::ops
