// The tensor cores' m16n8k16 product, and the instructions that make its operands. A register
// holds a lane's share of an 8x8 matrix: in row lane / 4, the two columns from lane % 4 * 2 on.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <cstdint>
#include <type_traits>

namespace ltmatmul::kernels {

__device__ inline uint32_t shared_address(const void* pointer) {
  return static_cast<uint32_t>(__cvta_generic_to_shared(pointer));
}

// Two neighbouring 16-bit elements in a register.
template <typename T>
__device__ uint32_t pack(float low, float high) {
  uint32_t pair;
  if constexpr (std::is_same_v<T, __half>) {
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  } else {
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  }
  return pair;
}

template <typename T>
__device__ float2 unpack(uint32_t pair) {
  if constexpr (std::is_same_v<T, __half>) {
    return __half22float2(*reinterpret_cast<const __half2*>(&pair));
  } else {
    return {__uint_as_float(pair << 16U), __uint_as_float(pair & 0xFFFF0000U)};
  }
}

// Four 8x8 matrices. As a 16x16 operand they are top left, bottom left, top right, bottom right.
struct Quad {
  unsigned at[4];
};

// sums += a @ b, where b's upper and lower halves are each held transposed.
template <typename T>
__device__ void multiply_add(float (&sums)[4], const Quad& a, unsigned upper, unsigned lower) {
  if constexpr (std::is_same_v<T, __half>) {
    asm("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 "
        "{%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
        : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
        : "r"(a.at[0]), "r"(a.at[1]), "r"(a.at[2]), "r"(a.at[3]), "r"(upper), "r"(lower));
  } else {
    asm("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 "
        "{%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
        : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
        : "r"(a.at[0]), "r"(a.at[1]), "r"(a.at[2]), "r"(a.at[3]), "r"(upper), "r"(lower));
  }
}

// The same for 32 of k, of which a lane holds eight consecutive elements: of a's rows lane / 4 and
// lane / 4 + 8, and of b's column lane / 4. The order of k is free as long as a and b agree.
template <typename T>
__device__ void multiply_chunks(float (&sums)[4], const uint4& upper, const uint4& lower,
                                const uint4& column) {
  multiply_add<T>(sums, Quad{{upper.x, lower.x, upper.y, lower.y}}, column.x, column.y);
  multiply_add<T>(sums, Quad{{upper.z, lower.z, upper.w, lower.w}}, column.z, column.w);
}

// Each lane names row lane % 8 of matrix lane / 8, in shared memory.
template <bool kTransposed>
__device__ Quad load_quad(uint32_t address) {
  Quad quad;  // NOLINT(misc-const-correctness)
  if constexpr (kTransposed) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0,%1,%2,%3}, [%4];"
                 : "=r"(quad.at[0]), "=r"(quad.at[1]), "=r"(quad.at[2]), "=r"(quad.at[3])
                 : "r"(address)
                 : "memory");
  } else {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0,%1,%2,%3}, [%4];"
                 : "=r"(quad.at[0]), "=r"(quad.at[1]), "=r"(quad.at[2]), "=r"(quad.at[3])
                 : "r"(address)
                 : "memory");
  }
  return quad;
}

// The reverse of an untransposed load. It needs Hopper.
__device__ inline void store_quad(uint32_t address, const Quad& quad) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1,%2,%3,%4};" ::"r"(address),
               "r"(quad.at[0]), "r"(quad.at[1]), "r"(quad.at[2]), "r"(quad.at[3])
               : "memory");
}

__device__ inline unsigned transposed(unsigned matrix) {
  asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(matrix));
  return matrix;
}

}  // namespace ltmatmul::kernels
