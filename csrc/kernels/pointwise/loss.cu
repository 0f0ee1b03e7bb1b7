// A block takes a row of logits in two passes: the first sums its exponentials, and the second
// writes its gradient. Between them the start of the row waits in shared memory. What does not fit
// there is read last in the first pass and first in the second, while it is still in L2.
#include <cassert>

#include "kernels/pointwise/loss.h"
#include "kernels/pointwise/tiling.cuh"

namespace ltmatmul::kernels {
namespace {

constexpr int kMostThreads = 1024;
constexpr int kReservedBytes = 2048;  // of a block's shared memory, for the driver and the sums

// What the softmax sees of a logit, and its derivative.
template <typename W>
struct Score {
  W value, slope;
};

// kPlain leaves out the scale, the cap and the smoothing.
template <typename T, bool kPlain>
struct Formula {
  using W = Wide<T>;
  W scale, softcap, smoothing, z_loss, inverse_cap;

  explicit Formula(const CrossEntropy& args)
      : scale(static_cast<W>(args.scale)),
        softcap(static_cast<W>(args.softcap)),
        smoothing(static_cast<W>(args.label_smoothing)),
        z_loss(static_cast<W>(args.z_loss)),
        inverse_cap(static_cast<W>(args.softcap > 0 ? 1 / args.softcap : 0)) {}

  __device__ Score<W> score(W logit) const {
    if constexpr (kPlain) return {logit, 1};
    // Fused into the subtraction of the maximum, this product would leave its rounding error in the
    // exponent, which overflows for a logit that is masked by the lowest finite value.
    W scaled;
    if constexpr (std::is_same_v<W, double>) {
      scaled = __dmul_rn(logit, scale);
    } else {
      scaled = __fmul_rn(logit, scale);
    }
    if (softcap == 0) return {scaled, scale};
    const W squashed = tanh(scaled * inverse_cap);
    return {softcap * squashed, scale * (1 - squashed * squashed)};
  }
};

template <typename W, typename Combine>
__device__ W across_warp(W value, Combine combine) {
#pragma unroll
  for (int distance = kWarp / 2; distance > 0; distance /= 2) {
    value = combine(value, __shfl_xor_sync(~0U, value, distance));
  }
  return value;
}

template <typename T>
struct RowSums {
  using W = Wide<T>;
  W largest = std::numeric_limits<W>::lowest();  // finite, so that scores of -inf add zeros
  W exponentials = 0;                            // of each score less the largest
  W scores = 0;

  template <bool kPlain, int kCount>
  __device__ void add(const W (&values)[kCount]) {
    W top = largest;
#pragma unroll
    for (int i = 0; i < kCount; ++i) top = fmax(top, values[i]);
    W sum = 0;
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      sum += exponential<T>(values[i] - top);
      if constexpr (!kPlain) scores += values[i];
    }
    exponentials = exponentials * exponential<T>(largest - top) + sum;
    largest = top;
  }

  __device__ void merge_warp() {
    const auto plus = [](W a, W b) { return a + b; };
    const W top = across_warp(largest, [](W a, W b) { return fmax(a, b); });
    exponentials = across_warp(exponentials * exponential<T>(largest - top), plus);
    scores = across_warp(scores, plus);
    largest = top;
  }

  // Every thread ends with the whole row's sums.
  __device__ void merge_block() {
    __shared__ W of_warps[3][kWarp];
    merge_warp();
    const unsigned lane = threadIdx.x % kWarp;
    if (lane == 0) {
      of_warps[0][threadIdx.x / kWarp] = largest;
      of_warps[1][threadIdx.x / kWarp] = exponentials;
      of_warps[2][threadIdx.x / kWarp] = scores;
    }
    __syncthreads();
    const bool exists = lane < blockDim.x / kWarp;
    *this = exists ? RowSums{of_warps[0][lane], of_warps[1][lane], of_warps[2][lane]} : RowSums{};
    merge_warp();
  }
};

// A row as whole chunks, and the few columns before and after them, of which a thread takes one.
// The chunks are aligned in the gradient if there is one, since L1 hides only narrow reads.
template <typename T>
struct Row {
  using C = Chunk<T, true>;
  static constexpr int kBatch = kUnroll<T, true>;

  T* logits;
  T* gradient = nullptr;
  int first;  // column of the first chunk
  int chunks;
  int edge;  // the calling thread's column outside the chunks, or -1
  bool reads_aligned;

  __device__ Row(const CrossEntropy& args, int64_t row)
      : logits(static_cast<T*>(args.logits.data) + row * args.logits.ld) {
    if (args.grad_logits.data != nullptr) {
      gradient = static_cast<T*>(args.grad_logits.data) + row * args.grad_logits.ld;
    }
    const auto columns = static_cast<int>(args.extent.columns);
    const auto start = reinterpret_cast<uintptr_t>(gradient != nullptr ? gradient : logits);
    first = min(columns, static_cast<int>((0 - start) % 16 / sizeof(T)));
    if (args.batch_invariant && gradient == nullptr) first = 0;
    chunks = (columns - first) / kChunk;
    const auto thread = static_cast<int>(threadIdx.x);
    const int edges = columns - chunks * kChunk;
    edge = thread < first ? thread : thread + chunks * kChunk;
    if (thread >= edges) edge = -1;
    reads_aligned = reinterpret_cast<uintptr_t>(logits + first) % 16 == 0;
  }

  __device__ Columns place(int chunk) const { return {first + chunk * kChunk, kChunk}; }

  __device__ C load(int chunk, bool for_the_last_time) const {
    C loaded;
    if (for_the_last_time) {
      loaded.load_once({logits}, 0, place(chunk));
    } else {
      loaded.load({logits}, 0, place(chunk));
    }
    return loaded;
  }

  __device__ C load_unaligned(int chunk) const {
    Chunk<T, false> elements;
    elements.load({logits}, 0, place(chunk));
    C loaded;
    memcpy(loaded.words, elements.words, sizeof(loaded.words));
    return loaded;
  }

  // Calls `use(chunk, values)` for the calling thread's chunks, with several loads in flight.
  // `fetch(chunk)` stands for the load of an aligned one.
  template <bool kBackwards, typename Fetch, typename Use>
  __device__ void for_each_chunk(Fetch fetch, Use use) const {
    const auto threads = static_cast<int>(blockDim.x);
    const int batches = (chunks + kBatch * threads - 1) / (kBatch * threads);
    for (int n = 0; n < batches; ++n) {
      const int batch = kBackwards ? batches - 1 - n : n;
      const int start = batch * kBatch * threads + static_cast<int>(threadIdx.x);
      C loaded[kBatch];
      if (reads_aligned) {
#pragma unroll
        for (int i = 0; i < kBatch; ++i) {
          if (start + i * threads < chunks) loaded[i] = fetch(start + i * threads);
        }
      } else {
#pragma unroll
        for (int i = 0; i < kBatch; ++i) {
          if (start + i * threads < chunks) loaded[i] = load_unaligned(start + i * threads);
        }
      }
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        if (start + i * threads < chunks) use(start + i * threads, loaded[i]);
      }
    }
  }

  __device__ void clear_gradient() const {
    const Wide<T> zeros[kChunk] = {};
    for (auto chunk = static_cast<int>(threadIdx.x); chunk < chunks;
         chunk += static_cast<int>(blockDim.x)) {
      C::store(zeros, {gradient}, 0, place(chunk));
    }
    if (edge >= 0) gradient[edge] = static_cast<T>(0.0F);
  }
};

// The first pass.
template <typename T, bool kPlain>
__device__ RowSums<T> sum_row(const Row<T>& row, const Formula<T, kPlain>& formula,
                              Wide<T> edge_logit, Chunk<T, true>* waiting, int kept) {
  using W = Wide<T>;
  using C = Chunk<T, true>;
  RowSums<T> sums;
  row.template for_each_chunk<false>(
      [&](int chunk) { return row.load(chunk, chunk < kept || row.gradient == nullptr); },
      [&](int chunk, const C& logits) {
        if (chunk < kept) waiting[chunk] = logits;
        W scores[kChunk];
#pragma unroll
        for (int i = 0; i < kChunk; ++i) scores[i] = formula.score(logits[i]).value;
        sums.template add<kPlain>(scores);
      });
  if (row.edge >= 0) sums.template add<kPlain, 1>({formula.score(edge_logit).value});
  sums.merge_block();
  return sums;
}

template <typename T, bool kPlain>
__device__ Wide<T> loss_of(const Formula<T, kPlain>& formula, const RowSums<T>& sums,
                           Wide<T> target_logit, Wide<T> classes) {
  using W = Wide<T>;
  const W log_sum = log(sums.exponentials);
  W loss = (sums.largest - formula.score(target_logit).value) + log_sum;
  if (!kPlain && formula.smoothing != 0) {
    const W uniform = (sums.largest - sums.scores / classes) + log_sum;
    loss = (1 - formula.smoothing) * loss + formula.smoothing * uniform;
  }
  const W log_sum_exp = sums.largest + log_sum;
  return formula.z_loss == 0 ? loss : loss + formula.z_loss * log_sum_exp * log_sum_exp;
}

template <typename T>
__device__ void write_loss(const CrossEntropy& args, Wide<T> loss, const RowSums<T>& sums) {
  const int64_t index = blockIdx.x;
  static_cast<Wide<T>*>(args.losses)[index] = loss;
  if (auto* const statistics = static_cast<Wide<T>*>(args.statistics)) {
    statistics[2 * index] = sums.largest;
    statistics[2 * index + 1] = sums.exponentials;
  }
}

// The first `kept` chunks wait in shared memory, where each is read by the thread that wrote it.
template <typename T, bool kPlain>
__global__ void __launch_bounds__(kMostThreads, 1)
    cross_entropy_kernel(CrossEntropy args, Formula<T, kPlain> formula, int kept) {
  using W = Wide<T>;
  using C = Chunk<T, true>;
  extern __shared__ uint4 shared_words[];
  C* const waiting = reinterpret_cast<C*>(shared_words);

  const int64_t index = blockIdx.x;
  const Row<T> row(args, index);
  const bool has_losses = args.losses != nullptr;
  const int64_t target = args.target[index];
  if (target == args.ignore_index || target < 0 || target >= args.extent.columns) {
    assert((threadIdx.x != 0 || target == args.ignore_index) && "a target is out of bounds");
    if (row.gradient != nullptr) row.clear_gradient();
    if (threadIdx.x == 0 && has_losses) write_loss<T>(args, 0, {0, 0});
    return;
  }

  // A gradient overwrites the logits only where there are losses too, after the sums' barrier.
  const auto target_logit = static_cast<W>(row.logits[target]);
  const W edge_logit = row.edge >= 0 ? static_cast<W>(row.logits[row.edge]) : 0;
  const auto classes = static_cast<W>(args.extent.columns);

  RowSums<T> sums;
  if (has_losses) {
    sums = sum_row(row, formula, edge_logit, waiting, kept);
  } else {
    const W* const statistics = static_cast<const W*>(args.statistics);
    sums = {statistics[2 * index], statistics[2 * index + 1]};
  }

  if (threadIdx.x == 0 && has_losses) {
    write_loss<T>(args, loss_of(formula, sums, target_logit, classes), sums);
  }
  if (row.gradient == nullptr) return;

  const W grad = static_cast<const W*>(args.grad)[index * args.grad_stride];
  const W log_sum_exp = sums.largest + log(sums.exponentials);
  const W of_exponential = grad * (1 + 2 * formula.z_loss * log_sum_exp) / sums.exponentials;
  const W of_class = grad * formula.smoothing / classes;
  const auto gradient = [&](W logit, W share) {
    const Score<W> score = formula.score(logit);
    return score.slope * (exponential<T>(score.value - sums.largest) * of_exponential - share);
  };
  const W share = kPlain ? 0 : of_class;
  row.template for_each_chunk<true>(
      [&](int chunk) { return chunk < kept ? waiting[chunk] : row.load(chunk, true); },
      [&](int chunk, const C& logits) {
        W values[kChunk];
#pragma unroll
        for (int i = 0; i < kChunk; ++i) values[i] = gradient(logits[i], share);
        C::store(values, {row.gradient}, 0, row.place(chunk));
      });
  if (row.edge >= 0) row.gradient[row.edge] = static_cast<T>(gradient(edge_logit, share));

  // Writing the target's column again spares the loop a comparison for each element.
  __syncthreads();
  if (threadIdx.x == 0) {
    row.gradient[target] =
        static_cast<T>(gradient(target_logit, share + grad * (1 - formula.smoothing)));
  }
}

template <typename T, bool kPlain>
cudaError_t launch_rows(const CrossEntropy& args, const Queue& queue) {
  const auto kernel = cross_entropy_kernel<T, kPlain>;
  constexpr int64_t kChunkBytes = sizeof(Chunk<T, true>);
  const int64_t chunks = args.extent.columns / kChunk;
  int64_t kept = 0;
  int64_t most_threads = kMostThreads / 2;  // two blocks hide each other's barriers
  if (args.losses != nullptr && args.grad_logits.data != nullptr) {
    int device = 0;
    int room = 0;
    cudaError_t status = cudaGetDevice(&device);
    if (status == cudaSuccess) {
      status = cudaDeviceGetAttribute(&room, cudaDevAttrMaxSharedMemoryPerBlockOptin, device);
    }
    if (status == cudaSuccess) {
      status = cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                                    room - kReservedBytes);
    }
    if (status != cudaSuccess) return status;
    kept = std::min(chunks, (room - kReservedBytes) / kChunkBytes / kWarp * kWarp);
    if (2 * (kept * kChunkBytes + kReservedBytes) > room) most_threads = kMostThreads;
  }
  const int64_t wanted = ceil_div(chunks, 2 * Row<T>::kBatch);
  const auto threads = static_cast<unsigned>(std::clamp<int64_t>(wanted, kWarp, most_threads));
  kernel<<<static_cast<unsigned>(args.extent.rows), std::bit_ceil(threads), kept * kChunkBytes,
           queue.stream>>>(args, Formula<T, kPlain>(args), static_cast<int>(kept));
  return cudaGetLastError();
}

// Few enough that a launch with nothing to do is soon over.
constexpr int64_t kMostScaleBlocks = 1 << 16;

template <typename From, typename To>
__global__ void __launch_bounds__(kThreads) scale_cast_kernel(ScaleCast args) {
  await_previous_kernel();
  const float factor = *args.factor;
  if (factor == 1 && args.out == args.values) return;
  int64_t start = (int64_t{blockIdx.x} * kThreads + threadIdx.x) * kChunk;
  for (; start + kChunk <= args.count; start += int64_t{gridDim.x} * kThreads * kChunk) {
    Chunk<From, true> loaded;
    loaded.load({args.values}, 0, {start, kChunk});
    float values[kChunk];
#pragma unroll
    for (int i = 0; i < kChunk; ++i) values[i] = loaded[i] * factor;
    Chunk<To, true>::store(values, {args.out}, 0, {start, kChunk});
  }
  for (int64_t i = start; i < args.count; ++i) {
    const auto value = static_cast<float>(static_cast<const From*>(args.values)[i]);
    static_cast<To*>(args.out)[i] = static_cast<To>(value * factor);
  }
}

}  // namespace

cudaError_t cross_entropy(const CrossEntropy& args, const Queue& queue) {
  if (args.extent.rows == 0) return cudaSuccess;
  if (std::max(args.extent.rows, args.extent.columns) > std::numeric_limits<int32_t>::max()) {
    return cudaErrorInvalidConfiguration;
  }
  return with_type(args.extent.dtype, [&]<typename T>() {
    if constexpr (sizeof(T) == 2) {  // wider types have the time to spare
      if (args.scale == 1 && args.softcap == 0 && args.label_smoothing == 0) {
        return launch_rows<T, true>(args, queue);
      }
    }
    return launch_rows<T, false>(args, queue);
  });
}

cudaError_t scale_cast(const ScaleCast& args, const Queue& queue) {
  return with_type(args.dtype, [&]<typename T>() {
    if constexpr (sizeof(T) == 2) {
      const int64_t blocks = ceil_div(args.count, int64_t{kThreads} * kChunk);
      return launch(args.wide_values ? scale_cast_kernel<float, T> : scale_cast_kernel<T, T>,
                    std::min(blocks, kMostScaleBlocks), kThreads, queue, args);
    } else {
      return cudaErrorInvalidValue;
    }
  });
}

}  // namespace ltmatmul::kernels
