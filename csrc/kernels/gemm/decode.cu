// A GEMM for a few tokens against FP8 weights, bound by reading each weight once.
//
// Weights are the 16-row operand of the tensor cores' m16n8k16 product and tokens the 8-column
// one. The order of k within a product is free as long as both operands agree, so each lane feeds
// its fragments from 16 consecutive elements. A block's warps split k, and their sums are added in
// a fixed order. Each warp streams its weights through a ring of its own in shared memory, so that
// memory stays busy while it converts and multiplies.
#include <cuda_bf16.h>
#include <cuda_pipeline_primitives.h>

#include "kernels/fp8/fp8.cuh"
#include "kernels/fragments.cuh"
#include "kernels/gemm/decode.h"
#include "kernels/launch.cuh"

namespace ltmatmul::kernels {
namespace {

constexpr int kWeightRows = 32;  // a block's; fewer would make the input's L2 traffic the limit
constexpr int kGroups = kWeightRows / 8;
constexpr int64_t kSpan = 128;  // of k, for one warp and stage: a whole cache line of each row
constexpr int kStages = 2;      // a third takes the L1 that the input needs, and is slower

static_assert(kSpan == kScaleBlock && kScaleBlock % kWeightRows == 0, "a span has one block scale");

// Eight vectors a row. In odd rows the two halves change places, which avoids bank conflicts.
using Stage = uint4[kWeightRows][8];
constexpr size_t kSharedBytes = sizeof(Stage) * kStages * kWarps;

// Four weights of each of two rows, times four inputs.
template <typename T>
__device__ void widen_and_multiply(float (&sums)[4], unsigned upper, unsigned lower, uint2 inputs) {
  const Quad weights{
      {widen<T>(upper), widen<T>(lower), widen<T>(upper >> 16U), widen<T>(lower >> 16U)}};
  multiply_add<T>(sums, weights, inputs.x, inputs.y);
}

template <typename T, int kTokenTiles, bool kBlockScales>
class Warp {
 public:
  struct Inputs {
    uint4 at[2][kTokenTiles][2];  // for each half of the span
    float scale;                  // of the span's weights, if they have block scales
  };
  using Sums = float[kTokenTiles][4];  // of 16 rows

  Sums sums[kGroups / 2] = {};

  // Rows and tokens past the end repeat the last one, and their sums are dropped.
  __device__ Warp(const Decode& args, int64_t first_row, int64_t first_token)
      : k_(args.k),
        lane_(threadIdx.x % 32),
        scales_(&scale_at(args.scales, first_row, 0)),
        scale_stride_(args.scales.block_stride) {
    ld_ = args.weight.ld;
    weights_ = static_cast<const uint8_t*>(args.weight.data) + first_row * ld_;
    last_row_ =
        static_cast<unsigned>(min(args.extent.columns - first_row, int64_t{kWeightRows}) - 1);
#pragma unroll
    for (int64_t i = 0; i < kTokenTiles; ++i) {
      const int64_t token = min(first_token + 8 * i + lane_ / 4, args.extent.rows - 1);
      inputs_[i] = static_cast<const T*>(args.input.data) + token * args.input.ld;
    }
  }

  // L2 is coherent, so this may run before the previous kernel has finished.
  __device__ void prefetch(int64_t start) const {
    const int64_t k = start + int64_t{lane_ % 8} * 16;
    if (k >= k_ || lane_ % 2 != 0) return;
#pragma unroll
    for (int i = 0; i < kWeightRows / 4; ++i) prefetch_to_l2(weights_at(i, k));
  }

  __device__ void start_copy(Stage& stage, int64_t start) const {
    const int64_t k = start + int64_t{lane_ % 8} * 16;
#pragma unroll
    for (unsigned i = 0; i < kWeightRows / 4; ++i) {
      const unsigned row = 4 * i + lane_ / 8;
      uint4* target = &stage[row][lane_ % 8 ^ row % 2 * 4];
      if (k < k_) {
        __pipeline_memcpy_async(target, weights_at(i, k), sizeof(uint4));
      } else {
        *target = {};
      }
    }
    __pipeline_commit();
  }

  [[nodiscard]] __device__ Inputs load_inputs(int64_t start) const {
    Inputs inputs{};
#pragma unroll
    for (int i = 0; i < 4 * kTokenTiles; ++i) {
      const int half = i / 2 % 2;
      const int64_t k = start + int64_t{4 * half + lane_ % 4} * 16;
      if (k < k_)
        inputs.at[half][i / 4][i % 2] = reinterpret_cast<const uint4*>(inputs_[i / 4] + k)[i % 2];
    }
    if (kBlockScales && start < k_) inputs.scale = scales_[start / kSpan * scale_stride_];
    return inputs;
  }

  __device__ void accumulate(const Stage& stage, const Inputs& inputs) {
#pragma unroll
    for (unsigned rows = 0; rows < kGroups / 2; ++rows) {
      Sums of_span = {};
      multiply(kBlockScales ? of_span : sums[rows], &stage[16 * rows + lane_ / 4], inputs);
#pragma unroll
      for (int i = 0; kBlockScales && i < 4 * kTokenTiles; ++i)
        sums[rows][i / 4][i % 4] += inputs.scale * of_span[i / 4][i % 4];
    }
  }

 private:
  [[nodiscard]] __device__ const uint8_t* weights_at(unsigned copy, int64_t k) const {
    return weights_ + min(4 * copy + lane_ / 8, last_row_) * ld_ + k;
  }

  // `rows` starts at the lane's upper row. Its lower one is eight further.
  __device__ void multiply(Sums& target, const uint4 (*rows)[8], const Inputs& inputs) const {
#pragma unroll
    for (unsigned half = 0; half < 2; ++half) {
      const unsigned place = (4 * half + lane_ % 4) ^ lane_ / 4 % 2 * 4;
      const uint4 upper = rows[0][place];
      const uint4 lower = rows[8][place];
#pragma unroll
      for (int tile = 0; tile < kTokenTiles; ++tile) {
        const auto& [first, second] = inputs.at[half][tile];
        widen_and_multiply<T>(target[tile], upper.x, lower.x, {first.x, first.y});
        widen_and_multiply<T>(target[tile], upper.y, lower.y, {first.z, first.w});
        widen_and_multiply<T>(target[tile], upper.z, lower.z, {second.x, second.y});
        widen_and_multiply<T>(target[tile], upper.w, lower.w, {second.z, second.w});
      }
    }
  }

  int64_t k_;
  unsigned lane_;
  const float* scales_;
  int64_t scale_stride_;
  const uint8_t* weights_;
  int64_t ld_;
  unsigned last_row_;
  const T* inputs_[kTokenTiles];
};

template <typename Warp>
__device__ void stream_weights(Warp& warp, Stage* ring, int64_t k_end) {
  constexpr int64_t kStride = kWarps * kSpan;
  const int64_t first = threadIdx.x / 32 * kSpan;
#pragma unroll
  for (int64_t i = 0; i < kStages - 1; ++i) warp.prefetch(first + i * kStride);
  await_previous_kernel();

  auto inputs = warp.load_inputs(first);
#pragma unroll
  for (int64_t i = 0; i < kStages - 1; ++i) warp.start_copy(ring[i], first + i * kStride);
  unsigned stage = 0;
  for (int64_t k = first; k < k_end; k += kStride, stage = (stage + 1) % kStages) {
    const auto next_inputs = warp.load_inputs(k + kStride);
    warp.start_copy(ring[(stage + kStages - 1) % kStages], k + (kStages - 1) * kStride);
    __pipeline_wait_prior(kStages - 1);
    __syncwarp();
    warp.accumulate(ring[stage], inputs);
    __syncwarp();
    inputs = next_inputs;
  }
}

template <typename T, int kTokenTiles, bool kBlockScales>
__global__ void __launch_bounds__(kThreads, 2) decode_kernel(Decode args) {
  constexpr unsigned kTokens = 8 * kTokenTiles;
  extern __shared__ uint4 shared[];
  // Blocks that share weights run side by side, so the later ones find them in L2.
  const auto token_blocks = static_cast<unsigned>(ceil_div(args.extent.rows, kTokens));
  const int64_t first_token = int64_t{blockIdx.x % token_blocks} * kTokens;
  const int64_t first_row = int64_t{blockIdx.x / token_blocks} * kWeightRows;
  const unsigned warp_index = threadIdx.x / 32;
  const unsigned lane = threadIdx.x % 32;

  Warp<T, kTokenTiles, kBlockScales> warp(args, first_row, first_token);
  stream_weights(warp, reinterpret_cast<Stage*>(shared) + size_t{warp_index} * kStages, args.k);
  // These are on their way while the warps meet.
  const int64_t row = min(first_row + lane, args.extent.columns - 1);
  const float scale = kBlockScales ? 1 : scale_at(args.scales, row, 0);
  const float bias = args.bias == nullptr ? 0 : static_cast<float>(static_cast<T*>(args.bias)[row]);
  __syncthreads();

  auto* partial = reinterpret_cast<float (*)[kTokens][kWeightRows + 4]>(shared);
#pragma unroll
  for (int i = 0; i < 8 * kTokenTiles; ++i) {
    const int tile = i / 8;
    const int half = i / 4 % 2;
    partial[warp_index][8 * tile + lane % 4 * 2 + i % 2][16 * half + i / 2 % 2 * 8 + lane / 4] =
        warp.sums[half][tile][i % 4];
  }
  __syncthreads();

  if (first_row + lane >= args.extent.columns) return;
  for (unsigned i = warp_index; i < kTokens && first_token + i < args.extent.rows; i += kWarps) {
    float sum = 0;
#pragma unroll
    for (int of_warp = 0; of_warp < kWarps; ++of_warp) sum += partial[of_warp][i][lane];
    static_cast<T*>(args.out.data)[(first_token + i) * args.out.ld + row] =
        static_cast<T>(sum * scale + bias);
  }
}

template <typename T, bool kBlockScales>
cudaError_t run(const Decode& args, const Queue& queue) {
  const bool few = args.extent.rows <= 8;
  const auto kernel = few ? decode_kernel<T, 1, kBlockScales> : decode_kernel<T, 2, kBlockScales>;
  const int64_t blocks =
      ceil_div(args.extent.columns, kWeightRows) * ceil_div(args.extent.rows, few ? 8 : 16);
  const cudaError_t status =
      cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, kSharedBytes);
  return status != cudaSuccess ? status
                               : launch<kSharedBytes>(kernel, blocks, dim3(kThreads), queue, args);
}

template <typename T>
cudaError_t run(const Decode& args, const Queue& queue) {
  return args.has_block_scales() ? run<T, true>(args, queue) : run<T, false>(args, queue);
}

}  // namespace

cudaError_t decode(const Decode& args, const Queue& queue) {
  if (args.extent.dtype == Dtype::kHalf) return run<__half>(args, queue);
  if (args.extent.dtype == Dtype::kBFloat16) return run<__nv_bfloat16>(args, queue);
  return cudaErrorInvalidValue;
}

}  // namespace ltmatmul::kernels
