// Grouped products for whatever the faster kernels do not serve. Each element is summed along k in
// order, so its bits depend on no other row.
#include "kernels/experts/groups.cuh"
#include "kernels/launch.cuh"
#include "kernels/pointwise/functors.cuh"

namespace ltmatmul::kernels {
namespace {

constexpr int kSide = 64;  // of a tile
constexpr int kDepth = 16;
constexpr int kThreadsAcross = 16;
constexpr int kOwn = kSide / kThreadsAcross;  // a thread's rows, and its columns

// A tile's part of an operand, as lines that run along k.
template <typename T>
struct Lines {
  const T* data;
  int64_t count, line_stride, k_stride;

  __device__ void load(Wide<T> (&target)[kDepth][kSide + 1], int64_t start, int64_t depth) const {
    for (int i = static_cast<int>(threadIdx.x); i < kSide * kDepth; i += kThreads) {
      const int line = k_stride == 1 ? i / kDepth : i % kSide;
      const int k = k_stride == 1 ? i % kDepth : i / kSide;
      const bool inside = line < count && start + k < depth;
      target[k][line] =
          inside ? static_cast<Wide<T>>(data[line * line_stride + (start + k) * k_stride]) : 0;
    }
  }
};

template <typename T>
__device__ void multiply_tile(const Lines<T>& a, const Lines<T>& b, int64_t depth, const T* bias,
                              T* out, int64_t ld) {
  __shared__ Wide<T> of_a[kDepth][kSide + 1];
  __shared__ Wide<T> of_b[kDepth][kSide + 1];
  const auto row_of = [](int i) {
    return i / kOwn * kThreadsAcross + threadIdx.x / kThreadsAcross;
  };
  const auto column_of = [](int i) {
    return i % kOwn * kThreadsAcross + threadIdx.x % kThreadsAcross;
  };
  Wide<T> sums[kOwn * kOwn] = {};
  for (int64_t start = 0; start < depth; start += kDepth) {
    a.load(of_a, start, depth);
    b.load(of_b, start, depth);
    __syncthreads();
#pragma unroll 4
    for (int k = 0; k < kDepth; ++k) {
#pragma unroll
      for (int i = 0; i < kOwn * kOwn; ++i) sums[i] += of_a[k][row_of(i)] * of_b[k][column_of(i)];
    }
    __syncthreads();
  }
#pragma unroll
  for (int i = 0; i < kOwn * kOwn; ++i) {
    if (row_of(i) >= a.count || column_of(i) >= b.count) continue;
    if (bias != nullptr) sums[i] += static_cast<Wide<T>>(bias[column_of(i)]);
    out[row_of(i) * ld + column_of(i)] = static_cast<T>(sums[i]);
  }
}

template <typename T>
__global__ void __launch_bounds__(kThreads) tiled_product_kernel(GroupedProduct args) {
  const int64_t n = args.n;
  const int64_t k = args.k;
  const int64_t across = ceil_div(n, kSide);
  await_previous_kernel();
  const Span span = find_tile<kSide>(args.groups, static_cast<int>(blockIdx.x / across));
  if (span.group < 0) return;
  const bool tail = span.group == args.groups.count;
  const int64_t row = span.start + span.tile * kSide;
  const int64_t column = blockIdx.x % across * kSide;
  const T* weight = static_cast<const T*>(args.weight) + (span.group - args.groups.first) * n * k;
  const T* bias = static_cast<const T*>(args.bias);
  multiply_tile<T>({static_cast<const T*>(args.input) + row * k, span.end - row, k, 1},
                   args.transposed ? Lines<T>{weight + column, n - column, 1, n}
                                   : Lines<T>{weight + column * k, n - column, k, 1},
                   tail ? 0 : k, tail || bias == nullptr ? nullptr : bias + span.group * n + column,
                   static_cast<T*>(args.out) + row * n + column, n);
}

template <typename T>
__global__ void __launch_bounds__(kThreads) tiled_outer_products_kernel(OuterProducts args) {
  const int64_t n = args.n;
  const int64_t k = args.k;
  const int64_t across = ceil_div(k, kSide);
  const int64_t down = ceil_div(n, kSide);
  await_previous_kernel();
  const Span span = span_of(args.groups, static_cast<int>(blockIdx.x / across / down));
  const int64_t row = blockIdx.x / across % down * kSide;
  const int64_t column = blockIdx.x % across * kSide;
  multiply_tile<T>({static_cast<const T*>(args.left) + span.start * n + row, n - row, 1, n},
                   {static_cast<const T*>(args.right) + span.start * k + column, k - column, 1, k},
                   span.end - span.start, nullptr,
                   static_cast<T*>(args.out) + (span.group * n + row) * k + column, k);
}

}  // namespace

cudaError_t tiled_product(const GroupedProduct& args, const Queue& queue) {
  return with_type(args.dtype, [&]<typename T>() {
    return launch(tiled_product_kernel<T>, most_tiles(args.groups, kSide) * ceil_div(args.n, kSide),
                  dim3(kThreads), queue, args);
  });
}

cudaError_t tiled_product(const OuterProducts& args, const Queue& queue) {
  return with_type(args.dtype, [&]<typename T>() {
    return launch(tiled_outer_products_kernel<T>,
                  args.groups.count * ceil_div(args.n, kSide) * ceil_div(args.k, kSide),
                  dim3(kThreads), queue, args);
  });
}

}  // namespace ltmatmul::kernels
