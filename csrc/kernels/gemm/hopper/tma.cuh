// Copies of boxes between global and shared memory by the tensor memory accelerator. A load fills
// what lies outside the matrix with zeros, and a store leaves it out. Loading rows that lie outside
// can take several times as long as loading real ones, so the kernels avoid it.
#pragma once

#include "kernels/gemm/hopper/launch.h"
#include "kernels/gemm/hopper/pipeline.cuh"

namespace ltmatmul::kernels::hopper {

// Where a box starts, in elements.
struct Corner {
  int row, column;
};

// A box whose rows have kRowBytes is stored with their 16-byte pieces permuted, so that eight rows
// of one column lie in different banks. This gives the place of the byte at `offset`.
template <int kRowBytes>
__device__ uint32_t swizzled(uint32_t offset) {
  static_assert(kRowBytes == 64 || kRowBytes == 128);
  return offset ^ (offset >> 3U & (kRowBytes - 16U));
}

__device__ inline void prefetch_map(const CUtensorMap& map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory");
}

// The values are those of L2's cache policies "evict normally" and "evict first".
enum class Reuse : uint64_t { kLikely = 0x1000000000000000, kUnlikely = 0x12F0000000000000 };

__device__ inline void load_box(uint32_t target, const CUtensorMap& map, Corner at,
                                const Barrier& filled, Reuse reuse = Reuse::kLikely) {
  asm volatile(
      "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint "
      "[%0], [%1, {%2, %3}], [%4], %5;" ::"r"(target),
      "l"(&map), "r"(at.column), "r"(at.row), "r"(filled.address()),
      "l"(static_cast<uint64_t>(reuse))
      : "memory");
}

// Fills the same place, and signals the same barrier, in each block of the cluster whose bit is
// set. With no bit set, in this block alone.
__device__ inline void load_box_for(uint16_t blocks, uint32_t target, const CUtensorMap& map,
                                    Corner at, const Barrier& filled) {
  if (blocks == 0) {
    load_box(target, map, at, filled);
    return;
  }
  asm volatile(
      "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes"
      ".multicast::cluster [%0], [%1, {%2, %3}], [%4], %5;" ::"r"(target),
      "l"(&map), "r"(at.column), "r"(at.row), "r"(filled.address()), "h"(blocks)
      : "memory");
}

__device__ inline void store_box(const CUtensorMap& map, Corner at, uint32_t source) {
  asm volatile(
      "cp.async.bulk.tensor.2d.global.shared::cta.bulk_group [%0, {%1, %2}], [%3];" ::"l"(&map),
      "r"(at.column), "r"(at.row), "r"(source)
      : "memory");
}

// Each thread that wrote a box calls this before it tells the thread that stores the box.
__device__ inline void publish_box() {
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

// Closes a group of stores, and waits until all but the last kPending have read their boxes.
template <int kPending>
__device__ void await_stores_read() {
  asm volatile("cp.async.bulk.commit_group; cp.async.bulk.wait_group.read %0;" ::"n"(kPending)
               : "memory");
}

__device__ inline void await_stores_written() {
  asm volatile("cp.async.bulk.wait_group 0;" ::: "memory");
}

}  // namespace ltmatmul::kernels::hopper
