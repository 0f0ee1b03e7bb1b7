#include "lt/contexts.h"

#include <gtest/gtest.h>

#include <atomic>
#include <thread>
#include <vector>

#include "lt/error.h"

namespace ltmatmul::lt {
namespace {

TEST(OnceForContext, ThreadsShareOneValueForEachContext) {
  std::atomic<int> made = 0;
  const auto value_in = [&](uint64_t id) {
    return once_for_context(id, [&] {
      ++made;
      return 10 * id;
    });
  };
  std::vector<std::thread> threads(4);
  for (std::thread& thread : threads) {
    thread = std::thread([&] {
      for (const uint64_t id : {0, 1, 1, 2, 1, 0}) EXPECT_EQ(value_in(id), 10 * id);
    });
  }
  for (std::thread& thread : threads) thread.join();
  EXPECT_EQ(made, 3);
}

TEST(OnceForContext, AFailureIsNotRemembered) {
  const auto value_in = [](uint64_t id, int value) {
    return once_for_context(id, [&] { return value > 0 ? value : throw LibraryError("fault"); });
  };
  EXPECT_EQ(value_in(1, 10), 10);
  EXPECT_THROW(value_in(2, 0), LibraryError);
  EXPECT_EQ(value_in(2, 20), 20);
  EXPECT_EQ(value_in(1, 30), 10);
}

}  // namespace
}  // namespace ltmatmul::lt
