#include "lt/lru_cache.h"

#include <gtest/gtest.h>

#include <memory>
#include <vector>

namespace ltmatmul::lt {
namespace {

using Cache = LruCache<int, int>;
using Keys = std::vector<int>;

Cache filled(size_t capacity, const Keys& keys) {
  Cache cache(capacity);
  for (const int key : keys) cache.put(key, 10 * key);
  return cache;
}

Keys keys_of(Cache& cache) {
  Keys keys;
  for (int key = 0; key < 2000; ++key) {
    if (cache.find(key) != nullptr) keys.push_back(key);
  }
  return keys;
}

TEST(LruCache, EvictsTheOldest) {
  Cache cache = filled(2, {1, 2, 3});
  ASSERT_EQ(keys_of(cache), (Keys{2, 3}));
  EXPECT_EQ(*cache.find(2), 20);
}

TEST(LruCache, FindingCountsAsUse) {
  Cache cache = filled(2, {1, 2});
  cache.find(1);
  cache.put(3, 30);
  EXPECT_EQ(keys_of(cache), (Keys{1, 3}));
}

TEST(LruCache, PuttingAgainReplacesAndCountsAsUse) {
  Cache cache = filled(2, {1, 2});
  cache.put(1, 11);
  cache.put(3, 30);
  ASSERT_EQ(keys_of(cache), (Keys{1, 3}));
  EXPECT_EQ(*cache.find(1), 11);
}

TEST(LruCache, ShrinkingKeepsTheNewest) {
  Cache cache = filled(4, {1, 2, 3, 4});
  cache.set_capacity(1);
  EXPECT_EQ(cache.capacity(), 1);
  EXPECT_EQ(keys_of(cache), Keys{4});
}

TEST(LruCache, CapacityZeroKeepsNothing) { EXPECT_EQ(filled(0, {1, 2}).size(), 0); }

TEST(LruCache, ErasingKeepsTheOrderOfTheRest) {
  Cache cache = filled(4, {1, 2, 3, 4});
  cache.erase_if([](int key) { return key % 2 == 0; });
  EXPECT_EQ(cache.size(), 2);
  cache.set_capacity(1);
  EXPECT_EQ(keys_of(cache), Keys{3});
}

TEST(LruCache, StillEvictsAfterClearing) {
  Cache cache = filled(1, {1});
  cache.clear();
  EXPECT_EQ(cache.size(), 0);
  cache.put(2, 20);
  cache.put(3, 30);
  EXPECT_EQ(keys_of(cache), Keys{3});
}

TEST(LruCache, OrderSurvivesRehashing) {
  Cache cache(1000);
  for (int key = 0; key < 1500; ++key) cache.put(key, key);
  cache.set_capacity(2);
  EXPECT_EQ(keys_of(cache), (Keys{1498, 1499}));
}

TEST(LruCache, EvictionReleasesTheValue) {
  LruCache<int, std::shared_ptr<int>> cache(1);
  const auto value = std::make_shared<int>();
  cache.put(1, value);
  EXPECT_EQ(value.use_count(), 2);
  cache.put(2, nullptr);
  EXPECT_EQ(value.use_count(), 1);
}

}  // namespace
}  // namespace ltmatmul::lt
