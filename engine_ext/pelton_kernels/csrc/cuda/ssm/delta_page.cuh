// The gated delta rule for one page of positions, on the tensor cores.
//
// With S the state before the page, and d(i, j) the product of the decays after position j up to i:
//
//   c[i]   = strength[i] * (v[i] - d(i) * k[i] S - sum[j < i] d(i, j) * (k[i] · k[j]) * c[j])
//   out[i] = d(i) * q[i] S + sum[j <= i] d(i, j) * (q[i] · k[j]) * c[j]
//   S      = d(last) * S + sum[j] d(last, j) * k[j].T c[j]
//
// Pages start at fixed positions, and later positions enter only as zeros. So a position has the
// same bits however much of its page is there. GEMMs take TF32, and the state stays float32.
#pragma once

#include "ssm/recurrence.cuh"

namespace pelton::delta {

using namespace recurrence;

constexpr int kSize = 128;  // of a key, and of a value

// What a block reads of one position. Its length spreads both ways of reading over all banks.
struct Staged {
  Four k[kSize / 4], q[kSize / 4];
  float2 v[kBlockColumns / 2];
  float log_decay, strength, unused[2];  // the logarithm is to base 2
};
static_assert(sizeof(Staged) % 128 == 16);

using Page = Staged[kPageTokens];

__device__ inline float to_tf32(float value) {
  uint32_t bits;
  asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(bits) : "f"(value));
  return __uint_as_float(bits);
}

// sums[16 x 8] += a[16 x 8] * b[8 x 8]. `a` is laid out as sums are, and b's rows are its columns.
__device__ inline void mma_tf32(float (&sums)[4], const float (&a)[4], float b0, float b1) {
  const auto bits = [](float value) { return __float_as_uint(value); };
  asm("mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32"
      " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
      : "r"(bits(a[0])), "r"(bits(a[2])), "r"(bits(a[1])), "r"(bits(a[3])), "r"(bits(b0)),
        "r"(bits(b1)));
}

// A warp's 16 columns of a state, as the rows of sums: a lane's two are neighbours. Column n of
// block b is key 32 * (b / 4) + 4 * n + b % 4.
using State = float[kSize / 8][4];

// One warp's way through a page.
class PageRule {
 public:
  __device__ PageRule(const Page& page, const State& state) : page_(page) {
    logs_ = sum_up_to_lane(page[threadIdx.x % kPageTokens].log_decay);
    ByPosition overlaps = {}, scores = {};
    multiply(state, overlaps, scores);
    decay(overlaps, scores);
    solve(overlaps);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
#pragma unroll
      for (int earlier = 0; earlier <= half; ++earlier) {
        mma_tf32(out[half], corrections_[earlier], scores[earlier][2 * half],
                 scores[earlier][2 * half + 1]);
      }
    }
  }

  // Only for a page that is whole.
  __device__ void advance(State& state) const {
    const float last = log_at(kPageTokens - 1), kept = exp2_fast(last);
#pragma unroll
    for (int i = 0; i < kSize / 2; ++i) state[i / 4][i % 4] = __fmul_rn(state[i / 4][i % 4], kept);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      float left[4];
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const float factor = between(last, log_at(position_of(half, i)));
        left[i] = to_tf32(__fmul_rn(corrections_[half][i], factor));
      }
#pragma unroll
      for (int block = 0; block < kSize / 8; ++block) {
        const auto key = [&](int i) {
          const Four four = page_[position_of(half, i)].k[block / 4 * 8 + lane_row()];
          return four.at[block % 4];
        };
        mma_tf32(state[block], left, key(0), key(1));
      }
    }
  }

  ByPosition out = {};

 private:
  __device__ float log_at(int position) const { return __shfl_sync(kAllLanes, logs_, position); }

  // k S, q S, and with a row for each position too, k · k and q · k.
  __device__ void multiply(const State& state, ByPosition& overlaps, ByPosition& scores) {
#pragma unroll
    for (int first = 0; first < kSize / 8; first += 4) {
      Four keys[4], queries[4];
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const Staged& own = page_[i / 2 * 8 + lane_row()];
        keys[i] = own.k[2 * first + position_of(0, i)];
        queries[i] = own.q[2 * first + position_of(0, i)];
      }
#pragma unroll
      for (int b = 0; b < 4; ++b) {
        const float k[] = {keys[0].at[b], keys[1].at[b], keys[2].at[b], keys[3].at[b]};
        const float q[] = {queries[0].at[b], queries[1].at[b], queries[2].at[b], queries[3].at[b]};
#pragma unroll
        for (int half = 0; half < 2; ++half) {
          mma_tf32(corrections_[half], state[first + b], k[2 * half], k[2 * half + 1]);
          mma_tf32(out[half], state[first + b], q[2 * half], q[2 * half + 1]);
          mma_tf32(overlaps[half], k, k[2 * half], k[2 * half + 1]);
          mma_tf32(scores[half], q, k[2 * half], k[2 * half + 1]);
        }
      }
    }
  }

  // Also takes in v and the strengths, and drops what a position cannot see.
  __device__ void decay(ByPosition& overlaps, ByPosition& scores) {
#pragma unroll
    for (int n = 0; n < 8; ++n) {
      const int half = n / 4, i = n % 4, column = position_of(half, i),
                line = i / 2 * 8 + lane_row();
      const float log = log_at(column), kept = exp2_fast(log), apart = between(log, log_at(line));
      const float strength = page_[column].strength;
      const float2 v = page_[column].v[threadIdx.x / 4];
      float &correction = corrections_[half][i], &overlap = overlaps[half][i];
      correction = __fmul_rn(__fmaf_rn(-kept, correction, i < 2 ? v.x : v.y), strength);
      out[half][i] = __fmul_rn(out[half][i], kept);
      overlap = line < column ? __fmul_rn(__fmul_rn(overlap, apart), strength) : 0;
      scores[half][i] = column <= line ? to_tf32(__fmul_rn(scores[half][i], apart)) : 0;
    }
  }

  // Each correction is final in turn, and is taken off those that follow.
  __device__ void solve(const ByPosition& overlaps) {
#pragma unroll
    for (int j = 0; j < kPageTokens - 1; ++j) {
      const auto known = [&](int column) {
        return __shfl_sync(kAllLanes, corrections_[j / 8][2 * column + j % 2], j % 8 / 2, 4);
      };
      const float both[] = {known(0), known(1)};
#pragma unroll
      for (int n = j / 8 * 2; n < 4; ++n) {
        const float overlap =
            __shfl_sync(kAllLanes, overlaps[n / 2][j / 8 * 2 + n % 2], j % 8 * 4 + threadIdx.x % 4);
#pragma unroll
        for (int column = 0; column < 2; ++column) {
          float& correction = corrections_[n / 2][2 * column + n % 2];
          correction = __fmaf_rn(-overlap, both[column], correction);
        }
      }
    }
#pragma unroll
    for (int n = 0; n < 8; ++n) corrections_[n / 4][n % 4] = to_tf32(corrections_[n / 4][n % 4]);
  }

  const Page& page_;
  float logs_;  // of the decays up to the lane's position
  ByPosition corrections_ = {};
};

}  // namespace pelton::delta
