#include "lt/tuner.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <random>
#include <utility>

#include "lt/error.h"

namespace ltmatmul::lt {
namespace {

constexpr size_t kRounds = 11;

class Event {
 public:
  Event() { require(cudaEventCreate(&event_), "cudaEventCreate"); }
  ~Event() { cudaEventDestroy(event_); }
  Event(const Event&) = delete;
  Event& operator=(const Event&) = delete;

  void record(cudaStream_t stream) { require(cudaEventRecord(event_, stream), "cudaEventRecord"); }

  [[nodiscard]] double microseconds_since(const Event& start) const {
    require(cudaEventSynchronize(event_), "cudaEventSynchronize");
    float milliseconds = 0;
    require(cudaEventElapsedTime(&milliseconds, start.event_, event_), "cudaEventElapsedTime");
    return 1e3 * milliseconds;
  }

 private:
  cudaEvent_t event_ = nullptr;
};

}  // namespace

double median(Samples samples) {
  const auto middle = samples.begin() + static_cast<std::ptrdiff_t>(samples.size() / 2);
  std::ranges::nth_element(samples, middle);
  return *middle;
}

bool beats(const Samples& challenger, const Samples& incumbent) {
  constexpr double kEventResolution = 0.5;
  // Gains are taken round by round, which cancels the drift of a GPU that is warming up.
  Samples gains(challenger.size());
  std::ranges::transform(incumbent, challenger, gains.begin(), std::minus<>());
  const double gain = median(gains);
  for (double& sample : gains) sample = std::abs(sample - gain);
  return gain > std::max({median(gains), 0.02 * median(incumbent), kEventResolution});
}

Verdict hold_contest(size_t variants, const Timer& timer) {
  std::vector<size_t> all(variants);
  std::iota(all.begin(), all.end(), 0);
  const std::vector<Samples> samples = timer(all);

  Verdict verdict;
  for (const Samples& variant : samples) verdict.microseconds.push_back(median(variant));
  const auto& times = verdict.microseconds;
  const auto best = static_cast<size_t>(std::ranges::min_element(times) - times.begin());
  if (best != 0 && beats(samples[best], samples[0])) {
    const std::vector<Samples> rematch = timer({0, best});
    if (beats(rematch[1], rematch[0])) verdict.winner = best;
  }
  return verdict;
}

Timer gpu_timer(std::function<void(size_t)> enqueue, std::span<std::byte> flush,
                cudaStream_t stream) {
  return [enqueue = std::move(enqueue), flush, stream](const std::vector<size_t>& variants) {
    std::vector<size_t> order(variants.size());
    std::iota(order.begin(), order.end(), 0);
    std::minstd_rand random(std::random_device{}());
    std::vector<Event> starts(variants.size());
    std::vector<Event> ends(variants.size());
    std::vector<Samples> samples(variants.size());
    for (size_t round = 0; round < kRounds; ++round) {
      std::ranges::shuffle(order, random);
      for (const size_t i : order) {
        // One pass empties the cache. The others keep the GPU busy until the host has enqueued
        // all of the variant's kernels, so that launch gaps stay out of the time.
        for (int pass = 0; pass < 4; ++pass) {
          require(cudaMemsetAsync(flush.data(), 0, flush.size(), stream), "cudaMemsetAsync");
        }
        starts[i].record(stream);
        enqueue(variants[i]);
        ends[i].record(stream);
      }
      for (const size_t i : order) samples[i].push_back(ends[i].microseconds_since(starts[i]));
    }
    return samples;
  };
}

}  // namespace ltmatmul::lt
