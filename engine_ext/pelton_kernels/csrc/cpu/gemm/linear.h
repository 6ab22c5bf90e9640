// linear: out = x times packed weights; if gated, the activation of alternating outputs.
// Sum:    in float32, input by input; with float32 weights, each 32 inputs and then their sums.
//         Then the scale, then the bias. Gate and up are rounded to `out`'s type before they meet.
// Tasks:  one panel for one block of rows.
// Bound:  memory bandwidth for a few rows, multiply-adds for many.
#pragma once

#include "gemm/panels.h"
#include "gemm/quantized.h"

namespace pelton {
namespace {

constexpr int kPrefetchBytes = 8192;
constexpr int kLongRun = 8;  // of tasks, after which a thread can afford to fetch a panel in vain

// A tile's rows are staged as [inputs / kPanel][rows][kPanel], which puts them at constant offsets
// and keeps long rows from sharing a cache set.
template <class X>
void stage_tile(const Matrix& x, const int* sources, int first, int rows, int inputs, X* staged) {
  for (int r = 0; r < rows; ++r) {
    const Row row(x, sources ? sources[first + r] : first + r);
    for (int input = 0; input < inputs; input += kPanel) {
      row.copy(input, kPanel, staged + input * rows + r * kPanel);
    }
  }
}

// Memory to ask for while a tile computes: `step` more bytes with each pair of inputs. The
// pairs take turns among kStreams places that lie `gap` bytes apart.
struct Prefetch {
  const char* next;
  int step;
  int64_t gap = 0;
};

template <int kRows, class X, class W>
__attribute__((noinline)) void multiply_tile(const X* staged, const W* panel, int inputs,
                                             Prefetch prefetch, float (*out)[kPanel]) {
  // With few rows, a wider tile keeps enough sums in flight.
  constexpr int kVectors = std::min(kPanel / kLanes, kRows * 4 <= kSums ? 4 : 2);
  // The rounding of one long sum shows only when nothing else is rounded to bf16.
  constexpr bool kInBlocks = std::is_same_v<W, float>;
  for (int output = 0; output < kPanel; output += kVectors * kLanes) {
    Floats sums[kRows][kVectors] = {};
    [[maybe_unused]] Floats totals[kRows][kVectors] = {};
    const W* pair = panel + panel_index<W>(0, output, kPanel);
    for (const X* x = staged; x < staged + inputs * kRows; x += kRows * kPanel) {
      _Pragma("GCC unroll 1") for (int input = 0; input < kPanel; input += 2) {
        const char* wanted = prefetch.next + unsigned(input) / 2 % kStreams * prefetch.gap;
        PELTON_UNROLL for (size_t line = 0; line < sizeof(W); ++line) {
          __builtin_prefetch(wanted + 64 * line, 0, 2);
        }
        multiply_pair<kPanel>(sums, x + input, kPanel,
                              [&](int v) { return pair + panel_index<W>(0, v * kLanes, kPanel); });
        pair += 2 * kPanel;
        prefetch.next += prefetch.step;
      }
      if constexpr (kInBlocks) {
        PELTON_UNROLL for (int r = 0; r < kRows; ++r) {
          PELTON_UNROLL for (int v = 0; v < kVectors; ++v) {
            totals[r][v] += std::exchange(sums[r][v], Floats{});
          }
        }
      }
    }
    PELTON_UNROLL for (int r = 0; r < kRows; ++r) {
      PELTON_UNROLL for (int v = 0; v < kVectors; ++v) {
        store(out[r] + output + v * kLanes, kInBlocks ? totals[r][v] : sums[r][v]);
      }
    }
    prefetch.step = 0;
  }
}

template <class X, class W>
void multiply_as(const Linear& op, const std::vector<Block>& blocks, const int* sources,
                 Pool& pool) {
  const int inputs = round_up(op.weights.inputs, kPanel);
  const PanelTasks tasks(op, blocks);
  const bool spreads = tasks.count >= kLongRun * pool.threads() && !prefers_one_stream();
  std::vector<int> staged_block(pool.threads(), -1);
  pool.run(tasks.count, [&](int task, int thread) {
    const int block = task / tasks.panels, panel = task % tasks.panels;
    const auto [first, rows, first_panel, expert] = blocks[block];
    if ((first_panel + panel) * kPanel >= op.weights.outputs) return;
    const Parts tiles(rows, kTileRows);
    X* staged = static_cast<X*>(pool.scratch(thread, sizeof(X) * tiles.count * inputs));
    const bool is_staged = staged_block[thread] == block;
    if (!is_staged) staged_block[thread] = block;

    // The tiles fetch a share each of the thread's next panel. A lone tile streams its own, unless
    // it spreads its fetching over several places.
    const char* data = tasks.data(task);
    constexpr int kPairBytes = 2 * kPanel * sizeof(W);
    Prefetch prefetch{tasks.data(task + 1), divide_up(kPairBytes, tiles.parts)};
    if (tiles.parts == 1 && spreads) {
      prefetch = {prefetch.next, kPairBytes / kStreams, op.weights.panel_bytes / kStreams};
    } else if (tiles.parts == 1) {
      prefetch.next = data + kPrefetchBytes;
    }
    for (int tile = 0; tile < tiles.parts; ++tile) {
      const int row = tiles.begin(tile), count = tiles.size(tile);
      X* x = staged + int64_t(row) * inputs;
      if (!is_staged) stage_tile(op.x, sources, first + row, count, inputs, x);
      alignas(64) float sums[kTileRows][kPanel];
      with_constant<kTileRows>(count, [&](auto constant) {
        multiply_tile<constant.value>(x, reinterpret_cast<const W*>(data), inputs, prefetch, sums);
      });
      write_tile(op, first + row, count, first_panel, panel, sums);
      prefetch.next += prefetch.step * inputs / 2;
    }
  });
}

// Row r of `out` is made from row sources[r] of x; with no sources, from row r.
void multiply(const Linear& op, const std::vector<Block>& blocks, const int* sources, Pool& pool) {
  if (op.weights.groups.size) return multiply_groups(op, blocks, sources, pool);
  const auto run = op.weights.type == Type::bfloat16  ? multiply_as<Operand, bf16>
                   : op.weights.type == Type::float32 ? multiply_as<float, float>
                   : op.x.type == Type::bfloat16      ? multiply_as<Operand, int8_t>
                                                      : multiply_as<float, int8_t>;
  run(op, blocks, sources, pool);
}

void linear(const Linear& op, int rows, Pool& pool) {
  std::vector<Block> blocks;
  add_blocks(blocks, {0, rows});
  multiply(op, blocks, nullptr, pool);
}

// Reads one output's weights back out of its panel.
template <class W>
void unpack_row(const Weights& weights, int output, float scale, Row out) {
  const int panel = output / kPanel, lane = output % kPanel;
  const W* data = reinterpret_cast<const W*>(weights.data + panel * weights.panel_bytes);
  if (weights.scales) scale *= weights.scales[output];
  for (int input = 0; input < weights.inputs; input += kLanes) {
    W values[kLanes];
    for (int i = 0; i < kLanes; ++i) values[i] = data[panel_index<W>(input + i, lane, kPanel)];
    out.set(input, load(values) * scale);
  }
}

// begin_step: enters each row's page in its block table, and looks up its embedding.
void begin_step(const BeginStep& op, int rows, Pool& pool) {
  const Batch& batch = op.batch;
  for (int row = 0; row < rows; ++row) {
    int32_t* pages = batch.block_tables + batch.slots[row] * batch.table_stride;
    pages[batch.positions[row] / kPageTokens] = batch.cache_rows[row] / kPageTokens;
  }
  const auto unpack = op.table.type == Type::bfloat16 ? unpack_row<bf16>
                      : op.table.type == Type::int8   ? unpack_row<int8_t>
                                                      : unpack_row<float>;
  pool.run(rows, [&](int row, int) {
    const int token = op.tokens[row] < 0 ? op.pending[~op.tokens[row]] : op.tokens[row];
    unpack(op.table, std::max(token, 0), op.scale, Row(op.out, row));
  });
}

}  // namespace
}  // namespace pelton
