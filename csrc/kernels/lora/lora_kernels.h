// The kernels around low-rank adapters.
#pragma once

#include <cstddef>

#include "common/activation.h"
#include "kernels/kernels.h"

namespace ltmatmul::kernels {

// As common/lora.h describes it. Without a seed, all is kept.
struct DropoutMask {
  const int64_t* seed = nullptr;
  int64_t offset = 0;
  int64_t threshold = 0;
};

// out = input * mask + addend
struct Dropout {
  Extent extent;
  DropoutMask mask;
  Rows input, addend, out;
};
cudaError_t dropout(const Dropout& args, const Queue& queue);

// out = alpha * the sum of `count` float32 matrices, which are dense and follow one another.
struct PartSum {
  const float* parts = nullptr;
  int64_t count = 1;
  Extent extent;  // with the output's dtype, which is not double
  float alpha = 1;
  Rows out;
};

// One launch for several. With one part each, it is a cast.
inline constexpr int kMostPartSums = 6;
struct PartSums {
  PartSum at[kMostPartSums];  // NOLINT(modernize-avoid-c-arrays): it goes to the kernel
  int size = 0;
};
cudaError_t sum_parts(const PartSums& sums, const Queue& queue);

// An adapter's side that faces the hidden layer: b of the gate and up layers, and a of the last.
struct HiddenAdapter {
  int rank = 0;  // 0 if there is none
  const void* factor = nullptr;
  int64_t column_stride = 0, rank_stride = 0;  // of the factor, and of each part of its gradient
  Rows low;                                    // [rows, rank]; low @ factor is added

  // Parts of sums in float32. Over the columns, one [rows, rank] for each of hidden_tiles. Over the
  // rows, one for each of `slabs`, at a stride.
  float* low_parts = nullptr;
  float* factor_parts = nullptr;
  int64_t slab_stride = 0;
};

// A block's hidden layer, in one pass with all of the adapters' products that touch it. With g and
// u for gate and up plus their adapters' outputs, and h = activation(g) * u:
//
//   forward    out = h, and last.low_parts from mask * h
//   backward   grad gains the last adapter's output, masked. Then out and out_up are the gradients
//              of g and u, from which come both kinds of parts of their adapters, and
//              last.factor_parts come from mask * h
//
// The operands have 16 bits and rows of whole, aligned vectors, and their sizes fit an int32.
// Without `up`, u is 1.
struct AdaptedHidden {
  Extent extent;
  Activation activation = Activation::kNone;
  Rows gate, up;
  Rows grad;  // makes it the backward
  Rows out, out_up;
  HiddenAdapter of_gate, of_up, of_last;
  DropoutMask mask;
  int64_t slabs = 1;  // from hidden_slabs
};
cudaError_t adapted_hidden(const AdaptedHidden& args, const Queue& queue);

int64_t hidden_tiles(const Extent& extent);

// These two read the extent, the ranks and whether there is a gradient.
int64_t hidden_slabs(const AdaptedHidden& args, const Queue& queue);
size_t hidden_shared_bytes(const AdaptedHidden& args);

}  // namespace ltmatmul::kernels
