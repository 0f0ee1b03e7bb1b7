// A grouped product for a few rows in each group, bound by reading the chosen weights once.
//
// As in gemm/decode.cu, weights are the 16-row operand of the tensor cores and tokens the 8-column
// one, and each lane feeds its fragments from consecutive elements. An expert's rows are short, so
// here they go straight to registers, and many small blocks keep memory busy.
#include "common/fp8_types.h"
#include "kernels/experts/groups.cuh"
#include "kernels/fp8/fp8.cuh"
#include "kernels/fragments.cuh"
#include "kernels/launch.cuh"

namespace ltmatmul::kernels {
namespace {

constexpr int kBlockWarps = 4;
constexpr int kTokens = 8;
constexpr int kWarpRows = 16;
constexpr int kSpan = kScaleBlock;  // of k

// A lane's share of a span: of its two rows of the weight, and of its token.
template <typename T, typename Weight>
class Share {
 public:
  static constexpr bool kFp8 = sizeof(Weight) == 1;

  // What lies past `k`, and the row of a null token, are zeros.
  __device__ void load(const Weight* const (&rows)[2], const T* token, int start, int k) {
#pragma unroll
    for (int i = 0; i < kLoads; ++i) {
      const int at = start + (4 * i + static_cast<int>(threadIdx.x % 4)) * kElements;
#pragma unroll
      for (int row = 0; row < 2; ++row)
        weights_[i][row] =
            at < k ? __ldcg(reinterpret_cast<const uint4*>(rows[row] + at)) : uint4{};
#pragma unroll
      for (int j = 0; j < kElements / 8; ++j) {
        inputs_[i][j] =
            at < k && token != nullptr ? reinterpret_cast<const uint4*>(token + at)[j] : uint4{};
      }
    }
  }

  __device__ void multiply(float (&sums)[4]) const {
#pragma unroll
    for (int i = 0; i < kLoads; ++i) {
      const auto& [upper, lower] = weights_[i];
      const uint4& first = inputs_[i][0];
      if constexpr (kFp8) {
        const uint4& second = inputs_[i][1];
        multiply_add<T>(sums, widened(upper.x, lower.x), first.x, first.y);
        multiply_add<T>(sums, widened(upper.y, lower.y), first.z, first.w);
        multiply_add<T>(sums, widened(upper.z, lower.z), second.x, second.y);
        multiply_add<T>(sums, widened(upper.w, lower.w), second.z, second.w);
      } else {
        multiply_chunks<T>(sums, upper, lower, first);
      }
    }
  }

 private:
  static constexpr int kElements = sizeof(uint4) / sizeof(Weight);
  static constexpr int kLoads = kSpan / 4 / kElements;

  __device__ static Quad widened(unsigned upper, unsigned lower) {
    return {{widen<T>(upper), widen<T>(lower), widen<T>(upper >> 16U), widen<T>(lower >> 16U)}};
  }

  uint4 weights_[kLoads][2], inputs_[kLoads][kElements / 8];
};

// Null where there is none.
template <typename T>
__device__ const T* token_at(const StreamedProduct& args, int row, int end) {
  if (row >= end) return nullptr;
  const int source = args.sources == nullptr ? row : args.sources[row];
  if (source < 0 || source >= args.input_rows) return nullptr;
  return static_cast<const T*>(args.input) + source * args.k;
}

// The sums of 16 rows of a weight from `row` on, over every `splits`th span from `split` on.
template <typename T, typename Weight>
__device__ void multiply_rows(float (&sums)[4], const StreamedProduct& args, const Span& span,
                              int64_t row, int split, int splits) {
  constexpr bool kFp8 = Share<T, Weight>::kFp8;
  constexpr int kSpans = kFp8 ? 2 : 1;  // in flight, which makes 4 KiB a warp
  const int k = static_cast<int>(args.k);
  const int line = static_cast<int>(threadIdx.x % 32 / 4);
  const T* token = token_at<T>(args, span.start + span.tile * kTokens + line, span.end);
  // Rows past the end repeat the last one, and their sums are dropped.
  const int64_t numbers[] = {min(row + line, args.n - 1), min(row + line + 8, args.n - 1)};
  const Weight* matrix =
      static_cast<const Weight*>(args.weight) + (span.group - args.groups.first) * args.n * args.k;
  const Weight* const rows[] = {matrix + numbers[0] * k, matrix + numbers[1] * k};

  const int stride = splits * kSpan;
  for (int first = split * kSpan; first < k; first += kSpans * stride) {
    Share<T, Weight> shares[kSpans];
    float scales[kSpans][2];
#pragma unroll
    for (int i = 0; i < kSpans; ++i) {
      const int start = first + i * stride;
      shares[i].load(rows, token, start, k);
#pragma unroll
      for (int j = 0; kFp8 && j < 2; ++j)
        scales[i][j] = start < k ? scale_at(args.scales, span.group, numbers[j], start) : 0;
    }
#pragma unroll
    for (int i = 0; i < kSpans; ++i) {
      float of_span[4] = {};
      shares[i].multiply(of_span);
#pragma unroll
      for (int j = 0; j < 4; ++j) sums[j] += kFp8 ? scales[i][j / 2] * of_span[j] : of_span[j];
    }
  }
}

// `splits` neighbouring warps share their rows, and divide k.
template <typename T, typename Weight>
__global__ void __launch_bounds__(32 * kBlockWarps, 4)
    streamed_product_kernel(StreamedProduct args, int splits, unsigned across) {
  __shared__ float partial[kBlockWarps][kTokens][kWarpRows + 1];
  const int warp = static_cast<int>(threadIdx.x / 32);
  const unsigned lane = threadIdx.x % 32;
  const int columns = kBlockWarps / splits * kWarpRows;
  const int64_t first_column = int64_t{blockIdx.x % across} * columns;
  await_previous_kernel();
  const Span span = find_tile<kTokens>(args.groups, static_cast<int>(blockIdx.x / across));
  if (span.group < 0) return;

  const bool tail = span.group == args.groups.count;
  float sums[4] = {};
  if (!tail) {
    multiply_rows<T, Weight>(sums, args, span, first_column + int64_t{warp / splits} * kWarpRows,
                             warp % splits, splits);
  }
#pragma unroll
  for (int i = 0; i < 4; ++i) partial[warp][lane % 4 * 2 + i % 2][lane / 4 + i / 2 * 8] = sums[i];
  __syncthreads();

  for (int i = static_cast<int>(threadIdx.x); i < kTokens * columns; i += 32 * kBlockWarps) {
    const int token = i / columns;
    const int own = i % columns;
    const int64_t row = span.start + span.tile * kTokens + token;
    const int64_t column = first_column + own;
    if (row >= span.end || column >= args.n) continue;
    float sum = 0;
    for (int split = 0; split < splits; ++split)
      sum += partial[own / kWarpRows * splits + split][token][own % kWarpRows];
    if (args.bias != nullptr && !tail)
      sum += static_cast<float>(static_cast<const T*>(args.bias)[span.group * args.n + column]);
    static_cast<T*>(args.out)[row * args.n + column] = static_cast<T>(sum);
  }
}

template <typename T>
cudaError_t run(const StreamedProduct& args, const Queue& queue) {
  const bool fp8 = args.scales.data != nullptr;
  // A warp should have a few rounds of loads, over which its start is spread.
  const int64_t row_bytes = args.k * (fp8 ? 1 : 2);
  const int splits = (row_bytes >= 1024 ? 2 : 1) * (row_bytes >= 4096 ? 2 : 1);
  const auto across =
      static_cast<unsigned>(ceil_div(args.n, int64_t{kBlockWarps / splits} * kWarpRows));
  return launch(fp8 ? streamed_product_kernel<T, uint8_t> : streamed_product_kernel<T, T>,
                most_tiles(args.groups, kTokens) * across, dim3(32 * kBlockWarps), queue, args,
                splits, across);
}

}  // namespace

cudaError_t streamed_product(const StreamedProduct& args, const Queue& queue) {
  if (args.dtype == Dtype::kHalf) return run<__half>(args, queue);
  if (args.dtype == Dtype::kBFloat16) return run<__nv_bfloat16>(args, queue);
  return cudaErrorInvalidValue;
}

}  // namespace ltmatmul::kernels
