// log_probabilities: of each row's chosen token, and of its `count` likeliest tokens.
// Layout: one block per row. Each thread offers its two likeliest tokens, and looks through its
//         share of the row again only once both have been taken.
// Sum:    float32, in a fixed order. A row's bits never depend on its batch.
// Bound:  two passes over the row, from L2.
#include "logits.cuh"

namespace pelton {
namespace {

constexpr int kThreads = 1024;

struct BestTwo {
  Best first, second;
};

// Of this thread's tokens that rank below `taken`.
__device__ BestTwo best_below(const Logits& logits, int row, Best taken) {
  BestTwo best;
  for_each_logit(logits, row, 0, logits.vocab_size, [&](int token, float x) {
    const bool open = x < taken.score || (x == taken.score && token > taken.token);
    if (!open || (x <= best.second.score && best.second.token != INT_MAX)) return;
    if (x > best.first.score || best.first.token == INT_MAX) {
      best = {{x, token}, best.first};
    } else {
      best.second = {x, token};
    }
  });
  return best;
}

__global__ void __launch_bounds__(kThreads)
    log_probabilities_kernel(const Logits logits, const int* chosen, float* chosen_values,
                             int count, int* top_ids, float* top_values) {
  let_next_kernel_start();
  wait_for_inputs();
  const int row = blockIdx.x;
  BestTwo own = best_below(logits, row, {INFINITY, -1});
  const float peak = max_block(own.first.score);
  float total = 0;
  for_each_logit(logits, row, 0, logits.vocab_size, [&](int, float x) {
    total = __fadd_rn(total, exp2_fast(__fmul_rn(x - peak, kLog2E)));
  });
  const float log_total = logf(sum_block(total));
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
                       int* top_ids, float* top_values, cudaStream_t stream) {
  launch<log_probabilities_kernel>({dim3(logits.rows), kThreads}, stream, logits, chosen,
                                   chosen_values, count, top_ids, top_values);
}

}  // namespace pelton
