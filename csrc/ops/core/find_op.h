#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

#include <string>

namespace ltmatmul::ops {

// The dispatcher's handle of one of our ops. The lookup is slow, so callers keep it in a static.
template <typename Signature>
auto find_op(const std::string& name) {
  return c10::Dispatcher::singleton()
      .findSchemaOrThrow(("torch_ltmatmul::" + name).c_str(), "")
      .typed<Signature>();
}

}  // namespace ltmatmul::ops
