#include "lt/error.h"

#include <gtest/gtest.h>

#include <string>

#include "problems.h"

namespace ltmatmul::lt {
namespace {

TEST(Require, NamesTheCallTheStatusAndTheProblem) {
  const Problem problem = linear(3);
  try {
    require(CUBLAS_STATUS_EXECUTION_FAILED, "cublasLtMatmul", &problem);
    FAIL() << "nothing was thrown";
  } catch (const LibraryError& error) {
    const std::string text = error.what();
    EXPECT_TRUE(text.starts_with("cublasLtMatmul failed with CUBLAS_STATUS_EXECUTION_FAILED"))
        << text;
    EXPECT_TRUE(text.ends_with(to_string(problem))) << text;
  }
}

TEST(Require, ThrowsOnlyOnFailure) {
  EXPECT_NO_THROW(require(CUBLAS_STATUS_SUCCESS, "call"));
  EXPECT_NO_THROW(require(cudaSuccess, "call"));
  EXPECT_THROW(require(cudaErrorInvalidValue, "call"), LibraryError);
}

}  // namespace
}  // namespace ltmatmul::lt
