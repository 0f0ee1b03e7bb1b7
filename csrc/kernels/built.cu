#include "kernels/built.h"

namespace ltmatmul::kernels {
namespace {

__device__ char marker;  // asking for its address loads this file's code

}  // namespace

bool is_built_for_current_device() {
  void* address = nullptr;
  const cudaError_t status = cudaGetSymbolAddress(&address, marker);
  if (status != cudaSuccess) cudaGetLastError();
  // Any other failure, such as a lack of memory, is the launch's to report.
  return status != cudaErrorNoKernelImageForDevice;
}

}  // namespace ltmatmul::kernels
