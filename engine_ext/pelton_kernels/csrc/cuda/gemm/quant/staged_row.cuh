// One row of activations in shared memory, where it is normed and rounded to FP8 for a GEMM.
#pragma once

#include "common/row_values.cuh"

namespace pelton {

constexpr int kWidestNormedRow = 16384;
constexpr int kFp8PanelInputs = kPanelRowBytes;

// The first `threads` threads of a block call each method together. The row lies as panels of one
// row, with zeros after it, and the norm's weights follow. dense_gemm_sm90 norms in registers
// instead, which hold a row of only 4,096.
class StagedRow {
 public:
  __host__ __device__ static int bytes(int width, const Norm& norm) {
    const int rows = norm.float_weight ? 3 : norm.weight ? 2 : 1;
    return rows * ceil_div(width * sizeof(bf16), kSwizzleSpan) * kSwizzleSpan;
  }

  // Safe before the kernel waits for its inputs.
  __device__ StagedRow(uint32_t memory, int width, const Norm& norm, int threads)
      : row_(memory), width_(width), threads_(threads), norm_(norm) {
    if (norm.weight) copy(norm.weight, weights(0));
    if (norm.float_weight) {
      copy(norm.float_weight, weights(0));
      copy(norm.float_weight + 4, weights(1));
    }
  }

  // Each thread may then read what it has itself loaded.
  __device__ void load(const bf16* x) const {
    __shared__ float chunk_sums[kWidestNormedRow / kChunkColumns];
    copy(x, row_);
    commit_copies();
    wait_for_copies<0>();
    if (!norm_.exists()) return;
    for_each_pack([&](int column) {
      chunk_sums[column / kChunkColumns] = sum_chunk_squares(at(row_, column));
    });
    sync();
    float squares = 0;
#pragma unroll 8
    for (int i = 0; i < chunks(); ++i) squares = __fadd_rn(squares, chunk_sums[i]);
    const float scale = inverse_rms(squares, width_, norm_);
    for_each_pack([&](int column) {
      at(row_, column) = (Values::of(at(row_, column)) * scale * weights_at(column)).rounded();
    });
  }

  // Calls keep(column, 16 bytes) with the inputs in the order of a piece's (quant_layout.cuh),
  // which may write over the row from its start. Returns the row's scale.
  template <class Keep>
  __device__ float round(Keep keep) const {
    const float scale = fmaxf(__fmul_rn(peak(), 1.0f / 448), 1e-30f), inverse = __frcp_rn(scale);
    const int padded = ceil_div(width_, kFp8PanelInputs) * kFp8PanelInputs;
    for (int first = 0; first < padded; first += threads_ * 16) {
      const int column = first + threadIdx.x * 16, read = min(column, padded - 16);
      const Pack halves[] = {at(row_, read), at(row_, read + 8)};
      Pack rounded = {};
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        const auto [low, high] = unpack(halves[i % 2].pairs[i / 2]);
        const uint32_t pair = to_fp8({__fmul_rn(low, inverse), __fmul_rn(high, inverse)});
        rounded.pairs[i / 2] |= pair << i % 2 * 16;
      }
      sync();
      if (column < padded) keep(column, rounded);
    }
    return scale;
  }

  __device__ void sync() const { asm volatile("bar.sync 1, %0;" ::"r"(threads_) : "memory"); }

 private:
  __device__ static Pack& at(uint32_t start, int column) {
    return *shared_pointer<Pack>(swizzle(start + column * sizeof(bf16)));
  }

  __device__ int chunks() const { return ceil_div(width_, kChunkColumns); }

  // Of 8 weights in float32, each half has a row of its own.
  __device__ uint32_t weights(int half) const { return row_ + (1 + half) * bytes(width_, {}); }

  __device__ Values weights_at(int column) const {
    if (norm_.weight) return Values::of(at(weights(0), column));
    const Pack halves[] = {at(weights(0), column), at(weights(1), column)};
    Values out;
#pragma unroll
    for (int i = 0; i < 8; ++i) out.at[i] = __uint_as_float(halves[i / 4].pairs[i % 4]);
    return out;
  }

  template <class Visit>
  __device__ void for_each_pack(Visit visit) const {
#pragma unroll 2
    for (int column = threadIdx.x * 8; column < chunks() * kChunkColumns; column += threads_ * 8) {
      visit(column);
    }
  }

  template <class Element>
  __device__ void copy(const Element* source, uint32_t target) const {
    for_each_pack([&](int column) {
      copy_async(swizzle(target + column * sizeof(bf16)), source + min(column, width_ - 8),
                 column < width_);
    });
  }

  __device__ float peak() const {
    __shared__ float of_warps[8];
    float own = 0;
    for_each_pack([&](int column) {
      const Pack values = at(row_, column);
#pragma unroll
      for (uint32_t pair : values.pairs) {
        own = fmaxf(own, fmaxf(fabsf(unpack(pair).x), fabsf(unpack(pair).y)));
      }
    });
    // Floats that are not negative are ordered as their bits are.
    const auto of_warp = [](float value) {
      return __uint_as_float(__reduce_max_sync(kAllLanes, __float_as_uint(value)));
    };
    of_warps[threadIdx.x / 32] = of_warp(own);
    sync();
    return of_warp(of_warps[threadIdx.x & (threads_ / 32 - 1)]);
  }

  uint32_t row_;
  int width_, threads_;  // whole warps; to round, 128 or 256
  Norm norm_;
};

}  // namespace pelton
