// dequantize: a quantized matrix as bf16, for GEMMs too large to dequantize it on the way.
//        It leaves out the row scales.
// Bound: memory bandwidth, up to 3 bytes a value.
#include "gemm/quant/quant_layout.cuh"

namespace pelton {
namespace {

constexpr int kThreads = 256;

// One block per strip.
template <Coding kCoding>
__global__ void dequantize_kernel(QuantMatrix matrix, bf16* out) {
  using namespace quant;
  const int lane = threadIdx.x % 32, strip = blockIdx.x;
  bf16* rows = out + (int64_t(strip) * kStripRows + lane / 4 * 2) * matrix.columns + lane % 4 * 8;
#pragma unroll 2
  for (int index = threadIdx.x / 32; index < strip_pieces(matrix); index += kThreads / 32) {
    const Pack piece = piece_of(matrix, strip, index)[lane];
#pragma unroll
    for (int i = 0; i < piece_chunks(kCoding); ++i) {
      const int chunk = index * piece_chunks(kCoding) + i;
      const Dequantizer<kCoding> dequantizer(record_of(matrix, strip, group_of(matrix, chunk)),
                                             matrix.record_bytes);
      Fragment first, second;
      dequantizer.dequantize(first, piece, 2 * i);
      dequantizer.dequantize(second, piece, 2 * i + 1);
#pragma unroll
      for (int row = 0; row < 2; ++row) {
        store(rows + row * matrix.columns + chunk * kChunkInputs,
              transposed({{first[row], first[row + 2], second[row], second[row + 2]}}));
      }
    }
  }
  // The GEMM reads its weights before it waits for its inputs.
  __threadfence();
  __syncthreads();
}

}  // namespace

void dequantize(const QuantMatrix& matrix, bf16* out) {
  const Grid grid = {dim3(matrix.rows / quant::kStripRows), kThreads, 0, 1,
                     /*starts_early=*/false};
  quant::with_coding(matrix.coding,
                     [&](auto coding) { launch<dequantize_kernel<coding()>>(grid, matrix, out); });
}

}  // namespace pelton
