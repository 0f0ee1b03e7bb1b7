// The values that a cast works on, a chunk at a time, from the chunks of its operands.
#pragma once

#include "kernels/fp8/fp8_kernels.h"
#include "kernels/pointwise/tiling.cuh"

namespace ltmatmul::kernels {

// Operands that were not loaded are zero, and so are their values.
template <typename T, bool kAligned, Producer kProducer>
struct Operands {
  using C = Chunk<T, kAligned>;
  static constexpr bool kReadsY = kProducer >= Producer::kGate;
  static constexpr bool kReadsZ = kProducer == Producer::kGateBackward;
  static constexpr int kOutputs = kReadsZ ? 2 : 1;

  C x, y, z;

  // L2 is coherent, so this may come before the wait for the previous kernel.
  __device__ static void prefetch(const Cast& args, int64_t row, const Columns& place) {
    const auto one = [&](const Rows& rows) { prefetch_to_l2(C::address(rows, row, place)); };
    one(args.x);
    if constexpr (kReadsY) one(args.y);
    if constexpr (kReadsZ) one(args.z);
  }

  __device__ void load(const Cast& args, int64_t row, const Columns& place) {
    x.load(args.x, row, place);
    if constexpr (kReadsY) y.load(args.y, row, place);
    if constexpr (kReadsZ) z.load(args.z, row, place);
  }

  // Calls visit.operator()<F>() with the activation's functor.
  template <typename Visitor>
  __device__ static void with_functor(const Cast& args, Visitor visit) {
    with_activation<T>(kProducer == Producer::kCopy ? Activation::kNone : args.activation, visit);
  }

  // Before it is rounded to T.
  template <typename F>
  [[nodiscard]] __device__ float value(int output, int j) const {
    if constexpr (kProducer == Producer::kGate) return F::value(x[j]) * y[j];
    if constexpr (kProducer == Producer::kDerivative) return F::backward(x[j], y[j]);
    if constexpr (kReadsZ) {
      return output == 0 ? F::backward(x[j] * z[j], y[j]) : x[j] * F::value(y[j]);
    }
    return F::value(x[j]);
  }

  template <typename F>
  [[nodiscard]] __device__ C produce(int output) const {
    if constexpr (kProducer == Producer::kCopy) {
      return x;
    } else {
      float results[kChunk];
#pragma unroll
      for (int j = 0; j < kChunk; ++j) results[j] = value<F>(output, j);
      return C::rounded(results);
    }
  }
};

// Calls visit.operator()<T, kProducer>(). Only 16-bit operands have producers other than kCopy.
template <typename Visitor>
cudaError_t with_producer(const Cast& args, Visitor visit) {
  return with_type(args.extent.dtype, [&]<typename T>() {
    if constexpr (sizeof(T) == 2) {
      switch (args.producer) {
        case Producer::kCopy:
          break;
        case Producer::kActivation:
          return visit.template operator()<T, Producer::kActivation>();
        case Producer::kGate:
          return visit.template operator()<T, Producer::kGate>();
        case Producer::kDerivative:
          return visit.template operator()<T, Producer::kDerivative>();
        case Producer::kGateBackward:
          return visit.template operator()<T, Producer::kGateBackward>();
      }
    }
    if constexpr (sizeof(T) <= 4) {
      if (args.producer == Producer::kCopy) return visit.template operator()<T, Producer::kCopy>();
    }
    return cudaErrorInvalidValue;
  });
}

}  // namespace ltmatmul::kernels
