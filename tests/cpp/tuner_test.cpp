#include "lt/tuner.h"

#include <gtest/gtest.h>

#include <utility>
#include <vector>

namespace ltmatmul::lt {
namespace {

using Indices = std::vector<size_t>;

Samples steady(double microseconds) { return {microseconds, microseconds, microseconds}; }

struct Contest {
  Verdict verdict;
  std::vector<Indices> heats;
};

// Each variant takes its time from `first` in the first heat, and from `rematch` after that.
Contest contest(const Samples& first, const Samples& rematch) {
  std::vector<Indices> heats;
  Verdict verdict = hold_contest(first.size(), [&](const Indices& variants) {
    std::vector<Samples> samples;
    samples.reserve(variants.size());
    for (const size_t variant : variants) {
      samples.push_back(steady((heats.empty() ? first : rematch).at(variant)));
    }
    heats.push_back(variants);
    return samples;
  });
  return {.verdict = std::move(verdict), .heats = heats};
}

TEST(Median, IgnoresOrderAndOutliers) {
  EXPECT_EQ(median({900, 2, 1, 4, 3}), 3);
  EXPECT_EQ(median({7}), 7);
}

TEST(Beats, NeedsTwoPercent) {
  EXPECT_TRUE(beats(steady(979), steady(1000)));
  EXPECT_FALSE(beats(steady(981), steady(1000)));
  EXPECT_FALSE(beats(steady(1100), steady(1000)));
}

TEST(Beats, NeedsMoreThanTheResolutionOfEvents) {
  EXPECT_TRUE(beats(steady(4.4), steady(5)));
  EXPECT_FALSE(beats(steady(4.6), steady(5)));
}

TEST(Beats, NeedsMoreThanTheNoise) {
  EXPECT_TRUE(beats({94, 95, 96}, steady(100)));
  EXPECT_FALSE(beats({75, 95, 115}, steady(100)));
}

TEST(Beats, SeesThroughDriftThatBothShare) { EXPECT_TRUE(beats({145, 115, 85}, {150, 120, 90})); }

TEST(Contest, TheFastestWinsAfterARematchWithTheDefault) {
  const Contest result = contest({100, 90, 80}, {100, 90, 85});
  EXPECT_EQ(result.verdict.winner, 2);
  EXPECT_EQ(result.verdict.microseconds, (Samples{100, 90, 80}));
  EXPECT_EQ(result.heats, (std::vector<Indices>{{0, 1, 2}, {0, 2}}));
}

TEST(Contest, ALuckyFirstHeatIsNotEnough) {
  EXPECT_EQ(contest({100, 80}, {100, 100}).verdict.winner, 0);
}

TEST(Contest, TheDefaultStaysWithoutARematchUnlessClearlyBeaten) {
  for (const Samples& times : {Samples{100}, Samples{100, 120}, Samples{100, 99}}) {
    const Contest result = contest(times, {});
    EXPECT_EQ(result.verdict.winner, 0);
    EXPECT_EQ(result.heats.size(), 1);
  }
}

}  // namespace
}  // namespace ltmatmul::lt
