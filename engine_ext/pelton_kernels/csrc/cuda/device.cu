// What the launchers ask of the driver.
#include <cudaTypedefs.h>

#include "tma.cuh"

namespace pelton {
namespace {

__global__ void probe() {}

struct Axis {
  int size, box, stride_bytes;
};

CUtensorMap encode_map(const bf16* matrix, std::initializer_list<Axis> axes) {
  CUtensorMap map = {};
  if (!device().hopper) return map;
  // Looked up at run time, so that the library links on a machine with no driver.
  static const auto encode = [] {
    void* function;
    check(cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &function, 12000,
                                           cudaEnableDefault));
    return reinterpret_cast<PFN_cuTensorMapEncodeTiled_v12000>(function);
  }();
  cuuint64_t sizes[5], strides[5];
  cuuint32_t box[5], steps[5], rank = 0;
  for (const Axis& axis : axes) {
    sizes[rank] = axis.size;
    strides[rank] = axis.stride_bytes;
    box[rank] = axis.box;
    steps[rank++] = 1;
  }
  const CUresult status =
      encode(&map, CU_TENSOR_MAP_DATA_TYPE_BFLOAT16, rank, const_cast<bf16*>(matrix), sizes,
             strides + 1, box, steps, CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B,
             CU_TENSOR_MAP_L2_PROMOTION_L2_256B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  if (status != CUDA_SUCCESS) {
    throw std::runtime_error("cuTensorMapEncodeTiled failed with " + std::to_string(status));
  }
  return map;
}

}  // namespace

const Device& device() {
  static const Device found = [] {
    cudaFuncAttributes attributes;
    check(cudaFuncGetAttributes(&attributes, probe));
    int index, multiprocessors;
    check(cudaGetDevice(&index));
    check(cudaDeviceGetAttribute(&multiprocessors, cudaDevAttrMultiProcessorCount, index));
    return Device{attributes.ptxVersion == 90, multiprocessors};
  }();
  return found;
}

CUtensorMap panel_map(const bf16* matrix, int rows, int columns, int box_rows, int box_panels) {
  const int row_bytes = columns * sizeof(bf16);
  return encode_map(matrix, {{kPanelWidth, kPanelWidth},
                             {rows, box_rows, row_bytes},
                             {columns / kPanelWidth, box_panels, kPanelRowBytes}});
}

CUtensorMap shuffled_panel_map(const bf16* matrix, int rows, int columns, int box_rows) {
  const int row_bytes = columns * sizeof(bf16);
  return encode_map(matrix, {{columns, kPanelWidth},
                             {2, 2, row_bytes},
                             {4, 4, 8 * row_bytes},
                             {4, 4, 2 * row_bytes},
                             {rows / 32, box_rows / 32, 32 * row_bytes}});
}

}  // namespace pelton
