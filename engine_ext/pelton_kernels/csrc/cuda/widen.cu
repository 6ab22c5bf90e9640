// widen: an FP8 matrix as bf16, for products too large to widen it on the way.
// Bound: memory bandwidth, 3 bytes a value.
#include "fp8.cuh"

namespace pelton {
namespace {

constexpr int kThreads = 256;

__global__ void widen_kernel(Matrix matrix, bf16* out) {
  const int64_t row = int64_t(blockIdx.x) * matrix.columns;
  const Fp8Scale scale(matrix.scales + blockIdx.x);
#pragma unroll 4
  for (int column = threadIdx.x * 8; column < matrix.columns; column += kThreads * 8) {
    const fp8* source = static_cast<const fp8*>(matrix.data) + row + column;
    store(out + row + column, scale.widen(__ldcs(reinterpret_cast<const uint2*>(source))));
  }
  __threadfence();  // a projection reads its weights before it waits for its inputs
  __syncthreads();
}

}  // namespace

void widen(const Matrix& matrix, bf16* out, cudaStream_t stream) {
  launch<widen_kernel>({dim3(matrix.rows), kThreads, 0, 1, /*starts_early=*/false}, stream, matrix,
                       out);
}

}  // namespace pelton
