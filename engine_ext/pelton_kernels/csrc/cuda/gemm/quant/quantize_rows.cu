// quantize_rows: rms_norm(x) in FP8, for quant_gemm_sm90. Each row has its own scale, which is its
//         peak / 448. The norm is optional.
// Layout: one block per row, which it pads with zeros to a multiple of 128.
// Bound:  memory bandwidth; launch latency at few rows.
#include "gemm/quant/staged_row.cuh"

namespace pelton {
namespace {

constexpr int kThreads = 256;

__global__ void quantize_rows_kernel(const Matrix x, const Norm norm, const QuantizedRows out) {
#if PELTON_HOPPER
  let_next_kernel_start();
  const StagedRow row(dynamic_shared_memory(), x.columns, norm, kThreads);
  wait_for_inputs();
  row.load(x.data + int64_t(blockIdx.x) * x.columns);
  uint8_t* const bytes = out.bytes + int64_t(blockIdx.x) * out.columns;
  const float scale =
      row.round([&](int column, Pack run) { *reinterpret_cast<Pack*>(bytes + column) = run; });
  if (threadIdx.x == 0) out.scales[blockIdx.x] = scale;
#endif
}

}  // namespace

void quantize_rows(const Matrix& x, Norm norm, const QuantizedRows& out) {
  require(!norm.exists() || x.columns <= kWidestNormedRow,
          "quantize_rows: a norm has at most 16,384 weights");
  const Grid grid = {dim3(x.rows), kThreads, kSwizzleSpan + StagedRow::bytes(x.columns, norm)};
  launch<quantize_rows_kernel>(grid, x, norm, out);
}

}  // namespace pelton
