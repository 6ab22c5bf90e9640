// What every GEMM shares: its tasks, each one panel for one block of rows, and its last steps.
#pragma once

#include "elementwise/activation.h"
#include "gemm/tile.h"

namespace pelton {
namespace {

constexpr int kTileRows = kSums / 2;  // by two vectors of outputs
constexpr int kBlockRows = 264;
constexpr int kStreams = 8;  // the places from which a core may fetch a panel at once

// A Xeon's core reads memory faster from kStreams places than from one. On an EPYC it is the
// reverse.
bool prefers_one_stream() {
#if defined(__x86_64__)
  return __builtin_cpu_is("amd");
#else
  return false;
#endif
}

// Rows that meet the same panels: as many as `out` is wide, from `first_panel` on.
struct Block {
  int first, rows, first_panel = 0, expert = 0;
};

void add_blocks(std::vector<Block>& blocks, Block whole, int most_rows = kBlockRows) {
  const Parts parts(whole.rows, most_rows);
  for (int part = 0; part < parts.parts; ++part) {
    blocks.push_back(
        {whole.first + parts.begin(part), parts.size(part), whole.first_panel, whole.expert});
  }
}

struct PanelTasks {
  PanelTasks(const Linear& op, const std::vector<Block>& blocks)
      : weights(op.weights),
        blocks(blocks),
        panels(divide_up(op.out.columns * (op.gated ? 2 : 1), kPanel)),
        count(blocks.size() * panels) {}

  // After the last task comes the first.
  const char* data(int task) const {
    const Block& block = blocks[task % count / panels];
    return weights.data + (block.first_panel + task % panels) * weights.panel_bytes;
  }

  const Weights& weights;
  const std::vector<Block>& blocks;
  int panels, count;
};

// Leaves the activation of each pair in the first half of each row.
template <class T>
void gate_tile(int rows, float (*sums)[kPanel], const Activation& activation) {
  alignas(64) T rounded[kTileRows][kPanel];
  for (int r = 0; r < rows; ++r) {
    for (int i = 0; i < kPanel; i += kLanes) store(rounded[r] + i, load(sums[r] + i));
  }
  for (int r = 0; r < rows; ++r) {
    for (int i = 0; i < kPanel / 2; i += kLanes) {
      const T* pairs = rounded[r] + 2 * i;
      store(sums[r] + i, activate(load_alternate(pairs, 0), load_alternate(pairs, 1), activation));
    }
  }
}

template <class T>
void pointwise_tile(int rows, float* sums, Pointwise function) {
  for (int i = 0; i < rows * kPanel; i += kLanes) {
    T rounded[kLanes];
    store(rounded, load(sums + i));
    store(sums + i, pointwise(load(rounded), function));
  }
}

void write_tile(const Linear& op, int first, int rows, int first_panel, int panel,
                float (*sums)[kPanel]) {
  const auto apply = [&](const float* per_output, auto combine) {
    if (!per_output) return;
    per_output += (first_panel + panel) * kPanel;
    for (int r = 0; r < rows; ++r) {
      for (int i = 0; i < kPanel; i += kLanes) {
        store(sums[r] + i, combine(load(sums[r] + i), load(per_output + i)));
      }
    }
  };
  apply(op.weights.scales, [](Floats sum, Floats scale) { return sum * scale; });
  apply(op.weights.bias, [](Floats sum, Floats bias) { return sum + bias; });
  const auto gate = op.out.type == Type::bfloat16 ? gate_tile<bf16> : gate_tile<float>;
  if (op.gated) gate(rows, sums, op.activation);
  const auto map = op.out.type == Type::bfloat16 ? pointwise_tile<bf16> : pointwise_tile<float>;
  if (op.function != Pointwise::kIdentity) map(rows, sums[0], op.function);
  const int width = op.gated ? kPanel / 2 : kPanel;
  const Matrix out = op.out;
  for (int r = 0; r < rows; ++r) {
    const Row row(out, first + r);
    for (int i = 0; i < width; i += kLanes) row.set(panel * width + i, load(sums[r] + i));
  }
}

}  // namespace
}  // namespace pelton
