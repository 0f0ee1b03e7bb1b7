// Barriers in shared memory, and the rings of buffers that they guard. Shared memory is named by
// its 32-bit addresses throughout, as the instructions want it.
#pragma once

#include <cuda_runtime.h>

#include <cstdint>

#include "kernels/fragments.cuh"

namespace ltmatmul::kernels::hopper {

inline constexpr int kGroupThreads = 128;  // a warpgroup's
inline constexpr int kGroupWarps = 4;

// Swizzled buffers start on this many bytes.
inline constexpr int kBufferAlignment = 1024;

// What a block may have beside its barriers, which take the first kBufferAlignment bytes.
inline constexpr int kMostBufferBytes = 226 * 1024;

// The shuffle keeps the compiler from working the address out again in every loop, from a special
// register that is slow to read.
__device__ inline uint8_t* dynamic_shared() {
  extern __shared__ __align__(kBufferAlignment) uint8_t aligned_shared[];
  return static_cast<uint8_t*>(
      __cvta_shared_to_generic(__shfl_sync(~0U, shared_address(aligned_shared), 0)));
}

// The shuffle tells the compiler that a warp agrees, so it uses uniform registers.
__device__ inline int warp_index() {
  return __shfl_sync(~0U, static_cast<int>(threadIdx.x / 32), 0);
}
__device__ inline int lane_index() { return static_cast<int>(threadIdx.x % 32); }

// True in one lane of a whole warp.
__device__ inline bool is_elected() {
  uint32_t elected;
  asm volatile("{ .reg .pred p; elect.sync _|p, 0xffffffff; selp.u32 %0, 1, 0, p; }"
               : "=r"(elected));
  return elected != 0;
}

// The same place in another block of the cluster.
__device__ inline uint32_t in_block(uint32_t address, int rank) {
  uint32_t remote;
  asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(remote) : "r"(address), "r"(rank));
  return remote;
}

__device__ inline float4 read_in_block(uint32_t address, int rank) {
  float4 values;
  asm volatile("ld.shared::cluster.v4.f32 {%0, %1, %2, %3}, [%4];"
               : "=f"(values.x), "=f"(values.y), "=f"(values.z), "=f"(values.w)
               : "r"(in_block(address, rank)));
  return values;
}

__device__ inline void sync_cluster() {
  asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory");
}

// Does not wait for the thread's writes to be seen.
__device__ inline void sync_cluster_unordered() {
  asm volatile("barrier.cluster.arrive.relaxed; barrier.cluster.wait;" ::: "memory");
}

// Of three warpgroups, the one that loads gives its registers to the two that multiply. Each starts
// with 168 for a thread, and the loader keeps kFew.
template <int kFew = 40>
__device__ void keep_few_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kFew));
}
template <int kFew = 40>
__device__ void take_many_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"((3 * 168 - kFew) / 2));
}

// Only the hardware changes the state, so the methods are const.
class Barrier {
 public:
  __device__ void init(int arrivals) const {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(address()), "r"(arrivals)
                 : "memory");
  }

  // Follows the last `init`, and precedes the barrier that tells the other threads.
  __device__ static void publish() {
    asm volatile("fence.mbarrier_init.release.cluster; fence.proxy.async.shared::cta;" ::
                     : "memory");
  }

  __device__ void arrive() const {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(address()) : "memory");
  }

  __device__ void arrive_in_block(int rank) const {
    asm volatile("mbarrier.arrive.shared::cluster.b64 _, [%0];" ::"r"(in_block(address(), rank))
                 : "memory");
  }

  // One arrival for a whole warp.
  __device__ void arrive_as_warp() const {
    __syncwarp();
    if (lane_index() == 0) arrive();
  }

  // The phase then also waits for copies of so many bytes.
  __device__ void arrive_expecting(int bytes) const {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(address()),
                 "r"(bytes)
                 : "memory");
  }

  // Waits until the last phase of this parity is over. A new barrier passes for parity 1. No waiter
  // may be more than one phase ahead, or it would take an earlier phase for its own.
  __device__ void wait(uint32_t parity) const {
    asm volatile(
        "{ .reg .pred p; again: mbarrier.try_wait.parity.shared::cta.b64 p, [%0], %1;"
        "@!p bra again; }" ::"r"(address()),
        "r"(parity)
        : "memory");
  }

  [[nodiscard]] __device__ uint32_t address() const { return shared_address(&state_); }

 private:
  uint64_t state_;
};

// A place in a ring of buffers, and the parity of the lap.
struct Cursor {
  int size;
  int index = 0;
  uint32_t lap = 0;

  __device__ void advance() {
    if (++index < size) return;
    index = 0;
    lap ^= 1U;
  }

  __device__ void skip(int count) {
    lap ^= static_cast<uint32_t>((index + count) / size) & 1U;
    index = (index + count) % size;
  }
};

// One side fills the buffers in turn, and the other uses them.
struct Ring {
  static constexpr int kMostBuffers = 12;
  Barrier filled[kMostBuffers], used[kMostBuffers];

  __device__ void init(int size, int users) const {
    for (int i = 0; i < size; ++i) {
      filled[i].init(1);
      used[i].init(users);
    }
  }

  // In the first lap every buffer is free.
  __device__ void await_free(const Cursor& at) const { used[at.index].wait(at.lap ^ 1U); }
  __device__ void await_filled(const Cursor& at) const { filled[at.index].wait(at.lap); }
  __device__ void await_used(const Cursor& at) const { used[at.index].wait(at.lap); }
};

}  // namespace ltmatmul::kernels::hopper
