// log_probabilities: of each row's chosen token, and of its `count` likeliest tokens.
// Layout: one block per row. Each thread offers its two likeliest tokens, and looks through its
//         share of the row again only once both have been taken.
// Sum:    float32, in a fixed order. A row's bits never depend on its batch.
// Bound:  reading the row once.
#include <cfloat>

#include "sampling/logits.cuh"

namespace pelton {
namespace {

constexpr int kThreads = 1024;

// Of a thread's tokens, which it is offered in ascending order.
struct BestTwo {
  Best first, second;

  __device__ void offer(int token, float x) {
    if (!(x > second.score || (second.token == INT_MAX && x == x))) return;
    if (x > first.score || first.token == INT_MAX) {
      *this = {{x, token}, first};
    } else {
      second = {x, token};
    }
  }
};

__device__ BestTwo best_below(const Logits& logits, int row, Best taken) {
  BestTwo best;
  for_each_logit(logits, row, [&](int token, float x) {
    if (x < taken.score || (x == taken.score && token > taken.token)) best.offer(token, x);
  });
  return best;
}

__device__ float weight_of(float logit, float peak) {
  return exp2_fast(__fmul_rn(__fsub_rn(logit, peak), kLog2E));
}

__global__ void __launch_bounds__(kThreads, 2)
    log_probabilities_kernel(const Logits logits, const int* chosen, float* chosen_values,
                             int count, int* top_ids, float* top_values) {
  let_next_kernel_start();
  wait_for_inputs();
  const int row = blockIdx.x;
  BestTwo own;
  float own_peak = -FLT_MAX, total = 0;  // finite, so that differences of it are never NaN
  for_each_run(logits, row, 0, logits.vocab_size, [&](const Run& run) {
    const float raised = fmaxf(own_peak, run.peak());
    total = __fmul_rn(total, weight_of(own_peak, raised));
    own_peak = raised;
    run.for_each([&](int, float x) { total = __fadd_rn(total, weight_of(x, raised)); });
    if (count) run.for_each([&](int token, float x) { own.offer(token, x); });
  });
  const float peak = max_block(own_peak);
  const float log_total = logf(sum_block(__fmul_rn(total, weight_of(own_peak, peak))));
  const auto log_probability = [&](float x) { return __fsub_rn(__fsub_rn(x, peak), log_total); };
  if (threadIdx.x == 0) {
    chosen_values[row] = log_probability(logit_at(logits, row, max(__ldcg(chosen + row), 0)));
  }
  for (int rank = 0; rank < count; ++rank) {
    const Best best = best_of_block(own.first);
    if (threadIdx.x == 0) {
      top_ids[row * count + rank] = min(best.token, logits.vocab_size - 1);
      top_values[row * count + rank] = log_probability(best.score);
    }
    if (own.first.token != best.token) continue;
    own = own.second.token == INT_MAX ? best_below(logits, row, best) : BestTwo{own.second, {}};
  }
}

}  // namespace

void log_probabilities(const Logits& logits, const int* chosen, float* chosen_values, int count,
                       int* top_ids, float* top_values) {
  launch<log_probabilities_kernel>({dim3(logits.rows), kThreads}, logits, chosen, chosen_values,
                                   count, top_ids, top_values);
}

}  // namespace pelton
