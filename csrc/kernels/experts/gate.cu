// An expert's gate, forward and backward. The activation and the layout are chosen at run time.
#include "kernels/experts/chunks.cuh"
#include "kernels/experts/experts.h"

namespace ltmatmul::kernels {
namespace {

// The first layer's outputs for a chunk of hidden units. The comparisons let NaN pass.
template <typename T, bool kAligned>
class Units {
 public:
  using W = Wide<T>;
  static constexpr int kUnrolled = kAligned ? kChunk : 1;  // the other forms stay short

  W gate[kChunk], up[kChunk];

  __device__ Units(const GateRows& args, int64_t row, const Columns& place)
      : layout_(args.gate.layout),
        limit_(static_cast<W>(args.gate.limit)),
        offset_(static_cast<W>(args.gate.up_offset)),
        first_(place),
        second_{args.extent.columns + place.column, place.width} {
    if (layout_ == GateLayout::kInterleaved) {
      first_ = columns_from(2 * place.column, 2 * args.extent.columns);
      second_ = columns_from(2 * place.column + kChunk, 2 * args.extent.columns);
    }
    Chunk<T, kAligned> first;
    Chunk<T, kAligned> second{};
    first.load(args.pre, row, first_);
    if (layout_ != GateLayout::kNone) second.load(args.pre, row, second_);
    if (layout_ == GateLayout::kInterleaved) {
#pragma unroll
      for (int i = 0; i < kChunk; ++i) {
        gate[i] = (i < 4 ? first : second)[2 * i % kChunk];
        up[i] = (i < 4 ? first : second)[2 * i % kChunk + 1];
      }
    } else {
#pragma unroll
      for (int i = 0; i < kChunk; ++i) {
        gate[i] = first[i];
        up[i] = layout_ == GateLayout::kNone ? 1 : second[i];
      }
    }
  }

  [[nodiscard]] __device__ bool is_cut(W value) const { return value > limit_; }
  [[nodiscard]] __device__ W argument(int i) const { return is_cut(gate[i]) ? limit_ : gate[i]; }
  [[nodiscard]] __device__ W factor(int i) const {
    return (is_cut(fabs(up[i])) ? copysign(limit_, up[i]) : up[i]) + offset_;
  }

  // Writes `gate` and `up` in the first layer's layout.
  __device__ void store(const Rows& target, int64_t row) const {
    if (layout_ != GateLayout::kInterleaved) {
      Chunk<T, kAligned>::store(gate, target, row, first_);
      if (layout_ == GateLayout::kHalves) Chunk<T, kAligned>::store(up, target, row, second_);
      return;
    }
    W mixed[2][kChunk];
#pragma unroll
    for (int i = 0; i < 2 * kChunk; ++i)
      mixed[i / kChunk][i % kChunk] = (i % 2 == 0 ? gate : up)[i / 2];
    Chunk<T, kAligned>::store(mixed[0], target, row, first_);
    Chunk<T, kAligned>::store(mixed[1], target, row, second_);
  }

 private:
  GateLayout layout_;
  W limit_, offset_;
  Columns first_, second_;
};

template <typename T, bool kAligned>
__global__ void __launch_bounds__(kThreads) expert_gate_kernel(GateRows args, Tiling tiling) {
  const Place place(args.extent, tiling);
  await_previous_kernel();
  if (place.first_row >= place.end_row) return;
  const Units<T, kAligned> units(args, place.first_row, place);
  Wide<T> hidden[kChunk];
  with_activation<T>(args.gate.activation, [&]<typename F>() {
#pragma unroll(Units<T, kAligned>::kUnrolled)
    for (int i = 0; i < kChunk; ++i) hidden[i] = F::value(units.argument(i)) * units.factor(i);
  });
  Chunk<T, kAligned>::store(hidden, args.hidden, place.first_row, place);
}

// A warp has a row, whose factor's gradient is a sum along it.
template <typename T, bool kAligned>
__global__ void __launch_bounds__(kThreads) expert_gate_backward_kernel(GateRows args) {
  using W = Wide<T>;
  const int64_t row = int64_t{blockIdx.x} * kWarps + threadIdx.x / 32;
  const unsigned lane = threadIdx.x % 32;
  await_previous_kernel();
  if (row >= args.extent.rows) return;

  const W factor = static_cast<const W*>(args.factors)[row];
  W sum = 0;
  for (int64_t column = int64_t{lane} * kChunk; column < args.extent.columns;
       column += 32 * kChunk) {
    const Columns place = columns_from(column, args.extent.columns);
    Chunk<T, kAligned> grad;
    grad.load(args.grad, row, place);
    Units<T, kAligned> units(args, row, place);
    W hidden[kChunk];
    with_activation<T>(args.gate.activation, [&]<typename F>() {
#pragma unroll(Units<T, kAligned>::kUnrolled)
      for (int i = 0; i < kChunk; ++i) {
        const W x = units.argument(i);
        const W up = units.factor(i);
        const W activated = F::value(x);
        const W weighted = factor * grad[i];
        sum += grad[i] * (activated * up);
        hidden[i] = factor * (activated * up);
        units.gate[i] = units.is_cut(units.gate[i]) ? 0 : F::backward(weighted * up, x);
        units.up[i] = units.is_cut(fabs(units.up[i])) ? 0 : weighted * activated;
      }
    });
    units.store(args.grad_pre, row);
    if (args.hidden.data != nullptr) Chunk<T, kAligned>::store(hidden, args.hidden, row, place);
  }
#pragma unroll
  for (int distance = 16; distance > 0; distance /= 2) sum += __shfl_xor_sync(~0U, sum, distance);
  if (lane == 0) static_cast<W*>(args.grad_factors)[row] = sum;
}

}  // namespace

cudaError_t expert_gate(const GateRows& args, const Queue& queue) {
  return with_chunks(args.extent, {args.pre, args.hidden}, [&]<typename T, bool kAligned>() {
    const Tiling tiling(args.extent, 32, 1);
    return launch(expert_gate_kernel<T, kAligned>, tiling.blocks(), tiling.threads, queue, args,
                  tiling);
  });
}

cudaError_t expert_gate_backward(const GateRows& args, const Queue& queue) {
  const std::initializer_list<Rows> operands{args.pre, args.hidden, args.grad, args.grad_pre};
  return with_chunks(args.extent, operands, [&]<typename T, bool kAligned>() {
    return launch(expert_gate_backward_kernel<T, kAligned>, ceil_div(args.extent.rows, kWarps),
                  dim3(kThreads), queue, args);
  });
}

}  // namespace ltmatmul::kernels
