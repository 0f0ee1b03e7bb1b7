#include "ops/gemm/hopper.h"

#include <ATen/Context.h>

#include <algorithm>

#include "kernels/gemm/hopper/gated.h"
#include "kernels/pointwise/pointwise.h"
#include "lt/error.h"
#include "ops/gemm/records.h"

namespace ltmatmul::ops {
namespace {

namespace hopper = kernels::hopper;

constexpr int64_t kElementBytes = 2;
constexpr int64_t kAlignedElements = 8;

// The tensor as rows that the kernel can read where they are, or absent rows.
kernels::Rows rows_in_place(const Tensor& tensor) {
  if (!tensor.defined() || tensor.dim() == 0 || tensor.numel() == 0) return {};
  const int64_t columns = tensor.size(-1);
  const bool dense = tensor.is_contiguous();
  if (!dense && (tensor.dim() != 2 || tensor.stride(1) != 1 || tensor.stride(0) < columns))
    return {};
  const kernels::Rows rows{const_cast<void*>(tensor.const_data_ptr()),
                           dense ? columns : tensor.stride(0)};
  const bool aligned = (columns | rows.ld) % kAlignedElements == 0 &&
                       reinterpret_cast<uintptr_t>(rows.data) % 16 == 0;
  const bool fits = std::max(rows.ld, tensor.numel() / columns) <= hopper::kLargestSize;
  return aligned && fits ? rows : kernels::Rows{};
}

// Whether the kernel can read the first tensor, and those of the others that are defined.
bool can_read(const Context& context, const Tensor& first,
              std::initializer_list<const Tensor*> others) {
  const auto readable = [&](const Tensor* tensor) {
    return !tensor->defined() ||
           (tensor->scalar_type() == first.scalar_type() && tensor->device() == first.device() &&
            rows_in_place(*tensor).data != nullptr);
  };
  return hopper::is_available(context.queue()) && is_16_bit(first.scalar_type()) &&
         readable(&first) && std::ranges::all_of(others, readable);
}

bool is_in_place(const Matrix& matrix) {
  return !matrix.column_major && matrix.rows > 0 && matrix.columns > 0 &&
         (matrix.columns | matrix.ld) % kAlignedElements == 0 && matrix.address() % 16 == 0 &&
         std::max(matrix.rows, matrix.ld) <= hopper::kLargestSize;
}

struct Halves {
  kernels::Rows gate, up;
};

// In a packed tensor, the second half starts `offset` elements after the first.
Halves halves_of(const Tensor& gate, const Tensor& up, bool packed, int64_t offset,
                 bool gate_first) {
  const kernels::Rows first = rows_in_place(gate);
  if (!packed || first.data == nullptr) return {first, rows_in_place(up)};
  const kernels::Rows second{static_cast<std::byte*>(first.data) + offset * kElementBytes,
                             first.ld};
  return gate_first ? Halves{first, second} : Halves{second, first};
}

Tensor empty_with_width(const Context& context, const Tensor& like, int64_t width) {
  at::DimVector sizes(like.sizes());
  sizes.back() = width;
  return context.empty(sizes, like.scalar_type());
}

}  // namespace

kernels::Queue carved_queue(const Context& context) {
  kernels::Queue queue = context.queue();
  const int carved = at::globalContext()._SMCarveout_EXPERIMENTAL().value_or(0);
  queue.multiprocessors = std::clamp(queue.multiprocessors - carved, 1, queue.multiprocessors);
  return queue;
}

bool was_launched(cudaError_t status, const char* kernel) {
  if (status == cudaErrorInvalidClusterSize || status == cudaErrorLaunchOutOfResources) {
    cudaGetLastError();
    return false;
  }
  lt::require(status, kernel);
  return true;
}

bool can_fuse_gate(const Context& context, const GatedLayers& layers) {
  const auto& [input, gate, up, tail, gate_first] = layers;
  const int64_t multiple = kAlignedElements * (up.weight.defined() ? 1 : 2);
  return gate.weight.size(0) % multiple == 0 &&
         can_read(context, input,
                  {&gate.weight, &up.weight, &or_undefined(gate.bias), &or_undefined(up.bias)});
}

bool can_fuse_gate(const Context& context, const GatedGradient& gradient) {
  const auto& [grad, down_weight, gate, up, tail, gate_first] = gradient;
  if (down_weight.dim() != 2 || !can_read(context, grad, {&down_weight, &gate, &up})) return false;
  at::DimVector sizes(grad.sizes());
  sizes.back() = down_weight.size(1) * (up.defined() ? 1 : 2);
  return grad.size(-1) == down_weight.size(0) && gate.sizes().equals(sizes) &&
         (!up.defined() || up.sizes().equals(sizes));
}

std::optional<Results> run_fused_gate(const Context& context, const GatedLayers& layers) {
  const auto& [input, gate, up, tail, gate_first] = layers;
  const bool packed = !up.weight.defined();
  const bool keeps = tail.keep != Keep::kNothing;
  const int64_t width = gate.weight.size(0) / (packed ? 2 : 1);
  Results results{empty_with_width(context, input, width)};
  if (keeps) results[1] = empty_with_width(context, input, gate.weight.size(0));
  if (keeps && !packed) results[2] = empty_with_width(context, input, width);

  const Halves weights =
      halves_of(gate.weight, up.weight, packed, width * gate.weight.stride(0), gate_first);
  const Halves biases =
      halves_of(or_undefined(gate.bias), or_undefined(up.bias), packed, width, gate_first);
  const Halves kept = halves_of(results[1], results[2], packed, width, gate_first);
  const hopper::GatedForward args{.extent = matrix_of(results[0]).extent(),
                                  .k = input.size(-1),
                                  .activation = tail.activation,
                                  .input = rows_in_place(input),
                                  .gate_weight = weights.gate,
                                  .up_weight = weights.up,
                                  .gate_bias = biases.gate.data,
                                  .up_bias = biases.up.data,
                                  .hidden = rows_in_place(results[0]),
                                  .gate = kept.gate,
                                  .up = kept.up};
  if (!was_launched(hopper::gated_forward(args, carved_queue(context)), "the gated GEMM"))
    return std::nullopt;
  if (is_recording()) {
    constexpr std::array kEpilogues{"gate", "gate_bias", "gate_aux", "gate_aux_bias"};
    record({"forward", args.extent.rows, args.k, 2 * width, input.scalar_type(), Route::kFusedGate,
            false, kEpilogues.at((keeps ? 2 : 0) + (tail.bias ? 1 : 0))});
  }
  return results;
}

std::optional<Results> run_fused_gate(const Context& context, const GatedGradient& gradient) {
  const auto& [grad, down_weight, gate, up, tail, gate_first] = gradient;
  const bool packed = !up.defined();
  const int64_t width = down_weight.size(1);
  Results results{context.empty(gate.sizes(), gate.scalar_type())};
  if (!packed) results[1] = context.empty(gate.sizes(), gate.scalar_type());

  const Halves kept = halves_of(gate, up, packed, width, gate_first);
  const Halves grads = halves_of(results[0], results[1], packed, width, gate_first);
  kernels::Extent extent = matrix_of(results[0]).extent();
  extent.columns = width;
  const hopper::GatedBackward args{.extent = extent,
                                   .k = grad.size(-1),
                                   .activation = tail.activation,
                                   .grad = rows_in_place(grad),
                                   .down_weight = rows_in_place(down_weight),
                                   .gate = kept.gate,
                                   .up = kept.up,
                                   .grad_gate = grads.gate,
                                   .grad_up = grads.up};
  if (!was_launched(hopper::gated_backward(args, carved_queue(context)), "the gated GEMM"))
    return std::nullopt;
  if (is_recording()) {
    record({"grad_hidden", extent.rows, args.k, width, grad.scalar_type(), Route::kFusedGate, false,
            "dgate"});
  }
  return results;
}

bool can_fuse_activation(const Context& context, const Gemm& gemm, const Tail& tail) {
  const ScalarType dtype = gemm.a.dtype();
  const auto readable = [&](const Matrix& matrix) {
    return !matrix || (matrix.dtype() == dtype && is_in_place(matrix));
  };
  return is_16_bit(dtype) && !tail.residual && hopper::is_available(context.queue()) &&
         readable(gemm.a) && readable(tail.derivative ? gemm.b : gemm.b.t()) &&
         readable(gemm.out) && readable(gemm.vector) && readable(gemm.aux);
}

std::optional<Results> run_fused_activation(const Context& context, const Gemm& gemm,
                                            Activation activation) {
  const hopper::GatedForward args{.extent = gemm.out.extent(),
                                  .k = gemm.k(),
                                  .activation = activation,
                                  .input = gemm.a.as_rows(),
                                  .gate_weight = gemm.b.t().as_rows(),
                                  .gate_bias = gemm.vector.data(),
                                  .hidden = gemm.out.as_rows(),
                                  .gate = gemm.aux.as_rows()};
  if (!was_launched(hopper::gated_forward(args, carved_queue(context)), "the activating GEMM"))
    return std::nullopt;
  if (is_recording()) {
    constexpr std::array kEpilogues{"act", "act_bias", "act_aux", "act_aux_bias"};
    record({"forward", gemm.m(), gemm.k(), gemm.n(), gemm.a.dtype(), Route::kFusedGate, false,
            kEpilogues.at((gemm.aux ? 2 : 0) + (gemm.vector ? 1 : 0))});
  }
  return Results{gemm.out.owner, gemm.aux.owner};
}

std::optional<Results> run_fused_derivative(const Context& context, const Gemm& gemm,
                                            Activation activation, std::optional<ScalarType> sums) {
  const kernels::Extent extent = gemm.out.extent();
  const int64_t slabs = hopper::slabs_of(extent.rows);
  const c10::DataPtr partials =
      sums ? context.scratch(slabs * extent.columns * sizeof(float)) : c10::DataPtr();
  const hopper::GatedBackward args{.extent = extent,
                                   .k = gemm.k(),
                                   .activation = activation,
                                   .grad = gemm.a.as_rows(),
                                   .down_weight = gemm.b.as_rows(),
                                   .gate = gemm.aux.as_rows(),
                                   .grad_gate = gemm.out.as_rows(),
                                   .partial_sums = static_cast<float*>(partials.get())};
  if (!was_launched(hopper::gated_backward(args, carved_queue(context)), "the activating GEMM"))
    return std::nullopt;
  Results results{gemm.out.owner};
  if (sums) {
    results[1] = context.empty({extent.columns}, *sums);
    lt::require(kernels::sum_slabs({.extent = {slabs, extent.columns, extent.dtype},
                                    .partials = partials.get(),
                                    .sums = results[1].mutable_data_ptr(),
                                    .wide_sums = *sums != gemm.a.dtype()},
                                   context.queue()),
                "the column-sum kernel");
  }
  if (is_recording()) {
    record({"grad_hidden", gemm.m(), gemm.k(), gemm.n(), gemm.a.dtype(), Route::kFusedGate, false,
            sums ? "dact_bgrad" : "dact"});
  }
  return results;
}

}  // namespace ltmatmul::ops
