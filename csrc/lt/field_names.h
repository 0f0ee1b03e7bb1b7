// What plan files call the members of Problem and Config, in their order. It needs no CUDA header,
// so a build without CUDA reads those files too.
#pragma once

#include <array>
#include <cstddef>
#include <string>
#include <string_view>
#include <vector>

namespace ltmatmul::lt {

inline const std::vector<std::string>& problem_field_names() {
  static const std::vector<std::string> names = [] {
    std::vector<std::string> all{"device", "m", "n", "k", "batch", "op_a", "op_b"};
    for (const std::string operand : {"a", "b", "c", "d", "bias", "aux"}) {
      for (const char* field : {"_type", "_ld", "_batch_stride", "_alignment"}) {
        all.push_back(operand + field);
      }
    }
    all.insert(all.end(), {"epilogue", "compute", "scalar_type", "device_scalars", "reduction_mask",
                           "workspace_limit", "tokens", "batch_invariant", "measured_gpu",
                           "multiprocessors", "a_scale", "b_scale", "d_scale", "d_out_scale",
                           "fast_accum", "amax", "carved_out", "partitioned"});
    return all;
  }();
  return names;
}

// The last members of a Problem, which tuned choices and plan files go without.
inline constexpr size_t kUnstoredProblemFields = 2;

inline constexpr std::array<std::string_view, 9> kConfigFieldNames{
    "id", "tile", "splits", "reduction", "swizzle", "custom", "stages", "inner_shape", "cluster"};

}  // namespace ltmatmul::lt
