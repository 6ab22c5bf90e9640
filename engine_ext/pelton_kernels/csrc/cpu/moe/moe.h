// moe: routes each row, multiplies it by its experts, and adds their weighted results.
// Sum:    each GEMM as in linear.h; then a row's experts in float32, in order of their index.
// Tasks:  one panel of one expert, for a block of the rows that chose it.
// Bound:  memory bandwidth for the chosen experts' weights; multiply-adds for many rows.
#pragma once

#include "gemm/linear.h"

namespace pelton {
namespace {

struct Choice {
  int expert;
  float weight;
  int place;  // its row in `gated` and `results`
};

// In order of index. Whatever the scores, they are distinct experts.
void choose(const Moe& op, const float* scores, Choice* choices) {
  for (int expert = 0; expert < op.count; ++expert) {  // the likeliest so far stay sorted
    int rank = std::min(expert, op.chosen);
    for (; rank > 0 && scores[expert] > scores[choices[rank - 1].expert]; --rank) {
      if (rank < op.chosen) choices[rank] = choices[rank - 1];
    }
    if (rank < op.chosen) choices[rank].expert = expert;
  }
  std::sort(choices, choices + op.chosen, [](Choice a, Choice b) { return a.expert < b.expert; });
}

// These two choose, turn the logits into masses, and return what those are divided by.
float by_softmax(const Moe& op, float* logits, Choice* choices) {
  choose(op, logits, choices);
  const float peak = *std::max_element(logits, logits + op.count);
  for (int i = 0; i < op.count; i += kLanes)
    store(logits + i, exponential(load(logits + i) - peak));
  float total = 0;
  for (int i = 0; i < (op.renormalizes ? op.chosen : op.count); ++i) {
    total += logits[op.renormalizes ? choices[i].expert : i];
  }
  return total;
}

float by_sigmoid(const Moe& op, float* logits, Choice* choices) {
  float* const scores = logits + round_up(op.count, kLanes);
  for (int i = 0; i < op.count; i += kLanes) {
    store(logits + i, times_sigmoid(splat(1), load(logits + i)));
    store(scores + i, load(logits + i) + Row(op.score_bias, 0).get(i));
  }
  choose(op, scores, choices);
  float total = 1e-20f;
  for (int i = 0; i < op.chosen; ++i) total += logits[choices[i].expert];
  return op.renormalizes ? total : 1;
}

// `logits` has room for two rows.
void route(const Moe& op, int row, float* logits, Choice* choices) {
  Row(op.logits, row).copy(0, round_up(op.count, kLanes), logits);
  const float total = (op.score_bias.data ? by_sigmoid : by_softmax)(op, logits, choices);
  for (int i = 0; i < op.chosen; ++i) {
    choices[i].weight = logits[choices[i].expert] / total;
    if (op.gains.data) choices[i].weight *= Row(op.gains, 0).get(choices[i].expert)[0];
  }
}

// The choices, sorted by expert.
struct Groups {
  Groups(std::vector<Choice>& choices, int count, int chosen)
      : starts(count + 1), sources(choices.size()) {
    for (Choice& choice : choices) choice.place = starts[choice.expert + 1]++;
    for (int expert = 0; expert < count; ++expert) starts[expert + 1] += starts[expert];
    for (size_t i = 0; i < choices.size(); ++i) {
      sources[choices[i].place += starts[choices[i].expert]] = i / chosen;
    }
  }

  // For a matrix in which each expert has this many outputs.
  std::vector<Block> blocks(int64_t outputs) const {
    std::vector<Block> found;
    for (size_t expert = 0; expert + 1 < starts.size(); ++expert) {
      const int rows = starts[expert + 1] - starts[expert];
      add_blocks(found, {starts[expert], rows, int(expert * outputs / kPanel), int(expert)});
    }
    return found;
  }

  std::vector<int> starts;   // of each expert's places
  std::vector<int> sources;  // each place's row
};

void add_results(const Moe& op, int row, const Choice* choices) {
  const int columns = op.out.columns;
  const Row out(op.out, row);
  for (int column = 0; column < columns; column += kLanes) {
    Floats sum{};
    for (const Choice* choice = choices; choice < choices + op.chosen; ++choice) {
      const int within_panel = int64_t(choice->expert) * columns % kPanel;
      const Row result(op.results, choice->place, within_panel, columns);
      sum = multiply_add(splat(choice->weight), result.get(column), sum);
    }
    out.set(column, op.extra.data ? sum + Row(op.extra, row).get(column) : sum);
  }
}

void moe(const Moe& op, int rows, Pool& pool) {
  linear({op.routed, op.router, false, op.logits}, rows, pool);
  std::vector<Choice> choices(size_t(rows) * op.chosen);
  pool.run(rows, [&](int row, int thread) {
    void* logits = pool.scratch(thread, 2 * sizeof(float) * round_up(op.count, kLanes));
    route(op, row, static_cast<float*>(logits), &choices[size_t(row) * op.chosen]);
  });
  const Groups groups(choices, op.count, op.chosen);
  multiply({op.x, op.gate_up, bool(op.gate), op.gated, op.gate.value_or(Activation{}), op.function},
           groups.blocks(op.gate_up.outputs / op.count), groups.sources.data(), pool);
  multiply({op.gated, op.down, false, op.results}, groups.blocks(op.out.columns), nullptr, pool);
  pool.run(rows, [&](int row, int) { add_results(op, row, &choices[size_t(row) * op.chosen]); });
}

}  // namespace
}  // namespace pelton
