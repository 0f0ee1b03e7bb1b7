#include <cudaTypedefs.h>

#include <array>

#include "kernels/gemm/hopper/launch.h"
#include "kernels/gemm/hopper/pipeline.cuh"
#include "kernels/launch.cuh"

namespace ltmatmul::kernels::hopper {
namespace {

// Asking the runtime spares a link to the driver, which a machine that only builds may lack.
PFN_cuTensorMapEncodeTiled_v12000 find_encoder() {
  void* function = nullptr;
  const cudaError_t status = cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &function,
                                                              12000, cudaEnableDefault, nullptr);
  return status == cudaSuccess ? reinterpret_cast<PFN_cuTensorMapEncodeTiled_v12000>(function)
                               : nullptr;
}

PFN_cuTensorMapEncodeTiled_v12000 encoder() {
  static const auto function = find_encoder();
  return function;
}

}  // namespace

bool is_available(const Queue& queue) {
  return built_for_hopper() && queue.compute_capability == 90 && encoder() != nullptr;
}

CUtensorMap Mapper::map(const Rows& matrix, Shape shape, Shape box, int element_bytes) {
  CUtensorMap map{};
  if (matrix.data == nullptr) return map;
  const std::array sizes{static_cast<cuuint64_t>(shape.columns),
                         static_cast<cuuint64_t>(shape.rows)};
  const auto stride = static_cast<cuuint64_t>(matrix.ld * element_bytes);
  const std::array box_sizes{static_cast<cuuint32_t>(box.columns),
                             static_cast<cuuint32_t>(box.rows)};
  const std::array<cuuint32_t, 2> steps{1, 1};
  const CUresult result = encoder()(
      &map, element_bytes == 1 ? CU_TENSOR_MAP_DATA_TYPE_UINT8 : CU_TENSOR_MAP_DATA_TYPE_UINT16, 2,
      matrix.data, sizes.data(), &stride, box_sizes.data(), steps.data(),
      CU_TENSOR_MAP_INTERLEAVE_NONE,
      box.columns * element_bytes == 64 ? CU_TENSOR_MAP_SWIZZLE_64B : CU_TENSOR_MAP_SWIZZLE_128B,
      CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  if (result != CUDA_SUCCESS) status_ = cudaErrorInvalidValue;
  return map;
}

cudaError_t launch_clusters(const void* kernel, const Grid& grid, const Queue& queue,
                            const void* parameter) {
  if (grid.blocks > std::numeric_limits<int32_t>::max()) return cudaErrorInvalidConfiguration;
  // Always the most, so that threads that launch with different sizes do not undo each other.
  const cudaError_t status = cudaFuncSetAttribute(
      kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, kBufferAlignment + kMostBufferBytes);
  if (status != cudaSuccess) return status;

  std::array<cudaLaunchAttribute, 2> attributes{};
  attributes[0].id = cudaLaunchAttributeProgrammaticStreamSerialization;
  attributes[0].val.programmaticStreamSerializationAllowed = 1;
  attributes[1].id = cudaLaunchAttributeClusterDimension;
  attributes[1].val.clusterDim = {static_cast<unsigned>(grid.cluster), 1, 1};
  cudaLaunchConfig_t config{};
  config.gridDim = dim3(static_cast<unsigned>(grid.blocks));
  config.blockDim = dim3(grid.threads);
  config.dynamicSmemBytes = kBufferAlignment + grid.buffer_bytes;
  config.stream = queue.stream;
  config.attrs = attributes.data();
  config.numAttrs = attributes.size();
  void* parameters = const_cast<void*>(parameter);
  return cudaLaunchKernelExC(&config, kernel, &parameters);
}

}  // namespace ltmatmul::kernels::hopper
