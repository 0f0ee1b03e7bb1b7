#include "lt/buckets.h"

#include <gtest/gtest.h>

#include <limits>

#include "problems.h"

namespace ltmatmul::lt {
namespace {

constexpr int64_t kLargestSize = std::numeric_limits<int32_t>::max();

TEST(BucketEdges, AreMultiplesOfEightThenFourAnOctave) {
  EXPECT_EQ(bucket_edges(200), (std::vector<int64_t>{1, 8, 16, 24, 32, 40, 48, 56, 64, 80, 96, 112,
                                                     128, 160, 192, 224}));
  EXPECT_EQ(bucket_edges(1), std::vector<int64_t>{1});
}

TEST(BucketEdges, EachCountGoesToTheNextEdge) {
  int64_t tokens = 0;
  for (const int64_t edge : bucket_edges(20'000)) {
    for (; tokens <= edge; ++tokens) ASSERT_EQ(bucket_edge(tokens), edge) << tokens;
  }
}

TEST(BucketEdges, StayWithinWhatTheLibraryAccepts) {
  EXPECT_EQ(bucket_edge(kLargestSize - 5), kLargestSize);
  EXPECT_EQ(bucket_edges(kLargestSize).back(), kLargestSize);
}

TEST(BucketOf, ChangesOnlyTheTokenCount) {
  EXPECT_EQ(bucket_of(linear(2049)), linear(2560));
  EXPECT_EQ(bucket_of(weight_gradient(2049)), weight_gradient(2560));
}

TEST(BucketOf, ShortProblemsShareAnOctave) {
  EXPECT_EQ(bucket_of(linear(65, 64, 64)), linear(128, 64, 64));
  EXPECT_EQ(bucket_of(linear(2, 64, 64)), linear(8, 64, 64));
}

TEST(BucketOf, MergesFourOrTwoOrNoneAsTheTimeGrows) {
  const auto layer = [](int64_t tokens) { return linear(tokens, 4096, 3072); };
  EXPECT_EQ(bucket_of(layer(257)), layer(512));
  EXPECT_EQ(bucket_of(layer(513)), layer(768));
  EXPECT_EQ(bucket_of(layer(769)), layer(1024));
  EXPECT_EQ(bucket_of(layer(1025)), layer(1280));
  EXPECT_EQ(bucket_of(weight_gradient(65)), weight_gradient(128));
}

// Otherwise a warm-up at the edges would miss some of them.
TEST(BucketOf, MergesOnlyWholeBuckets) {
  for (const int64_t width : {64, 768, 4096}) {
    for (int64_t tokens = 1; tokens < 5000; ++tokens) {
      const Problem problem = linear(tokens, width, width);
      ASSERT_EQ(bucket_of(at_edge(problem)), bucket_of(problem));
      ASSERT_EQ(at_edge(bucket_of(problem)), bucket_of(problem));
    }
  }
}

TEST(AtEdge, NeverMerges) {
  EXPECT_EQ(at_edge(linear(65, 64, 64)), linear(80, 64, 64));
  EXPECT_EQ(at_edge(weight_gradient(100)), weight_gradient(112));
}

TEST(BucketOf, ABucketIsItsOwnBucket) {
  for (const int64_t width : {64, 768, 4096}) {
    for (int64_t tokens = 1; tokens < 5000; ++tokens) {
      const Problem bucket = bucket_of(linear(tokens, width, width));
      ASSERT_GE(bucket.n, tokens);
      ASSERT_EQ(bucket_of(bucket), bucket);
    }
  }
}

TEST(BucketOf, SomeProblemsHaveNoBucket) {
  Problem batched = linear(100);
  batched.batch = 2;
  Problem without_tokens = linear(100);
  without_tokens.tokens = Tokens::kNeither;
  Problem adjacent_in_b = linear(100);
  adjacent_in_b.op_b = CUBLAS_OP_T;
  Problem adjacent_in_a = weight_gradient(100);
  adjacent_in_a.op_a = CUBLAS_OP_T;
  for (const Problem& problem :
       {linear(1), batched, without_tokens, adjacent_in_b, adjacent_in_a}) {
    EXPECT_EQ(bucket_of(problem), problem);
    EXPECT_EQ(at_edge(problem), problem);
  }
}

TEST(EstimatedTime, FollowsTheWeightForFewTokensAndTheProductsForMany) {
  EXPECT_NEAR(estimated_microseconds(linear(2)) / estimated_microseconds(linear(1)), 1, 0.01);
  EXPECT_DOUBLE_EQ(estimated_microseconds(linear(16384)) / estimated_microseconds(linear(8192)), 2);
}

}  // namespace
}  // namespace ltmatmul::lt
