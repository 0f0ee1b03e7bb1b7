// The schemas of the norm and the rotary embedding, their meaning in plain ATen, and their shapes.
#include <ATen/ExpandUtils.h>
#include <ATen/TensorOperators.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/empty_permuted.h>
#include <ATen/ops/stack.h>

#include <algorithm>
#include <numeric>

#include "ops/core/checks.h"
#include "ops/core/dispatch.h"
#include "ops/norm/norm.h"

namespace ltmatmul::ops {
namespace {

void check_floating(const char* name, const Tensor& tensor) {
  TORCH_CHECK(
      is_served(tensor.scalar_type()) && tensor.dim() >= 1, name,
      " must be bfloat16, float16, float32 or float64 with at least one dimension, but got ",
      describe(tensor));
}

Tensor inverse_rms(const Tensor& x, double eps) { return ((x * x).mean(-1, true) + eps).rsqrt(); }

Tensor gained(const Tensor& x, const MaybeTensor& weight, double offset) {
  if (!or_undefined(weight).defined()) return x;
  const Tensor gain = or_undefined(weight).to(x.scalar_type());
  return x * (offset == 0 ? gain : gain + offset);
}

// Each pair (a, b) as (-b, a).
Tensor turned(const Tensor& x, bool interleaved) {
  const c10::SymInt width = x.sym_size(-1);
  if (interleaved) {
    const Tensor pairs =
        at::stack({-x.slice_symint(-1, 1, width, 2), x.slice_symint(-1, 0, width, 2)}, -1);
    return pairs.reshape_symint(x.sym_sizes());
  }
  const c10::SymInt half = width / 2;
  return at::cat({-x.slice_symint(-1, half, width), x.slice_symint(-1, 0, half)}, -1);
}

// `rotate(x, cos, sin)` on the first features, in the type that is computed in.
template <typename Rotate>
Tensor with_rotated(const Tensor& input, const Tensor& cos, const Tensor& sin, Rotate rotate) {
  check_rotary(input, cos, sin);
  // CPU autocast refuses to concatenate the 16-bit type that it does not cast to.
  const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
  const ScalarType wide = computed_in(input);
  const c10::SymInt width = cos.sym_size(-1);
  const bool whole = TORCH_GUARD_OR_FALSE(width.sym_eq(input.sym_size(-1)));
  const Tensor x = whole ? input : input.slice_symint(-1, 0, width);
  Tensor out = rotate(x.to(wide), cos.to(wide), sin.to(wide)).to(input.scalar_type());
  if (whole) return out;
  return at::cat({out, input.slice_symint(-1, width, input.sym_size(-1))}, -1);
}

Tensor rms_norm(const Tensor& input, const MaybeTensor& weight, double eps, double offset) {
  return laid_out(composed::rms_norm(input, weight, eps, offset), memory_order(input));
}

TensorPair rms_norm_backward(const Tensor& grad, const Tensor& input, const MaybeTensor& weight,
                             double eps, double offset, bool input_grad, bool weight_grad) {
  const auto [grad_input, grad_weight] =
      composed::rms_norm_backward(grad, input, weight, eps, offset, input_grad, weight_grad);
  return {input_grad ? laid_out(grad_input, memory_order(input)) : Tensor(), grad_weight};
}

Tensor rotary(const Tensor& input, const Tensor& cos, const Tensor& sin, bool interleaved) {
  return laid_out(composed::rotary(input, cos, sin, interleaved), memory_order(input));
}

Tensor rotary_backward(const Tensor& grad, const Tensor& cos, const Tensor& sin, bool interleaved,
                       at::IntArrayRef order) {
  check_order(grad, order);
  return laid_out(composed::rotary_backward(grad, cos, sin, interleaved), order);
}

Tensor empty_in_order(const Tensor& like, at::IntArrayRef order) {
  return at::empty_permuted_symint(like.sym_sizes(), order, like.options());
}

Tensor meta_rms_norm(const Tensor& input, const MaybeTensor& weight, double eps,
                     double /*offset*/) {
  check_rms_norm(input, or_undefined(weight), eps);
  return empty_in_order(input, memory_order(input));
}

TensorPair meta_rms_norm_backward(const Tensor& /*grad*/, const Tensor& input,
                                  const MaybeTensor& weight, double /*eps*/, double /*offset*/,
                                  bool input_grad, bool weight_grad) {
  return {input_grad ? empty_in_order(input, memory_order(input)) : Tensor(),
          weight_grad && weight ? empty_rows(*weight, weight->sym_size(0)) : Tensor()};
}

Tensor meta_rotary(const Tensor& input, const Tensor& cos, const Tensor& sin,
                   bool /*interleaved*/) {
  check_rotary(input, cos, sin);
  return empty_in_order(input, memory_order(input));
}

Tensor meta_rotary_backward(const Tensor& grad, const Tensor& /*cos*/, const Tensor& /*sin*/,
                            bool /*interleaved*/, at::IntArrayRef order) {
  return empty_in_order(grad, order);
}

}  // namespace

at::DimVector memory_order(const Tensor& tensor) {
  const c10::SymIntArrayRef sizes = tensor.sym_sizes();
  const c10::SymIntArrayRef strides = tensor.sym_strides();
  at::DimVector order(sizes.size());
  std::iota(order.begin(), order.end(), 0);
  at::DimVector places;  // of the dimensions that are sorted so far
  for (int64_t dim = 0; dim + 1 < tensor.dim(); ++dim) {
    if (TORCH_GUARD_OR_FALSE(sizes[dim].sym_eq(1)) ||
        TORCH_GUARD_OR_FALSE(strides[dim].sym_eq(0))) {
      continue;
    }
    places.push_back(dim);
    for (size_t i = places.size() - 1; i > 0; --i) {
      int64_t& outer = order[places[i - 1]];
      if (!TORCH_GUARD_OR_FALSE(strides[outer].sym_lt(strides[dim]))) break;
      std::swap(outer, order[places[i]]);
    }
  }
  return order;
}

Tensor laid_out(const Tensor& tensor, at::IntArrayRef order) {
  if (std::ranges::is_sorted(order)) return tensor.contiguous();
  at::DimVector inverse(order);
  for (size_t i = 0; i < order.size(); ++i) inverse[order[i]] = static_cast<int64_t>(i);
  return tensor.permute(order).contiguous().permute(inverse);
}

void check_rms_norm(const Tensor& input, const Tensor& weight, double eps) {
  check_floating("input", input);
  TORCH_CHECK(eps >= 0, "eps must not be negative, but got ", eps);
  if (!weight.defined()) return;
  check_floating("weight", weight);
  TORCH_CHECK(weight.dim() == 1 && weight.sym_size(0) == input.sym_size(-1),
              "input [..., K] and weight [K] do not match: got ", describe(input), " and ",
              describe(weight));
  check_same_device("weight", weight, "input", input);
}

void check_rotary(const Tensor& input, const Tensor& cos, const Tensor& sin) {
  check_floating("input", input);
  check_floating("cos", cos);
  check_floating("sin", sin);
  const c10::SymInt width = cos.sym_size(-1);
  TORCH_CHECK(sin.sym_size(-1) == width, "cos and sin must have one last size, but got ",
              describe(cos), " and ", describe(sin));
  TORCH_CHECK(width % 2 == 0 && width <= input.sym_size(-1),
              "the last size of cos must be even, and at most the input's, but got ", describe(cos),
              " and ", describe(input));
  const at::SymDimVector sizes = with_last_size(input, width);
  check_broadcasts("cos", cos, sizes);
  check_broadcasts("sin", sin, sizes);
  check_same_device("cos", cos, "input", input);
  check_same_device("sin", sin, "input", input);
}

void check_order(const Tensor& tensor, at::IntArrayRef order) {
  at::DimVector dims(tensor.dim());
  std::iota(dims.begin(), dims.end(), 0);
  TORCH_CHECK(
      !dims.empty() && std::ranges::is_permutation(order, dims) && order.back() == dims.back(),
      "order must name each dimension of ", describe(tensor),
      " once, and end with the last, but got ", order);
}

namespace composed {

Tensor rms_norm(const Tensor& input, const MaybeTensor& weight, double eps, double offset) {
  check_rms_norm(input, or_undefined(weight), eps);
  const Tensor x = input.to(computed_in(input));
  return gained(x * inverse_rms(x, eps), weight, offset).to(input.scalar_type());
}

TensorPair rms_norm_backward(const Tensor& grad, const Tensor& input, const MaybeTensor& weight,
                             double eps, double offset, bool input_grad, bool weight_grad) {
  const Tensor x = input.to(computed_in(input));
  const Tensor incoming = grad.to(x.scalar_type());
  const Tensor scale = inverse_rms(x, eps);
  const Tensor normed = x * scale;
  Tensor grad_input;
  Tensor grad_weight;
  if (input_grad) {
    const Tensor h = gained(incoming, weight, offset);
    grad_input = (scale * (h - normed * (h * normed).mean(-1, true))).to(input.scalar_type());
  }
  if (weight_grad && weight) {
    grad_weight = as_rows(incoming * normed).sum(0).to(weight->scalar_type());
  }
  return {grad_input, grad_weight};
}

Tensor rotary(const Tensor& input, const Tensor& cos, const Tensor& sin, bool interleaved) {
  return with_rotated(input, cos, sin, [&](const Tensor& x, const Tensor& c, const Tensor& s) {
    return x * c + turned(x, interleaved) * s;
  });
}

Tensor rotary_backward(const Tensor& grad, const Tensor& cos, const Tensor& sin, bool interleaved) {
  return with_rotated(grad, cos, sin, [&](const Tensor& g, const Tensor& c, const Tensor& s) {
    return g * c - turned(g * s, interleaved);
  });
}

}  // namespace composed

namespace call {

Tensor rms_norm(const Tensor& input, const MaybeTensor& weight, double eps, double offset) {
  return op_like<rms_norm>("lt_rms_norm").call(input, weight, eps, offset);
}

TensorPair rms_norm_backward(const Tensor& grad, const Tensor& input, const MaybeTensor& weight,
                             double eps, double offset, bool input_grad, bool weight_grad) {
  return op_like<rms_norm_backward>("_rms_norm_backward")
      .call(grad, input, weight, eps, offset, input_grad, weight_grad);
}

Tensor rotary(const Tensor& input, const Tensor& cos, const Tensor& sin, bool interleaved) {
  return op_like<rotary>("lt_rotary").call(input, cos, sin, interleaved);
}

Tensor rotary_backward(const Tensor& grad, const Tensor& cos, const Tensor& sin, bool interleaved,
                       at::IntArrayRef order) {
  return op_like<rotary_backward>("_rotary_backward").call(grad, cos, sin, interleaved, order);
}

}  // namespace call

TORCH_LIBRARY_FRAGMENT(torch_ltmatmul, m) {
  define(m,
         "lt_rms_norm(Tensor input, Tensor? weight=None, float eps=1e-06, float offset=0.0) "
         "-> Tensor");
  define(m,
         "_rms_norm_backward(Tensor grad, Tensor input, Tensor? weight, float eps, float offset, "
         "bool input_grad, bool weight_grad) -> (Tensor grad_input, Tensor grad_weight)");
  define(m, "lt_rotary(Tensor input, Tensor cos, Tensor sin, bool interleaved=False) -> Tensor");
  define(m,
         "_rotary_backward(Tensor grad, Tensor cos, Tensor sin, bool interleaved, int[] order) "
         "-> Tensor");
}

TORCH_LIBRARY_IMPL(torch_ltmatmul, CPU, m) {
  m.impl("lt_rms_norm", rms_norm);
  m.impl("_rms_norm_backward", rms_norm_backward);
  m.impl("lt_rotary", rotary);
  m.impl("_rotary_backward", rotary_backward);
}

TORCH_LIBRARY_IMPL(torch_ltmatmul, Meta, m) {
  m.impl("lt_rms_norm", meta_rms_norm);
  m.impl("_rms_norm_backward", meta_rms_norm_backward);
  m.impl("lt_rotary", meta_rotary);
  m.impl("_rotary_backward", meta_rotary_backward);
}

LTMATMUL_IMPL_COMPOSED(
    m, m.impl("lt_rms_norm", composed::rms_norm).impl("lt_rotary", composed::rotary))

}  // namespace ltmatmul::ops
