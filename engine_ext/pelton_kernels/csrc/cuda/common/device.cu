// What the launchers ask of the driver.
#include <cudaTypedefs.h>

#include "common/tma.cuh"

namespace pelton {
namespace {

__global__ void probe() {}

struct Axis {
  int size, box, stride_bytes;
};

CUtensorMap encode_map(const void* data, CUtensorMapDataType type,
                       std::initializer_list<Axis> axes) {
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
  const auto swizzling = type == CU_TENSOR_MAP_DATA_TYPE_BFLOAT16 ? CU_TENSOR_MAP_SWIZZLE_128B
                                                                  : CU_TENSOR_MAP_SWIZZLE_NONE;
  const CUresult status =
      encode(&map, type, rank, const_cast<void*>(data), sizes, strides + 1, box, steps,
             CU_TENSOR_MAP_INTERLEAVE_NONE, swizzling, CU_TENSOR_MAP_L2_PROMOTION_L2_256B,
             CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  if (status != CUDA_SUCCESS) {
    throw std::runtime_error("cuTensorMapEncodeTiled failed with " + std::to_string(status));
  }
  return map;
}

CUtensorMap encode_map(const Matrix& matrix, std::initializer_list<Axis> axes) {
  return encode_map(matrix.data, CU_TENSOR_MAP_DATA_TYPE_BFLOAT16, axes);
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

CUtensorMap panel_map(const Matrix& matrix, int box_rows, int box_panels) {
  const int row_bytes = matrix.columns * sizeof(bf16);
  return encode_map(matrix, {{kPanelWidth, kPanelWidth},
                             {matrix.rows, box_rows, row_bytes},
                             {matrix.columns / kPanelWidth, box_panels, kPanelRowBytes}});
}

CUtensorMap shuffled_panel_map(const Matrix& matrix, int box_rows) {
  const int row_bytes = matrix.columns * sizeof(bf16);
  return encode_map(matrix, {{matrix.columns, kPanelWidth},
                             {2, 2, row_bytes},
                             {4, 4, 8 * row_bytes},
                             {4, 4, 2 * row_bytes},
                             {matrix.rows / 32, box_rows / 32, 32 * row_bytes}});
}

CUtensorMap line_map(const Matrix& lines) {
  const int line_bytes = lines.columns * sizeof(bf16);
  return encode_map(lines, {{lines.columns, kPanelWidth}, {lines.rows, kPageTokens, line_bytes}});
}

CUtensorMap line_map(const KvCache& kv) {
  if (kv.is_fp8) return {};
  const int lines = kv.pages * kv.heads * 2 * kPageTokens;
  return line_map(Matrix{static_cast<bf16*>(kv.data), lines, kv.head_size});
}

CUtensorMap run_map(const void* data, int unit_bytes, Extent units, Extent rows) {
  const int words = unit_bytes / sizeof(uint32_t);
  return encode_map(data, CU_TENSOR_MAP_DATA_TYPE_UINT32,
                    {{words, words},
                     {units.all, units.box, unit_bytes},
                     {rows.all, rows.box, units.all * unit_bytes}});
}

}  // namespace pelton
