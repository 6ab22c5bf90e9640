// begin_step: enters each row's page in its block table, and looks up its token's embedding.
// Shapes: the embedding is [vocabulary, H], in bf16 or in FP8 as quant_layout.cuh has it; H is a
//         multiple of 8.
// Layout: one block per row, and a thread per 8 columns.
// Bound:  memory bandwidth; launch latency at few rows.
#include "gemm/quant/quant_layout.cuh"

namespace pelton {
namespace {

constexpr int kThreads = 256;

__global__ void begin_step_kernel(const int* tokens, const int* pending, const Batch batch,
                                  const Embedding table, float scale, const Matrix out) {
  const int row = blockIdx.x, slot = batch.slots[row];
  int token = tokens[row];
  if (threadIdx.x == 0) {
    const int64_t entry = int64_t(slot) * batch.tables.width + batch.positions[row] / kPageTokens;
    batch.tables.pages[entry] = batch.cache_rows[row] / kPageTokens;
    __threadfence();  // attention reads the tables before it waits for its inputs
  }
  __syncthreads();
  let_next_kernel_start();
  if (token < 0) token = max(pending[~token], 0);
  for (int column = threadIdx.x * 8; column < out.columns; column += kThreads * 8) {
    Pack values = table.plain ? load_pack(table.plain + int64_t(token) * out.columns + column)
                              : quant::load_fp8_weights(table.quantized, token, column);
#pragma unroll
    for (uint32_t& pair : values.pairs) {
      pair = pack(__fmul_rn(unpack(pair).x, scale), __fmul_rn(unpack(pair).y, scale));
    }
    store(out.data + int64_t(row) * out.columns + column, values);
  }
}

}  // namespace

void begin_step(const int* tokens, const int* pending, const Batch& batch, const Embedding& table,
                float scale, Matrix out) {
  // It waits for all earlier work, so later kernels may read earlier steps' results at any time.
  const Grid grid = {dim3(out.rows), kThreads, 0, 1, /*starts_early=*/false};
  launch<begin_step_kernel>(grid, tokens, pending, batch, table, scale, out);
}

}  // namespace pelton
