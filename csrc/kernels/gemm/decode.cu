// A GEMM for a few tokens against FP8 weights, bound by reading each weight once.
//
// Weights are the 16-row operand of the tensor cores' m16n8k16 product and tokens the 8-column
// one. The order of k within a product is free as long as both operands agree, so each lane feeds
// its fragments from 16 consecutive elements. A block's warps split k, and their sums are added in
// a fixed order. Each warp streams its weights through a ring of its own in shared memory, so that
// memory stays busy while it converts and multiplies.
#include <cuda_bf16.h>
#include <cuda_pipeline_primitives.h>

#include <cstring>
#include <type_traits>

#include "kernels/fp8/fp8.cuh"
#include "kernels/gemm/decode.h"
#include "kernels/launch.cuh"

namespace ltmatmul::kernels {
namespace {

constexpr int kWarps = kThreads / 32;
constexpr int kWeightRows = 32;  // a block's; fewer would make the input's L2 traffic the limit
constexpr int kGroups = kWeightRows / 8;
constexpr int64_t kSpan = 128;  // of k, for one warp and stage: a whole cache line of each row
constexpr int kStages = 2;      // a third takes the L1 that the input needs, and is slower

// Eight vectors a row. In odd rows the two halves change places, which avoids bank conflicts.
using Stage = uint4[kWeightRows][8];
constexpr size_t kSharedBytes = sizeof(Stage) * kStages * kWarps;

template <typename T>
__device__ unsigned widen(unsigned two_bytes) {
  const __half2 pair = pair_from_fp8(two_bytes, false);
  if constexpr (std::is_same_v<T, __half>) return *reinterpret_cast<const unsigned*>(&pair);
  const float2 wide = __half22float2(pair);
  return __byte_perm(__float_as_uint(wide.x), __float_as_uint(wide.y), 0x7632);
}

// Four weights of each of two rows, times four inputs.
template <typename T>
__device__ void multiply_add(float (&sums)[4], unsigned upper, unsigned lower, uint2 inputs) {
  const unsigned a[] = {widen<T>(upper), widen<T>(lower), widen<T>(upper >> 16U),
                        widen<T>(lower >> 16U)};
  if constexpr (std::is_same_v<T, __half>) {
    asm("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 "
        "{%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
        : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(inputs.x), "r"(inputs.y));
  } else {
    asm("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 "
        "{%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
        : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(inputs.x), "r"(inputs.y));
  }
}

struct Words {
  unsigned at[4];
};

template <typename T, int kTokenTiles>
class Warp {
 public:
  struct Inputs {
    uint4 at[2][kTokenTiles][2];  // for each half of the span
  };

  float sums[kGroups / 2][kTokenTiles][4] = {};

  // Rows and tokens past the end repeat the last one, and their sums are dropped.
  __device__ Warp(const Decode& args, int64_t first_row, int64_t first_token)
      : k_(args.k), lane_(threadIdx.x % 32) {
#pragma unroll
    for (int64_t i = 0; i < kWeightRows / 4; ++i) {
      const int64_t row = min(first_row + 4 * i + lane_ / 8, args.extent.columns - 1);
      weights_[i] = static_cast<const uint8_t*>(args.weight.data) + row * args.weight.ld;
    }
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
    for (int i = 0; i < kWeightRows / 4; ++i)
      asm volatile("prefetch.global.L2 [%0];" ::"l"(weights_[i] + k));
  }

  __device__ void start_copy(Stage& stage, int64_t start) const {
    const int64_t k = start + int64_t{lane_ % 8} * 16;
#pragma unroll
    for (unsigned i = 0; i < kWeightRows / 4; ++i) {
      const unsigned row = 4 * i + lane_ / 8;
      uint4* target = &stage[row][lane_ % 8 ^ row % 2 * 4];
      if (k < k_) {
        __pipeline_memcpy_async(target, weights_[i] + k, sizeof(uint4));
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
    return inputs;
  }

  __device__ void accumulate(const Stage& stage, const Inputs& inputs) {
#pragma unroll
    for (unsigned half = 0; half < 2; ++half) {
      Words weights[kGroups];
#pragma unroll
      for (unsigned i = 0; i < kGroups; ++i) {
        const unsigned row = 8 * i + lane_ / 4;
        const uint4 vector = stage[row][(4 * half + lane_ % 4) ^ row % 2 * 4];
        memcpy(&weights[i], &vector, sizeof(vector));
      }
#pragma unroll
      for (int tile = 0; tile < kTokenTiles; ++tile) multiply(weights, inputs.at[half][tile], tile);
    }
  }

 private:
  __device__ void multiply(const Words (&weights)[kGroups], const uint4 (&tokens)[2], int tile) {
    const uint2 inputs[] = {{tokens[0].x, tokens[0].y},
                            {tokens[0].z, tokens[0].w},
                            {tokens[1].x, tokens[1].y},
                            {tokens[1].z, tokens[1].w}};
#pragma unroll
    for (int i = 0; i < 4 * kGroups / 2; ++i) {
      const int part = i / 2;
      const int upper = i % 2 * 2;
      multiply_add<T>(sums[i % 2][tile], weights[upper].at[part], weights[upper + 1].at[part],
                      inputs[part]);
    }
  }

  int64_t k_;
  unsigned lane_;
  const uint8_t* weights_[kWeightRows / 4];
  const T* inputs_[kTokenTiles];
};

template <typename T, int kTokenTiles>
__device__ void stream_weights(Warp<T, kTokenTiles>& warp, Stage* ring, int64_t k_end) {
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

template <typename T, int kTokenTiles>
__global__ void __launch_bounds__(kThreads, 2) decode_kernel(Decode args) {
  constexpr unsigned kTokens = 8 * kTokenTiles;
  extern __shared__ uint4 shared[];
  // Blocks that share weights run side by side, so the later ones find them in L2.
  const auto token_blocks = static_cast<unsigned>(ceil_div(args.extent.rows, kTokens));
  const int64_t first_token = int64_t{blockIdx.x % token_blocks} * kTokens;
  const int64_t first_row = int64_t{blockIdx.x / token_blocks} * kWeightRows;
  const unsigned warp_index = threadIdx.x / 32;
  const unsigned lane = threadIdx.x % 32;

  Warp<T, kTokenTiles> warp(args, first_row, first_token);
  stream_weights(warp, reinterpret_cast<Stage*>(shared) + size_t{warp_index} * kStages, args.k);
  // These are on their way while the warps meet.
  const int64_t row = min(first_row + lane, args.extent.columns - 1);
  const float scale = scale_at(args.scales, row, 0);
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

template <typename T>
cudaError_t run(const Decode& args, const Queue& queue) {
  const bool few = args.extent.rows <= 8;
  const auto kernel = few ? decode_kernel<T, 1> : decode_kernel<T, 2>;
  const int64_t blocks =
      ceil_div(args.extent.columns, kWeightRows) * ceil_div(args.extent.rows, few ? 8 : 16);
  const cudaError_t status =
      cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, kSharedBytes);
  return status != cudaSuccess ? status
                               : launch<kSharedBytes>(kernel, blocks, dim3(kThreads), queue, args);
}

}  // namespace

cudaError_t decode(const Decode& args, const Queue& queue) {
  if (args.extent.dtype == Dtype::kHalf) return run<__half>(args, queue);
  if (args.extent.dtype == Dtype::kBFloat16) return run<__nv_bfloat16>(args, queue);
  return cudaErrorInvalidValue;
}

}  // namespace ltmatmul::kernels
