// The warpgroup's asynchronous product, sums[64, N] += a[64, 16] @ b[16, N], in float32.
//
// Warp w holds rows 16w to 16w + 15. Of each eight columns, lane l has the two from 2 * (l % 4) on:
// first in row l / 4, then in the row eight below. An `a` in registers is laid out likewise.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <cstdint>
#include <type_traits>

#include "kernels/gemm/hopper/pipeline.cuh"

namespace ltmatmul::kernels::hopper {

inline constexpr int kProductRows = 64;
inline constexpr int kWarpRows = kProductRows / kGroupWarps;
inline constexpr int kProductDepth = 16;

// An operand in shared memory is made of panels: boxes whose rows are 128 swizzled bytes.
inline constexpr int kPanelWidth = 64;
inline constexpr int kPanelRowBytes = 128;

// An operand whose rows run along k. If they run along n, it has a panel for each 64 columns, and
// these are `panel_bytes` apart.
__device__ inline uint64_t operand_at(uint32_t address, uint32_t panel_bytes = 16) {
  constexpr uint64_t kSwizzle128 = uint64_t{1} << 62U;
  constexpr uint64_t kEightRows = uint64_t{8 * kPanelRowBytes / 16} << 32U;
  return kSwizzle128 | kEightRows | (panel_bytes / 16 << 16U | address % (1U << 18U) / 16);
}

__device__ inline uint64_t operand_after(uint64_t operand, int bytes) {
  return operand + bytes / 16;
}

// Precedes products whose registers other instructions have written.
__device__ inline void begin_products() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }

__device__ inline void commit_products() {
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

// Waits for all but the last kPending commits.
template <int kPending>
__device__ void await_products() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
}

// Keeps the compiler from moving a use of the registers across the instructions above.
template <int kCount>
__device__ void pin(float (&sums)[kCount]) {
#pragma unroll
  for (int i = 0; i < kCount; ++i) asm volatile("" : "+f"(sums[i])::"memory");
}

template <int kCount>
__device__ void pin(uint32_t (&words)[kCount]) {
#pragma unroll
  for (int i = 0; i < kCount; ++i) asm volatile("" : "+r"(words[i])::"memory");
}

// The instruction names each register, and only the preprocessor can write such lists.
// clang-format off
#define LT_NAMES_8 "%0, %1, %2, %3, %4, %5, %6, %7"
#define LT_NAMES_16 LT_NAMES_8 \
  ", %8, %9, %10, %11, %12, %13, %14, %15"
#define LT_NAMES_32 LT_NAMES_16 \
  ", %16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29" \
  ", %30, %31"
#define LT_NAMES_64 LT_NAMES_32 \
  ", %32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45" \
  ", %46, %47, %48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59" \
  ", %60, %61, %62, %63"
#define LT_NAMES_96 LT_NAMES_64 \
  ", %64, %65, %66, %67, %68, %69, %70, %71, %72, %73, %74, %75, %76, %77" \
  ", %78, %79, %80, %81, %82, %83, %84, %85, %86, %87, %88, %89, %90, %91" \
  ", %92, %93, %94, %95"
#define LT_NAMES_104 LT_NAMES_96 ", %96, %97, %98, %99, %100, %101, %102, %103"
#define LT_NAMES_128 LT_NAMES_96 \
  ", %96, %97, %98, %99, %100, %101, %102, %103, %104, %105, %106, %107, %108, %109" \
  ", %110, %111, %112, %113, %114, %115, %116, %117, %118, %119, %120, %121, %122, %123" \
  ", %124, %125, %126, %127"

#define LT_EIGHT(i) "+f"(sums[i]), "+f"(sums[(i) + 1]), "+f"(sums[(i) + 2]), "+f"(sums[(i) + 3]), \
  "+f"(sums[(i) + 4]), "+f"(sums[(i) + 5]), "+f"(sums[(i) + 6]), "+f"(sums[(i) + 7])
#define LT_THIRTY_TWO(i) LT_EIGHT(i), LT_EIGHT((i) + 8), LT_EIGHT((i) + 16), LT_EIGHT((i) + 24)
#define LT_SUMS_8 LT_EIGHT(0)
#define LT_SUMS_16 LT_SUMS_8, LT_EIGHT(8)
#define LT_SUMS_32 LT_THIRTY_TWO(0)
#define LT_SUMS_64 LT_SUMS_32, LT_THIRTY_TWO(32)
#define LT_SUMS_96 LT_SUMS_64, LT_THIRTY_TWO(64)
#define LT_SUMS_104 LT_SUMS_96, LT_EIGHT(96)
#define LT_SUMS_128 LT_SUMS_96, LT_THIRTY_TWO(96)

#define LT_TYPED_PRODUCT(type, n, count, operands, ...)                         \
  asm volatile("wgmma.mma_async.sync.aligned.m64n" #n "k16.f32." type "." type  \
               " {" LT_NAMES_##count "}, " operands ";" : LT_SUMS_##count : __VA_ARGS__)
#define LT_PRODUCT(n, count, ...)                                               \
  if constexpr (kCount == (count) && std::is_same_v<T, __half>) {               \
    LT_TYPED_PRODUCT("f16", n, count, __VA_ARGS__);                             \
  } else if constexpr (kCount == (count)) {                                     \
    LT_TYPED_PRODUCT("bf16", n, count, __VA_ARGS__);                            \
  }

// With both operands in shared memory. kRowsAlongN describes b, and kRowsAlongM describes a.
template <typename T, bool kRowsAlongN, bool kRowsAlongM = false, int kCount>
__device__ void multiply_add(float (&sums)[kCount], uint64_t a, uint64_t b) {
  static_assert(kCount == 64 || kCount == 96 || kCount == 128);
#define LT_INPUTS "l"(a), "l"(b), "n"(kRowsAlongM ? 1 : 0), "n"(kRowsAlongN ? 1 : 0)
  LT_PRODUCT(128, 64, "%64, %65, 1, 1, 1, %66, %67", LT_INPUTS)
  LT_PRODUCT(192, 96, "%96, %97, 1, 1, 1, %98, %99", LT_INPUTS)
  LT_PRODUCT(256, 128, "%128, %129, 1, 1, 1, %130, %131", LT_INPUTS)
#undef LT_INPUTS
}

// With `a` in registers, which must stay as they are until the product is over.
template <typename T, int kCount>
__device__ void multiply_add(float (&sums)[kCount], const uint32_t (&a)[4], uint64_t b) {
  static_assert(kCount == 8 || kCount == 16 || kCount == 32 || kCount == 64 || kCount == 104 || kCount == 128);
#define LT_INPUTS "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b)
  LT_PRODUCT(16, 8, "{%8, %9, %10, %11}, %12, 1, 1, 1, 0", LT_INPUTS)
  LT_PRODUCT(32, 16, "{%16, %17, %18, %19}, %20, 1, 1, 1, 0", LT_INPUTS)
  LT_PRODUCT(64, 32, "{%32, %33, %34, %35}, %36, 1, 1, 1, 0", LT_INPUTS)
  LT_PRODUCT(128, 64, "{%64, %65, %66, %67}, %68, 1, 1, 1, 0", LT_INPUTS)
  LT_PRODUCT(208, 104, "{%104, %105, %106, %107}, %108, 1, 1, 1, 0", LT_INPUTS)
  LT_PRODUCT(256, 128, "{%128, %129, %130, %131}, %132, 1, 1, 1, 0", LT_INPUTS)
#undef LT_INPUTS
}
// clang-format on

}  // namespace ltmatmul::kernels::hopper
