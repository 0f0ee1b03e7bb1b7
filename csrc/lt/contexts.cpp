#include "lt/contexts.h"

#include <cudaTypedefs.h>

#include "lt/error.h"

namespace ltmatmul::lt {
namespace {

// The library is not linked to the driver. Null where the driver is older than the version.
template <typename Function>
Function driver_function(const char* name, unsigned version = 12000) {
  void* function = nullptr;
  if (cudaGetDriverEntryPointByVersion(name, &function, version, cudaEnableDefault, nullptr) !=
      cudaSuccess) {
    cudaGetLastError();
  }
  return reinterpret_cast<Function>(function);
}

uint64_t id_of(CUcontext context) {
  static const auto get_id = driver_function<PFN_cuCtxGetId_v12000>("cuCtxGetId");
  unsigned long long id = 0;
  if (const CUresult status = get_id(context, &id); status != CUDA_SUCCESS) {
    throw LibraryError("cuCtxGetId failed with CUDA error " + std::to_string(status));
  }
  return id;
}

}  // namespace

uint64_t current_context(int64_t device) {
  static const auto get_current = driver_function<PFN_cuCtxGetCurrent_v4000>("cuCtxGetCurrent");
  CUcontext context = nullptr;
  get_current(&context);
  // cudaSetDevice would replace a green context.
  if (context == nullptr) {
    require(cudaSetDevice(static_cast<int>(device)), "cudaSetDevice");
    get_current(&context);
  }
  return id_of(context);
}

cublasLtHandle_t handle_for(int64_t device) {
  // Handles are never destroyed: nothing announces the end of a context, and after it is too late.
  return once_for_context(current_context(device), [] {
    const RelaxedCapture relaxed;
    cublasLtHandle_t handle = nullptr;
    require(cublasLtCreate(&handle), "cublasLtCreate");
    return handle;
  });
}

std::optional<int64_t> multiprocessors_of(cudaStream_t stream) {
  static const auto get_context = driver_function<PFN_cuStreamGetCtx_v9020>("cuStreamGetCtx");
  CUcontext context = nullptr;
  if (get_context(stream, &context) != CUDA_SUCCESS) return std::nullopt;
  return once_for_context(id_of(context), [&]() -> std::optional<int64_t> {
    const auto get = driver_function<PFN_cuCtxGetDevResource_v12040>("cuCtxGetDevResource", 12040);
    const RelaxedCapture relaxed;
    CUdevResource resource{};
    if (get == nullptr || get(context, &resource, CU_DEV_RESOURCE_TYPE_SM) != CUDA_SUCCESS) {
      return std::nullopt;
    }
    return resource.sm.smCount;
  });
}

}  // namespace ltmatmul::lt
