// A counting sort in one launch. Each expert's block reads the whole index twice, from L2: to count
// the slots that come before its own, and then to number those. The last block has the tail.
#include <cassert>

#include "kernels/experts/experts.h"
#include "kernels/launch.cuh"

namespace ltmatmul::kernels {
namespace {

constexpr int kMostThreads = 1024;
constexpr int kBatch = 8;  // loads that a lane has in flight

__device__ int warp_sum(int value) {
  return static_cast<int>(__reduce_add_sync(~0U, static_cast<unsigned>(value)));
}

// Calls visit(slot, key) for a warp's slots in order, with all lanes. Past the end, the key is
// above every group.
template <typename Index, typename Visitor>
__device__ void for_each_key(const SortSlots& args, Visitor visit) {
  const int warps = static_cast<int>(blockDim.x / 32);
  const int share = (args.count + 32 * warps - 1) / (32 * warps) * 32;
  const int first = static_cast<int>(threadIdx.x / 32) * share;
  const int end = min(first + share, args.count);
  for (int base = first; base < end; base += 32 * kBatch) {
    const int own = base + static_cast<int>(threadIdx.x % 32);
    Index given[kBatch];
#pragma unroll
    for (int i = 0; i < kBatch; ++i)
      given[i] = own + 32 * i < end ? static_cast<const Index*>(args.index)[own + 32 * i] : 0;
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      const bool named = given[i] >= 0 && given[i] < args.experts;
      const int key = named ? static_cast<int>(given[i]) : args.experts;
      visit(own + 32 * i, own + 32 * i < end ? key : args.experts + 1);
    }
  }
}

template <typename Index>
__global__ void __launch_bounds__(kMostThreads) sort_slots_kernel(SortSlots args) {
  __shared__ int lower[kMostThreads / 32];
  __shared__ int equal[kMostThreads / 32];
  const int group = static_cast<int>(blockIdx.x);
  const unsigned warp = threadIdx.x / 32;
  const unsigned lane = threadIdx.x % 32;
  await_previous_kernel();

  int own_lower = 0;
  int own_equal = 0;
  for_each_key<Index>(args, [&](int /*slot*/, int key) {
    own_lower += key < group ? 1 : 0;
    own_equal += key == group ? 1 : 0;
  });
  own_lower = warp_sum(own_lower);
  own_equal = warp_sum(own_equal);
  if (lane == 0) {
    lower[warp] = own_lower;
    equal[warp] = own_equal;
  }
  __syncthreads();

  int row = warp_sum((lane < blockDim.x / 32 ? lower[lane] : 0) + (lane < warp ? equal[lane] : 0));
  const bool tail = group == args.experts;
  if (threadIdx.x == blockDim.x - 1 && !tail) args.ends[group] = row + own_equal;
  if (own_equal == 0) return;
  for_each_key<Index>(args, [&](int slot, int key) {
    const unsigned ours = __ballot_sync(~0U, key == group);
    if (key == group) {
      const int place = row + __popc(ours & ((1U << lane) - 1));
      args.tokens[place] = tail ? -1 : slot / args.top;
      args.slots[place] = tail ? -1 : slot;
      args.places[slot] = tail ? -1 : place;
    }
    row += __popc(ours);
  });
}

__global__ void __launch_bounds__(kThreads) check_groups_kernel(Groups groups) {
  await_previous_kernel();
  for (int i = static_cast<int>(threadIdx.x); i < groups.count; i += kThreads) {
    [[maybe_unused]] const int start = i == 0 ? 0 : groups.ends[i - 1];
    assert(start <= groups.ends[i] && groups.ends[i] <= groups.rows &&
           "offsets must not fall, and must lie within the rows");
  }
}

}  // namespace

cudaError_t sort_slots(const SortSlots& args, const Queue& queue) {
  const int64_t warps =
      std::clamp<int64_t>(ceil_div(args.count, 32 * kBatch), 1, kMostThreads / 32);
  return launch(args.wide_index ? sort_slots_kernel<int64_t> : sort_slots_kernel<int32_t>,
                args.experts + 1, dim3(32 * warps), queue, args);
}

cudaError_t check_groups(const Groups& groups, const Queue& queue) {
  return launch(check_groups_kernel, 1, dim3(kThreads), queue, groups);
}

}  // namespace ltmatmul::kernels
