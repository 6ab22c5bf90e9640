// The gated delta rule for one page of positions, on the tensor cores.
//
// With S the state before the page, and d(i, j) the product of the decays after position j up to i:
//
//   r[i]   = v[i] - d(i) * k[i] S
//   c[i]   = strength[i] * (r[i] - sum[j < i] d(i, j) * (k[i] · k[j]) * c[j])
//   out[i] = d(i) * q[i] S + sum[j <= i] d(i, j) * (q[i] · k[j]) * c[j]
//   S      = d(last) * S + sum[j] d(last, j) * k[j].T c[j]
//
// The second line makes c a triangular matrix times r. That matrix needs no state, so one warp
// works it out for its block, while others do so for other pages.
//
// Pages start at fixed positions, and later positions enter only as zeros. So a position has the
// same bits however much of its page is there. GEMMs take float16, which has three more bits than
// bf16, and the state stays float32.
#pragma once

#include <cuda_fp16.h>

#include "ssm/recurrence.cuh"

namespace pelton::delta {

using namespace recurrence;

constexpr int kSize = 128;  // of a key, and of a value

// What a block reads of one position. Its length spreads a column over all banks.
struct alignas(16) Staged {
  __half k[kSize], q[kSize];
  __half2 v[kBlockColumns / 2];
  float log_decay, strength, unused[2];  // the logarithm is to base 2
};
static_assert(sizeof(Staged) % 128 == 16);

using Page = Staged[kPageTokens];

// Saturates, so that a value past float16's range leaves no NaN in the state.
__device__ inline uint32_t pack_halves(float low, float high) {
  uint32_t bits;
  asm("cvt.rn.satfinite.f16x2.f32 %0, %1, %2;" : "=r"(bits) : "f"(high), "f"(low));
  return bits;
}

// sums[16 x 16] += a[16 x 16] * b[16 x 16]. The first two words of b are its left half.
__device__ inline void mma_halves(float (*sums)[4], const Fragment& a, const Fragment& b) {
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    asm("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32"
        " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
        : "+f"(sums[i][0]), "+f"(sums[i][1]), "+f"(sums[i][2]), "+f"(sums[i][3])
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[2 * i]), "r"(b[2 * i + 1]));
  }
}

// Makes 16 columns of sums the left operand of another GEMM.
__device__ inline void round_sums(Fragment& out, const float (*sums)[4]) {
#pragma unroll
  for (int i = 0; i < 4; ++i)
    out[i] = pack_halves(sums[i / 2][i % 2 * 2], sums[i / 2][i % 2 * 2 + 1]);
}

// A warp's 16 columns of a state, as the rows of sums: a lane's two are neighbours.
using State = float[kSize / 8][4];

// Sixteen values of each position's k and q, as right operands with a column for each position.
__device__ inline void load_keys(Fragment& k, Fragment& q, const Page& page, int step) {
  const int lane = threadIdx.x % 32, column = step * 16 + lane / 8 % 2 * 8;
  const Staged& own = page[lane % 8 + lane / 16 * 8];
  load_matrices(k, shared_address(own.k + column));
  load_matrices(q, shared_address(own.q + column));
}

// All that a page needs of its k, q, decays and strengths alone. It lies in shared memory.
class PageFactors {
 public:
  // By one warp.
  __device__ void work_out(const Page& page) {
    const int lane = threadIdx.x % 32;
    const float log = sum_up_to_lane(page[lane % kPageTokens].log_decay);
    const float to_last = between(log, __shfl_sync(kAllLanes, log, kPageTokens - 1));
    if (lane < kPageTokens) decays_[lane] = {exp2_fast(log), to_last};
    compare(page, log);
    __syncwarp();
    if (lane < kPageTokens) invert(page);
  }

  // By each warp, for its columns. The state moves on only if the page is whole.
  __device__ void apply(const Page& page, bool is_whole, State& state, ByPosition& out) const {
    const int lane = threadIdx.x % 32;
    ByPosition known = {}, corrections = {};
    Fragment left, right;
#pragma unroll
    for (int step = 0; step < kSize / 16; ++step) {
      Fragment q;
      round_sums(left, state + 2 * step);
      load_keys(right, q, page, step);
      mma_halves(known, left, right);
      mma_halves(out, left, q);
    }
#pragma unroll
    for (int n = 0; n < 8; ++n) {
      const int half = n / 4, i = n % 4, position = position_of(half, i);
      const float2 v = __half22float2(page[position].v[threadIdx.x / 4]);
      const float kept = decays_[position].from_start;
      known[half][i] = __fmaf_rn(-kept, known[half][i], i < 2 ? v.x : v.y);
      out[half][i] = __fmul_rn(out[half][i], kept);
    }
    round_sums(left, known);
    load_transposed_matrices(right, shared_address(solver_[lane % 16] + lane / 16));
    mma_halves(corrections, left, right);
    round_sums(left, corrections);
    const Pack scores = scores_[lane];
    mma_halves(out, left, scores.pairs);
    if (is_whole) advance(page, corrections, state);
  }

 private:
  struct alignas(8) Decays {
    float from_start, to_last;
  };

  // k · k and q · k with their decays, less what a position cannot see.
  __device__ void compare(const Page& page, float log) {
    ByPosition overlaps = {}, scores = {};
#pragma unroll
    for (int step = 0; step < kSize / 16; ++step) {
      Fragment k, q;
      load_keys(k, q, page, step);
      mma_halves(overlaps, {k[0], k[2], k[1], k[3]}, k);
      mma_halves(scores, {q[0], q[2], q[1], q[3]}, k);
    }
#pragma unroll
    for (int n = 0; n < 8; ++n) {
      const int half = n / 4, i = n % 4, earlier = position_of(half, i),
                own = i / 2 * 8 + lane_row();
      const float apart =
          between(__shfl_sync(kAllLanes, log, own), __shfl_sync(kAllLanes, log, earlier));
      overlaps_[own][earlier / 4].at[earlier % 4] = __fmul_rn(overlaps[half][i], apart);
      scores[half][i] = earlier <= own ? __fmul_rn(scores[half][i], apart) : 0;
    }
    Fragment rounded;
    round_sums(rounded, scores);
    scores_[threadIdx.x % 32] = {{rounded[0], rounded[2], rounded[1], rounded[3]}};
  }

  // A lane finds the corrections that follow from a 1 in r at its own position.
  __device__ void invert(const Page& page) {
    const int lane = threadIdx.x % 32;
    float corrections[kPageTokens];
#pragma unroll
    for (int i = 0; i < kPageTokens; ++i) {
      float sum = i == lane;
#pragma unroll
      for (int j = 0; j < i; ++j)
        sum = __fmaf_rn(-overlaps_[i][j / 4].at[j % 4], corrections[j], sum);
      corrections[i] = __fmul_rn(sum, page[i].strength);
    }
    Pack rounded[2];
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      rounded[i / 4].pairs[i % 4] = pack_halves(corrections[2 * i], corrections[2 * i + 1]);
    }
    solver_[lane][0] = rounded[0];
    solver_[lane][1] = rounded[1];
  }

  __device__ void advance(const Page& page, ByPosition& corrections, State& state) const {
    const int lane = threadIdx.x % 32;
    const float kept = decays_[kPageTokens - 1].from_start;
#pragma unroll
    for (int i = 0; i < kSize / 2; ++i) state[i / 4][i % 4] = __fmul_rn(state[i / 4][i % 4], kept);
#pragma unroll
    for (int n = 0; n < 8; ++n) {
      float& correction = corrections[n / 4][n % 4];
      correction = __fmul_rn(correction, decays_[position_of(n / 4, n % 4)].to_last);
    }
    Fragment left, keys;
    round_sums(left, corrections);
#pragma unroll
    for (int step = 0; step < kSize / 16; ++step) {
      load_transposed_matrices(keys, shared_address(page[lane % 16].k + step * 16 + lane / 16 * 8));
      mma_halves(state + 2 * step, left, keys);
    }
  }

  // Rows end in padding, which spreads them over the banks.
  Four overlaps_[kPageTokens][kPageTokens / 4 + 1];
  Pack solver_[kPageTokens][3];  // a row for each position of r, and a column for each of c
  Pack scores_[32];              // each lane's part of a right operand
  Decays decays_[kPageTokens];
};

}  // namespace pelton::delta
