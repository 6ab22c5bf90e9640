// Mamba-2 for one page of positions, on the tensor cores.
//
// With S the state before the page, and d(i, j) the product of the decays after position j up to i:
//
//   out[i] = d(i) * C[i] S + D * x[i] + sum[j <= i] d(i, j) * step[j] * (C[i] · B[j]) * x[j]
//   S      = d(last) * S + sum[j] d(last, j) * step[j] * B[j].T x[j]
//
// Pages start at fixed positions, and later positions enter only as zeros. So a position has the
// same bits however much of its page is there. GEMMs take bf16, and the state stays float32.
#pragma once

#include "ssm/recurrence.cuh"

namespace pelton::mamba {

using namespace recurrence;

// What a block reads of one position. An odd count of packs spreads a column over all banks.
template <int kKeys>
struct Staged {
  Pack b[kKeys / 8], c[kKeys / 8], x[kBlockColumns / 8];
  bf16 steps[kWarps][8];  // of eight heads, among which is the warp's
  Pack unused;
};
static_assert(sizeof(Staged<128>) % 32 == 16 && sizeof(Staged<256>) % 32 == 16);

struct Head {
  int index;
  float steepness, step_bias, skip;
};

// One warp's way through a page.
template <int kKeys>
class PageRule {
 public:
  // A warp's 16 columns of a state, as the rows of sums.
  using State = float[kKeys / 8][4];

  __device__ PageRule(const Staged<kKeys>* page, const Head& head) : skip_(head.skip) {
    const Staged<kKeys>& own = page[threadIdx.x % kPageTokens];
    const int warp = threadIdx.x / 32, piece = threadIdx.x % 32 / 16;
    b_ = shared_address(own.b + piece), c_ = shared_address(own.c + piece);
    step_ = softplus(__fadd_rn(__bfloat162float(own.steps[warp][head.index % 8]), head.step_bias));
    logs_ = sum_up_to_lane(log_decay(head.steepness, step_));
    Fragment x;
    load_transposed_matrices(x, shared_address(own.x + 2 * warp + piece));
    x_[0] = x[0], x_[1] = x[2], x_[2] = x[1], x_[3] = x[3];
  }

  // Adds to zeros.
  __device__ void read(const State& state, ByPosition& out) const {
    ByPosition scores = {};  // with a row for each position too
#pragma unroll
    for (int k = 0; k < kKeys / 16; ++k) {
      Fragment b, c, s;
      load_matrices(b, b_ + 32 * k);
      load_matrices(c, c_ + 32 * k);
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        s[i] = pack(state[2 * k + i / 2][i % 2 * 2], state[2 * k + i / 2][i % 2 * 2 + 1]);
      }
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        mma(out[half], s, c[half], c[half + 2]);
        mma(scores[half], c, b[half], b[half + 2]);
      }
    }
#pragma unroll
    for (int n = 0; n < 8; ++n) {
      const int half = n / 4, i = n % 4, column = position_of(half, i);
      const int line = i / 2 * 8 + lane_row();
      const float kept = exp2_fast(at(logs_, column)), factor = weight(column, line);
      out[half][i] = __fmaf_rn(out[half][i], kept, __fmul_rn(skip_, x_at(half, i)));
      scores[half][i] = column <= line ? __fmul_rn(scores[half][i], factor) : 0;
    }
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      mma(out[half], x_, pack(scores[0][2 * half], scores[0][2 * half + 1]),
          pack(scores[1][2 * half], scores[1][2 * half + 1]));
    }
  }

  // Only for a page that is whole.
  __device__ void advance(State& state) const {
    constexpr int kLast = kPageTokens - 1;
    const float kept = exp2_fast(at(logs_, kLast));
    const auto left = [&](int half, int i) {
      return __fmul_rn(x_at(half, i), weight(position_of(half, i), kLast));
    };
    Fragment x;
#pragma unroll
    for (int i = 0; i < 4; ++i) x[i] = pack(left(i / 2, i % 2 * 2), left(i / 2, i % 2 * 2 + 1));
#pragma unroll
    for (int k = 0; k < kKeys / 16; ++k) {
      Fragment b;
      load_transposed_matrices(b, b_ + 32 * k);
#pragma unroll
      for (int half = 0; half < 2; ++half) {
#pragma unroll
        for (float& sum : state[2 * k + half]) sum = __fmul_rn(sum, kept);
        mma(state[2 * k + half], x, b[2 * half], b[2 * half + 1]);
      }
    }
  }

 private:
  __device__ static float at(float of_lanes, int position) {
    return __shfl_sync(kAllLanes, of_lanes, position);
  }

  // Of what one position adds, by the time of a later one.
  __device__ float weight(int position, int later) const {
    return __fmul_rn(between(at(logs_, position), at(logs_, later)), at(step_, position));
  }

  // Laid out as sums are.
  __device__ float x_at(int half, int i) const {
    const float2 pair = unpack(x_[2 * half + i / 2]);
    return i % 2 ? pair.y : pair.x;
  }

  uint32_t b_, c_;     // the lane's addresses for ldmatrix
  Fragment x_;         // with a column for each position
  float step_, logs_;  // of the lane's position, and of the decays up to it
  float skip_;
};

}  // namespace pelton::mamba
