// A GEMM for a few tokens against FP8 weights, bound by reading each weight once.
//
// Weights are the 16-row operand of the tensor cores' m16n8k16 product and tokens the 8-column
// one. The order of k within a product is free as long as both operands agree, so each lane feeds
// its fragments from 16 consecutive elements, straight from global memory. A block's warps split
// k, and their sums are added in a fixed order.
#include <cuda_bf16.h>

#include <cstring>
#include <type_traits>

#include "kernels/fp8.cuh"
#include "kernels/launch.cuh"

namespace ltmatmul::kernels {
namespace {

constexpr int kWeightRows = 32;  // a block's; fewer would make the input's L2 traffic the limit
constexpr int kGroups = kWeightRows / 8;
constexpr int kStep = 64;          // of k, for the four lanes that share a row
constexpr int kSteps = 2;          // in flight together
constexpr int64_t kWindow = 2048;  // of each row, on its way to L2 ahead of the warps

// Four weights as two pairs. The way from fp16 to bf16 is too slow to keep up with memory, so for
// bf16 the bits are moved into place, which gives each value times 2^-120, and pairs are then the
// even and the odd weights.
template <typename T>
__device__ uint2 widen(unsigned word) {
  const auto bits = [](auto pair) { return *reinterpret_cast<const unsigned*>(&pair); };
  if constexpr (std::is_same_v<T, __half>) {
    return {bits(pair_from_fp8(word, false)), bits(pair_from_fp8(word >> 16U, false))};
  } else {
    const auto high_bytes = [&](unsigned signs, unsigned rest) {
      const unsigned tiny = (signs & 0x80008000U) | (rest & 0x07F007F0U);
      return bits(
          __hmul2(*reinterpret_cast<const __nv_bfloat162*>(&tiny), __float2bfloat162_rn(0x1p120F)));
    };
    return {high_bytes(word << 8U, word << 4U), high_bytes(word, word >> 4U)};
  }
}

// Four inputs, in the order of `widen`.
template <typename T>
__device__ uint2 paired(unsigned low, unsigned high) {
  if (std::is_same_v<T, __half>) return {low, high};
  return {__byte_perm(low, high, 0x5410), __byte_perm(low, high, 0x7632)};
}

// Sets the top bit of each byte that is NaN, which moving bits would turn into a number.
__device__ unsigned nan_flags(unsigned word) { return (word & 0x7F7F7F7FU) + 0x01010101U; }

// Four weights of each of two rows, times four inputs.
template <typename T>
__device__ void multiply_add(float (&sums)[4], uint2 upper, uint2 lower, uint2 inputs) {
  const unsigned a[] = {upper.x, lower.x, upper.y, lower.y};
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

// Weights bypass L1, which is left to the input.
__device__ uint4 load_weights(const uint8_t* address) {
  uint4 v;
  asm volatile("ld.global.L1::no_allocate.L2::256B.v4.u32 {%0,%1,%2,%3}, [%4];"
               : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w)
               : "l"(address)
               : "memory");
  return v;
}

struct Words {
  unsigned at[4];
};

template <typename T, int kTokenTiles>
class Warp {
 public:
  float sums[kGroups / 2][kTokenTiles][4] = {};

  // Rows and tokens past the end repeat the last one, and their sums are dropped.
  __device__ Warp(const Decode& args, int64_t first_row, int64_t first_token) : k_(args.k) {
    const int64_t group = threadIdx.x % 32 / 4;
#pragma unroll
    for (int64_t i = 0; i < kGroups; ++i) {
      const int64_t row = min(first_row + 8 * i + group, args.extent.columns - 1);
      weights_[i] = static_cast<const uint8_t*>(args.weight.data) + row * args.weight.ld;
    }
#pragma unroll
    for (int64_t i = 0; i < kTokenTiles; ++i) {
      const int64_t token = min(first_token + 8 * i + group, args.extent.rows - 1);
      inputs_[i] = static_cast<const T*>(args.input.data) + token * args.input.ld;
    }
  }

  __device__ void accumulate(int64_t start) {
    uint4 weights[kSteps][kGroups] = {};
    uint4 inputs[kSteps][kTokenTiles][2] = {};
#pragma unroll
    for (int64_t step = 0; step < kSteps; ++step) {
      const int64_t k = start + step * kStep + int64_t{threadIdx.x % 4} * 16;
      if (k >= k_) continue;
#pragma unroll
      for (int i = 0; i < kGroups; ++i) weights[step][i] = load_weights(weights_[i] + k);
#pragma unroll
      for (int i = 0; i < 2 * kTokenTiles; ++i) {
        inputs[step][i / 2][i % 2] = reinterpret_cast<const uint4*>(inputs_[i / 2] + k)[i % 2];
      }
    }
    __syncwarp();  // keeps all loads ahead of the first product
#pragma unroll
    for (int step = 0; step < kSteps; ++step) use(weights[step], inputs[step]);
  }

  // Whether a row of this lane's group held a NaN. All lanes call this.
  [[nodiscard]] __device__ bool saw_nan(int group) const {
    const unsigned lanes = __ballot_sync(~0U, (nans_[group] & 0x80808080U) != 0);
    return (lanes >> threadIdx.x % 32 / 4 * 4 & 0xFU) != 0;
  }

 private:
  __device__ void use(const uint4 (&vectors)[kGroups], const uint4 (&tokens)[kTokenTiles][2]) {
    Words weights[kGroups];
    memcpy(weights, vectors, sizeof(weights));
#pragma unroll
    for (int i = 0; i < 4 * kGroups; ++i) nans_[i / 4] |= nan_flags(weights[i / 4].at[i % 4]);
#pragma unroll
    for (int tile = 0; tile < kTokenTiles; ++tile) {
      const uint4 low = tokens[tile][0];
      const uint4 high = tokens[tile][1];
      const uint2 inputs[] = {paired<T>(low.x, low.y), paired<T>(low.z, low.w),
                              paired<T>(high.x, high.y), paired<T>(high.z, high.w)};
#pragma unroll
      for (int i = 0; i < 4 * kGroups / 2; ++i) {
        const int part = i / 2;
        const int upper = i % 2 * 2;
        multiply_add<T>(sums[i % 2][tile], widen<T>(weights[upper].at[part]),
                        widen<T>(weights[upper + 1].at[part]), inputs[part]);
      }
    }
  }

  int64_t k_;
  unsigned nans_[kGroups] = {};
  const uint8_t* weights_[kGroups];
  const T* inputs_[kTokenTiles];
};

// The copy engine keeps memory busy while the warps convert and multiply. L2 is coherent, so this
// may run before the previous kernel has finished.
__device__ void prefetch([[maybe_unused]] const Decode& args, [[maybe_unused]] int64_t first_row,
                         [[maybe_unused]] int64_t start, [[maybe_unused]] int64_t length) {
#if __CUDA_ARCH__ >= 900
  // A warp issues these one lane at a time, so the rows are dealt out to all warps.
  const unsigned index = threadIdx.x % 32 * (blockDim.x / 32) + threadIdx.x / 32;
  const int64_t row = first_row + index;
  if (index >= kWeightRows || row >= args.extent.columns || start >= args.k) return;
  const auto* address =
      static_cast<const uint8_t*>(args.weight.data) + row * args.weight.ld + start;
  const auto bytes = static_cast<unsigned>(min(length, args.k - start));
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(address), "r"(bytes));
#endif
}

template <typename T, int kTokenTiles, unsigned kWarps>
__global__ void __launch_bounds__(32 * kWarps, 16 / kWarps) decode_kernel(Decode args) {
  constexpr unsigned kTokens = 8 * kTokenTiles;
  constexpr int64_t kWarpSpan = kSteps * kStep;
  __shared__ float partial[kWarps][kTokens][kWeightRows + 4];
  // Blocks that share weights run side by side, so the later ones find them in L2.
  const auto token_blocks = static_cast<unsigned>(ceil_div(args.extent.rows, kTokens));
  const int64_t first_token = int64_t{blockIdx.x % token_blocks} * kTokens;
  const int64_t first_row = int64_t{blockIdx.x / token_blocks} * kWeightRows;
  const unsigned warp_index = threadIdx.x / 32;

  Warp<T, kTokenTiles> warp(args, first_row, first_token);
  prefetch(args, first_row, 0, kWindow);
  await_previous_kernel();
  for (int64_t k = 0; k < args.k; k += kWarps * kWarpSpan) {
    prefetch(args, first_row, k + kWindow, kWarps * kWarpSpan);
    warp.accumulate(k + warp_index * kWarpSpan);
  }

  const unsigned lane = threadIdx.x % 32;
#pragma unroll
  for (int i = 0; i < 8 * kTokenTiles; ++i) {
    const int tile = i / 8;
    const int half = i / 4 % 2;
    partial[warp_index][8 * tile + lane % 4 * 2 + i % 2][16 * half + i / 2 % 2 * 8 + lane / 4] =
        warp.saw_nan(i / 2 % 4) ? NAN : warp.sums[half][tile][i % 4];
  }
  __syncthreads();

  const int64_t row = first_row + lane;
  if (row >= args.extent.columns) return;
  const float scale = scale_at(args.scales, row, 0);
  const float bias = args.bias == nullptr ? 0 : static_cast<float>(static_cast<T*>(args.bias)[row]);
  for (unsigned i = warp_index; i < kTokens && first_token + i < args.extent.rows; i += kWarps) {
    float sum = 0;
#pragma unroll
    for (const auto& of_warp : partial) sum += of_warp[i][lane];
    static_cast<T*>(args.out.data)[(first_token + i) * args.out.ld + row] =
        static_cast<T>(sum * scale + bias);
  }
}

template <typename T, int kTokenTiles>
cudaError_t run_tiles(const Decode& args, const Queue& queue) {
  const int64_t blocks = ceil_div(args.extent.columns, kWeightRows) *
                         ceil_div(args.extent.rows, int64_t{8} * kTokenTiles);
  // A block that has its multiprocessor to itself needs more warps to hide latency.
  if (blocks <= queue.multiprocessors)
    return launch(decode_kernel<T, kTokenTiles, 16>, blocks, dim3(512), queue, args);
  return launch(decode_kernel<T, kTokenTiles, 8>, blocks, dim3(256), queue, args);
}

template <typename T>
cudaError_t run(const Decode& args, const Queue& queue) {
  return args.extent.rows <= 8 ? run_tiles<T, 1>(args, queue) : run_tiles<T, 2>(args, queue);
}

}  // namespace

cudaError_t decode(const Decode& args, const Queue& queue) {
  if (args.extent.dtype == Dtype::kHalf) return run<__half>(args, queue);
  if (args.extent.dtype == Dtype::kBFloat16) return run<__nv_bfloat16>(args, queue);
  return cudaErrorInvalidValue;
}

}  // namespace ltmatmul::kernels
