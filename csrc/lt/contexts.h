// What differs between the CUDA contexts of one GPU. A green context owns only some of its
// multiprocessors.
#pragma once

#include <cublasLt.h>
#include <cuda_runtime_api.h>

#include <cstdint>
#include <mutex>
#include <optional>
#include <unordered_map>
#include <utility>

namespace ltmatmul::lt {

// The id of the thread's context. Unlike an address, an id is never given to another context. A
// thread that has no context gets the device's primary one.
uint64_t current_context(int64_t device);

// The current context's handle, shared by all threads and streams. PyTorch's getter is not used
// because it sets the stream, workspace and math mode of a cuBLAS handle on every call.
cublasLtHandle_t handle_for(int64_t device);

// How many multiprocessors the stream's kernels can run on, if the driver tells. A green context's
// stream keeps to that context's share, whichever context is current.
std::optional<int64_t> multiprocessors_of(cudaStream_t stream);

// What `make` gave when this call site first met the context. A thread that stays in one context
// takes no lock.
template <typename Make>
auto once_for_context(uint64_t id, Make make) {
  using Value = decltype(make());
  thread_local std::optional<std::pair<uint64_t, Value>> last;
  if (!last || last->first != id) {
    static std::mutex mutex;
    static auto* const values = new std::unordered_map<uint64_t, Value>;  // outlives all threads
    const std::lock_guard lock(mutex);
    if (!values->contains(id)) values->emplace(id, make());
    last = {id, values->at(id)};
  }
  return last->second;
}

// Lets this thread load kernels and create handles while a CUDA graph is being captured.
class RelaxedCapture {
 public:
  RelaxedCapture() { cudaThreadExchangeStreamCaptureMode(&mode_); }
  ~RelaxedCapture() { cudaThreadExchangeStreamCaptureMode(&mode_); }
  RelaxedCapture(const RelaxedCapture&) = delete;
  RelaxedCapture& operator=(const RelaxedCapture&) = delete;

 private:
  cudaStreamCaptureMode mode_ = cudaStreamCaptureModeRelaxed;
};

}  // namespace ltmatmul::lt
