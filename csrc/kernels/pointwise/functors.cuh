// Each activation's value and derivative, for elements stored as T.
//
// With the math library's erf and tanh, a kernel over 16-bit elements is bound by arithmetic and
// not by memory. There, forms built on the hardware's exp2 and reciprocal take their place; their
// error is far below the rounding of the result.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <numbers>
#include <type_traits>

#include "kernels/pointwise/pointwise.h"

namespace ltmatmul::kernels {

template <typename T>
using Wide = std::conditional_t<std::is_same_v<T, double>, double, float>;

__device__ inline float fast_exp2(float x) {
  float y;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
  return y;
}

__device__ inline float fast_reciprocal(float x) {
  float y;
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
  return y;
}

template <typename T>
__device__ Wide<T> exponential(Wide<T> x) {
  if constexpr (sizeof(T) == 2) {
    return fast_exp2(x * std::numbers::log2e_v<float>);
  } else {
    return exp(x);
  }
}

template <typename T>
__device__ Wide<T> sigmoid(Wide<T> x) {
  if constexpr (sizeof(T) == 2) {
    return fast_reciprocal(1 + exponential<T>(-x));
  } else {
    return 1 / (1 + exp(-x));
  }
}

template <typename T>
__device__ Wide<T> normal_cdf(Wide<T> x) {
  if constexpr (sizeof(T) == 2) {
    // A weighted minimax fit of log2(cdf(-|x|)). The tail's relative error is 6e-6 up to 3 and
    // 8e-5 up to 6.5; from there the polynomial keeps falling, so the tail reaches exactly 0.
    const float a = fabsf(x);
    float p = -1.64180773e-06F;
    p = fmaf(p, a, 5.78857117e-05F);
    p = fmaf(p, a, -9.03054182e-04F);
    p = fmaf(p, a, 8.40917779e-03F);
    p = fmaf(p, a, -5.37808038e-02F);
    p = fmaf(p, a, -4.58619913e-01F);
    p = fmaf(p, a, -1.15119689F);
    const float tail = fast_exp2(fmaf(p, a, -1));
    return x < 0 ? tail : 1 - tail;
  } else {
    return erfc(x * (-std::numbers::sqrt2_v<Wide<T>> / 2)) / 2;
  }
}

template <typename T>
struct Identity {
  __device__ static Wide<T> value(Wide<T> x) { return x; }
  __device__ static Wide<T> backward(Wide<T> grad, Wide<T> /*x*/) { return grad; }
};

// Both comparisons are false for NaN, which therefore passes, as it does in PyTorch.
template <typename T>
struct Relu {
  __device__ static Wide<T> value(Wide<T> x) { return x <= 0 ? 0 : x; }
  __device__ static Wide<T> backward(Wide<T> grad, Wide<T> x) { return x <= 0 ? 0 : grad; }
};

template <typename T>
struct Gelu {
  using W = Wide<T>;
  static constexpr W kPeak = std::numbers::inv_sqrtpi_v<W> / std::numbers::sqrt2_v<W>;

  __device__ static W value(W x) { return x * normal_cdf<T>(x); }
  __device__ static W backward(W grad, W x) {
    return grad * (normal_cdf<T>(x) + x * kPeak * exponential<T>(x * x * W(-0.5)));
  }
};

// (1 + tanh(u)) / 2 is sigmoid(2u), which does not cancel for negative u.
template <typename T>
struct GeluTanh {
  using W = Wide<T>;
  static constexpr W kLinear = 2 * std::numbers::sqrt2_v<W> * std::numbers::inv_sqrtpi_v<W>;
  static constexpr W kCubic = kLinear * W(0.044715);

  __device__ static W gate(W x) { return sigmoid<T>(x * (kLinear + kCubic * (x * x))); }
  __device__ static W value(W x) { return x * gate(x); }
  __device__ static W backward(W grad, W x) {
    const W s = gate(x);
    return grad * (s + x * s * (1 - s) * (kLinear + 3 * kCubic * (x * x)));
  }
};

template <typename T>
struct Silu {
  using W = Wide<T>;

  __device__ static W value(W x) { return x * sigmoid<T>(x); }
  __device__ static W backward(W grad, W x) {
    const W s = sigmoid<T>(x);
    return grad * s * (1 + x * (1 - s));
  }
};

template <typename T>
struct Relu2 {
  using W = Wide<T>;

  __device__ static W value(W x) { return x <= 0 ? 0 : x * x; }
  __device__ static W backward(W grad, W x) { return x <= 0 ? 0 : grad * (2 * x); }
};

template <typename T>
struct QuickGelu {
  using W = Wide<T>;
  static constexpr W kSlope = W(1.702);

  __device__ static W value(W x) { return x * sigmoid<T>(kSlope * x); }
  __device__ static W backward(W grad, W x) { return Silu<T>::backward(grad, kSlope * x); }
};

// Calls visit.operator()<T>() with the element type.
template <typename Visitor>
cudaError_t with_type(Dtype dtype, Visitor visit) {
  switch (dtype) {
    case Dtype::kHalf:
      return visit.template operator()<__half>();
    case Dtype::kBFloat16:
      return visit.template operator()<__nv_bfloat16>();
    case Dtype::kFloat:
      return visit.template operator()<float>();
    case Dtype::kDouble:
      return visit.template operator()<double>();
  }
  return cudaErrorInvalidValue;
}

// Calls visit.operator()<Functor>() with the activation's functor, on the host or in a kernel.
#pragma nv_exec_check_disable
template <typename T, typename Visitor>
__host__ __device__ __forceinline__ auto with_activation(Activation activation, Visitor visit) {
  switch (activation) {
    case Activation::kNone:
      break;
    case Activation::kRelu:
      return visit.template operator()<Relu<T>>();
    case Activation::kGelu:
      return visit.template operator()<Gelu<T>>();
    case Activation::kGeluTanh:
      return visit.template operator()<GeluTanh<T>>();
    case Activation::kSilu:
      return visit.template operator()<Silu<T>>();
    case Activation::kRelu2:
      return visit.template operator()<Relu2<T>>();
    case Activation::kQuickGelu:
      return visit.template operator()<QuickGelu<T>>();
  }
  return visit.template operator()<Identity<T>>();
}

// Calls visit.operator()<T, Functor>() with the element type and the activation's functor.
template <typename Visitor>
cudaError_t with_functor(Dtype dtype, Activation activation, Visitor visit) {
  return with_type(dtype, [&]<typename T>() {
    return with_activation<T>(activation,
                              [&]<typename F>() { return visit.template operator()<T, F>(); });
  });
}

}  // namespace ltmatmul::kernels
