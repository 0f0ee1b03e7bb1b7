// Faults of cuBLASLt and of the CUDA runtime, as exceptions.
#pragma once

#include <cublasLt.h>
#include <cuda_runtime_api.h>

#include <stdexcept>
#include <string>

#include "lt/problem.h"

namespace ltmatmul::lt {

class LibraryError : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

inline void require(cublasStatus_t status, const char* call, const Problem* problem = nullptr) {
  if (status == CUBLAS_STATUS_SUCCESS) return;
  cudaGetLastError();  // or the next launch in this thread would report this failure as its own
  throw LibraryError(std::string(call) + " failed with " + cublasLtGetStatusName(status) +
                     " in cuBLASLt " + std::to_string(cublasLtGetVersion()) +
                     (problem != nullptr ? " for the " + to_string(*problem) : ""));
}

inline void require(cudaError_t status, const char* call) {
  if (status == cudaSuccess) return;
  cudaGetLastError();
  throw LibraryError(std::string(call) + " failed: " + cudaGetErrorString(status));
}

}  // namespace ltmatmul::lt
