// Times interchangeable pieces of GPU work, and decides whether one beats the default.
#pragma once

#include <cuda_runtime_api.h>

#include <cstddef>
#include <functional>
#include <span>
#include <vector>

namespace ltmatmul::lt {

using Samples = std::vector<double>;  // microseconds, one for each round

double median(Samples samples);

// Whether the challenger is faster by more than the noise, and by at least 2%.
bool beats(const Samples& challenger, const Samples& incumbent);

struct Verdict {
  size_t winner = 0;
  std::vector<double> microseconds;
};

// Takes samples of the variants with these indices.
using Timer = std::function<std::vector<Samples>(const std::vector<size_t>& variants)>;

// Variant 0 is the default. The fastest other variant must beat it twice, because the best of
// several noisy figures is biased low.
Verdict hold_contest(size_t variants, const Timer& timer);

// Times `enqueue(variant)` with events, in shuffled rounds. `flush` is device memory, larger than
// the L2 cache, that is overwritten before each run.
Timer gpu_timer(std::function<void(size_t)> enqueue, std::span<std::byte> flush,
                cudaStream_t stream);

}  // namespace ltmatmul::lt
