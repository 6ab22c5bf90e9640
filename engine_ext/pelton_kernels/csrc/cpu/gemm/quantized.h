// multiply_groups: the GEMM of linear.h, for weights with a scale for each group of inputs.
// Sum:    in chunks of up to 128 inputs, each within one group. A chunk's sum is of codes times x;
//         the zero point times the sum of x is taken off, and the scaled rest is added in float32.
//         Integers and 4-bit floats take a bf16 x as 16-bit integers, with a power of two for each
//         row and chunk, and that sum is exact. Otherwise it is in float32, input by input. NVFP4
//         has 8 groups in a chunk, whose sums are scaled and added in turn.
// Tasks:  one panel for one block of rows.
// Bound:  memory bandwidth for a few rows, multiply-adds for many.
#pragma once

#include "gemm/codes.h"
#include "gemm/panels.h"
#include "gemm/staged_chunks.h"

namespace pelton {
namespace {

constexpr int kStagedBytes = 600'000;  // of a block's x, which should stay in the second cache
constexpr int kFewestBlockRows = 48, kMostBlockRows = 144;

// Of one panel and chunk.
template <int kGroups>
struct ChunkOfWeights {
  Floats scales[kGroups][kPanel / kLanes], zeros[kPanel / kLanes];
};

constexpr int kNvfp4Group = kPanel / 2;

template <Format kFormat>
constexpr int kChunkGroups = kFormat == Format::nvfp4 ? kChunk / kNvfp4Group : 1;

// One panel of the weights, as a task reads it.
template <Format kFormat, class Steps>
class QuantizedPanel {
 public:
  // After so many steps, codes are again taken from the start of a word.
  static constexpr int kCycle =
      kFormat == Format::fp8 ? 2 : Steps::kSteps * 32 / kCodeBits<kFormat> / kPanel;

  // While it is read, `ahead` is fetched: in order, or from kStreams places.
  QuantizedPanel(const Weights& weights, int64_t index, const char* ahead)
      : groups_(weights.groups),
        codes_(reinterpret_cast<const uint8_t*>(weights.data) + index * weights.panel_bytes),
        row_groups_(divide_up(weights.inputs, groups_.size)),
        first_scale_(index * row_groups_ * kPanel),
        ahead_(ahead),
        gap_(prefers_one_stream() ? kShare : weights.panel_bytes / kStreams),
        step_(prefers_one_stream() ? kPieceBytes<kFormat> : kShare) {}

  // Gives the weights of the piece at `input`, by step (those of whole cycles, and the rest) and by
  // vector, counted from an output.
  PELTON_INLINE auto open(int input) const {
    fetch_ahead(input);
    const uint8_t* piece = codes_ + int64_t(input) / kPanel * kPieceBytes<kFormat>;
    return [=](int cycles, int step, int output, int v) PELTON_INLINED {
      const uint8_t* words = piece + cycles * (kPieceBytes<kFormat> / Steps::kSteps);
      return Steps::template weights<kFormat>(words, step, output, v);
    };
  }

  // Groups past the row's last repeat it.
  PELTON_INLINE auto chunk_at(int input) const {
    const int group = input / groups_.size;
    ChunkOfWeights<kChunkGroups<kFormat>> chunk;
    PELTON_UNROLL for (int v = 0; v < kPanel / kLanes; ++v) {
      PELTON_UNROLL for (int i = 0; i < kChunkGroups<kFormat>; ++i) {
        const int own = i ? std::min(group + i, row_groups_ - 1) : group;
        chunk.scales[i][v] = load_scales(first_scale_ + own * kPanel, v);
      }
      chunk.zeros[v] = load_zeros(first_scale_ + group * kPanel + v * kLanes);
    }
    return chunk;
  }

 private:
  static constexpr int kShare = kPieceBytes<kFormat> / kStreams;

  PELTON_INLINE void fetch_ahead(int input) const {
    PELTON_UNROLL for (int stream = 0; stream < kStreams; ++stream) {
      PELTON_UNROLL for (int line = 0; line < kShare; line += 64) {
        __builtin_prefetch(ahead_ + stream * gap_ + input / kPanel * step_ + line, 0, 2);
      }
    }
  }

  template <class T>
  static PELTON_INLINE const T* fetching(const void* all, int64_t at) {
    __builtin_prefetch(static_cast<const T*>(all) + at + 16 * kChunkGroups<kFormat> * kPanel);
    return static_cast<const T*>(all) + at;
  }

  static PELTON_INLINE Ints load_bytes(const void* all, int64_t at) {
    return dequantize(fetching<int8_t>(all, at)) & 255;
  }

  // Of a vector of outputs, for the group that starts at `first`.
  PELTON_INLINE Floats load_scales(int64_t first, int v) const {
    const int64_t at = first + v * kLanes;
    if (kFormat == Format::nvfp4) {
      const uint8_t* both = fetching<uint8_t>(groups_.scales, at - v % 2 * kLanes);
      return load_e4m3(both, v % 2) * (0.5f / kE4m3Shrinks);
    }
    if (kFormat == Format::mxfp4) return Floats(load_bytes(groups_.scales, at) << 23) * 0.5f;
    if (kFormat == Format::fp8) return load(fetching<float>(groups_.scales, at)) / kE4m3Shrinks;
    using Scale = std::conditional_t<std::is_same_v<Steps, FloatSteps>, float, bf16>;
    return load(fetching<Scale>(groups_.scales, at));
  }

  PELTON_INLINE Floats load_zeros(int64_t at) const {
    if (kFormat == Format::fp8 || kFormat == Format::nvfp4) return Floats{};
    if (kFormat == Format::mxfp4) return splat(12);
    if (!groups_.zeros) return splat(1 << (kCodeBits<kFormat> - 1));
    return __builtin_convertvector(load_bytes(groups_.zeros, at), Floats);
  }

  const Grouping& groups_;
  const uint8_t* codes_;
  int row_groups_;
  int64_t first_scale_;
  const char* ahead_;
  int64_t gap_, step_;
};

// Adds one chunk to a tile's totals. `open` is as a panel's, and counts inputs from the chunk's.
template <int kRows, int kCycle, class Steps, class Open, int kGroups>
PELTON_INLINE void multiply_chunk(const typename Steps::X* x, int size, const ChunkOfX* facts,
                                  const Open& open, const ChunkOfWeights<kGroups>& chunk,
                                  float (*totals)[kPanel]) {
  constexpr int kVectors = std::min(kPanel / kLanes, kRows * 4 <= kSums ? 4 : 2);
  // Exact sums may be split, which keeps enough of them in flight.
  constexpr bool kExact = !std::is_same_v<Steps, FloatSteps>;
  constexpr int kChains = kExact && kRows * kVectors <= kSums / 6 ? 2 : 1;
  constexpr int kRunSteps = kGroups > 1 ? Steps::kSteps / 2 : Steps::kSteps;  // under one scale
  _Pragma("GCC unroll 1") for (int output = 0; output < kPanel; output += kVectors * kLanes) {
    typename Steps::Sums sums[kChains][kRows][kVectors] = {};
    const auto add_to_totals = [&](int group) PELTON_INLINED {
      PELTON_UNROLL for (int v = 0; v < kVectors; ++v) {
        const Floats scales = chunk.scales[group][output / kLanes + v];
        const Floats zeros = chunk.zeros[output / kLanes + v];
        PELTON_UNROLL for (int r = 0; r < kRows; ++r) {
          if (kChains == 2) sums[0][r][v] += sums[kChains - 1][r][v];
          Floats sum = __builtin_convertvector(sums[0][r][v], Floats);
          if (kGroups == 1) sum = multiply_add(-zeros, splat(facts[r].sum), sum);
          float* total = totals[r] + output + v * kLanes;
          store(total, multiply_add(sum, kExact ? scales * facts[r].step : scales, load(total)));
          PELTON_UNROLL for (auto& chain : sums) chain[r][v] = typename Steps::Sums{};
        }
      }
    };
    _Pragma("GCC unroll 1") for (int input = 0; input < size; input += kPanel) {
      const auto weights_at = open(input);
      const auto* words = reinterpret_cast<const uint32_t*>(x + input * kRows);
      _Pragma("GCC unroll 1") for (int run = 0; run < Steps::kSteps; run += kRunSteps) {
        _Pragma("GCC unroll 1") for (int cycles = run; cycles < run + kRunSteps; cycles += kCycle) {
          PELTON_UNROLL for (int step = 0; step < kCycle; ++step) {
            Words weights[kVectors];
            PELTON_UNROLL for (int v = 0; v < kVectors; ++v) {
              weights[v] = weights_at(cycles, step, output, v);
            }
            PELTON_UNROLL for (int r = 0; r < kRows; ++r) {
              const Words inputs =
                  Words{} + read<uint32_t>(words + r * Steps::kSteps + cycles + step);
              PELTON_UNROLL for (int v = 0; v < kVectors; ++v) {
                auto& sum = sums[step % kChains][r][v];
                sum = Steps::add(weights[v], inputs, sum);
              }
            }
          }
        }
        if (kGroups > 1) add_to_totals(input / kNvfp4Group + run / kRunSteps);
      }
    }
    if (kGroups == 1) add_to_totals(0);
  }
}

// One row's float32 sums each wait for the step before, so two chunks are summed side by side.
template <class Panel>
PELTON_INLINE void multiply_two_chunks(const Panel& panel, const Staged<float>& staged, int start,
                                       float* totals) {
  constexpr int kVectors = kPanel / kLanes;
  Floats sums[2][kVectors] = {};
  _Pragma("GCC unroll 1") for (int input = start; input < start + staged.chunk; input += kPanel) {
    const decltype(panel.open(0)) pieces[] = {panel.open(input), panel.open(input + staged.chunk)};
    _Pragma("GCC unroll 8") for (int step = 0; step < kPanel; ++step) {
      PELTON_UNROLL for (int i = 0; i < 2; ++i) {
        const Floats x = splat(staged.values[input + i * staged.chunk + step]);
        PELTON_UNROLL for (int v = 0; v < kVectors; ++v) {
          sums[i][v] = multiply_add(Floats(pieces[i](step, 0, 0, v)), x, sums[i][v]);
        }
      }
    }
  }
  PELTON_UNROLL for (int i = 0; i < 2; ++i) {
    const auto chunk = panel.chunk_at(start + i * staged.chunk);
    PELTON_UNROLL for (int v = 0; v < kVectors; ++v) {
      float* total = totals + v * kLanes;
      store(total, multiply_add(sums[i][v], chunk.scales[0][v], load(total)));
    }
  }
}

// A few rows dequantize the codes in registers.
template <int kRows, Format kFormat, class Steps>
__attribute__((noinline)) void multiply_few(const QuantizedPanel<kFormat, Steps> panel,
                                            const Staged<typename Steps::X> staged,
                                            float (*totals)[kPanel]) {
  int start = 0;
  if constexpr (kFormat == Format::fp8 && kRows == 1 && kLanes == 16) {
    for (; start + 2 * staged.chunk <= staged.inputs; start += 2 * staged.chunk) {
      multiply_two_chunks(panel, staged, start, totals[0]);
    }
  }
  const ChunkOfX* facts = staged.facts + start / staged.chunk * kRows;
  for (; start < staged.inputs; start += staged.chunk, facts += kRows) {
    const auto open = [&](int input) PELTON_INLINED { return panel.open(start + input); };
    multiply_chunk<kRows, QuantizedPanel<kFormat, Steps>::kCycle, Steps>(
        staged.tile(start, 0), staged.size(start), facts, open, panel.chunk_at(start), totals);
  }
}

template <int kGroups>
struct DequantizedChunk : ChunkOfWeights<kGroups> {
  Words steps[kChunk][kPanel / kLanes];
};

template <int kRows, class Steps, int kGroups>
__attribute__((noinline)) void multiply_dequantized(const typename Steps::X* x, int size,
                                                    const ChunkOfX* facts,
                                                    const DequantizedChunk<kGroups>& chunk,
                                                    float (*totals)[kPanel]) {
  const auto open = [&](int input) PELTON_INLINED {
    return [piece = chunk.steps + input / kPanel * Steps::kSteps](int cycles, int step, int output,
                                                                  int v)
               PELTON_INLINED { return piece[cycles + step][output / kLanes + v]; };
  };
  multiply_chunk<kRows, 2, Steps>(x, size, facts, open, chunk, totals);
}

// More rows share a dequantized copy of each chunk.
template <Format kFormat, class Steps>
void multiply_many(const QuantizedPanel<kFormat, Steps> panel,
                   const Staged<typename Steps::X> staged, float (*totals)[kPanel]) {
  const Parts tiles(staged.rows, kTileRows);
  const ChunkOfX* facts = staged.facts;
  DequantizedChunk<kChunkGroups<kFormat>> chunk;
  for (int start = 0; start < staged.inputs; start += staged.chunk, facts += staged.rows) {
    const int size = staged.size(start);
    static_cast<ChunkOfWeights<kChunkGroups<kFormat>>&>(chunk) = panel.chunk_at(start);
    auto* to = chunk.steps;
    _Pragma("GCC unroll 1") for (int input = 0; input < size; input += kPanel) {
      const auto weights_at = panel.open(start + input);
      _Pragma("GCC unroll 1") for (int cycles = 0; cycles < Steps::kSteps;
                                   cycles += QuantizedPanel<kFormat, Steps>::kCycle) {
        PELTON_UNROLL for (int step = 0; step < QuantizedPanel<kFormat, Steps>::kCycle;
                           ++step, ++to) {
          PELTON_UNROLL for (int v = 0; v < kPanel / kLanes; ++v) {
            (*to)[v] = weights_at(cycles, step, 0, v);
          }
        }
      }
    }
    for (int tile = 0, row = 0; tile < tiles.parts; ++tile) {
      const int count = tiles.size(tile);
      with_constant<kTileRows>(count, [&](auto rows) {
        multiply_dequantized<rows.value, Steps>(staged.tile(start, row), size, facts + row, chunk,
                                                totals + row);
      });
      row += count;
    }
  }
}

// Each count of few rows is compiled apart, so only the formats that most have get many.
template <Format kFormat, class Steps>
void multiply_panel(const Weights& weights, int panel, const char* ahead,
                    const Staged<typename Steps::X>& staged, float (*totals)[kPanel]) {
  constexpr int kFewRows = std::is_same_v<Steps, FloatSteps> ? 2 * (kFormat == Format::fp8)
                           : kFormat == Format::int4 || kFormat == Format::nvfp4 ? kTileRows * 2 / 3
                                                                                 : 2;
  const QuantizedPanel<kFormat, Steps> coded(weights, panel, ahead);
  if (staged.rows > kFewRows) return multiply_many(coded, staged, totals);
  if constexpr (kFewRows > 0) {
    with_constant<kFewRows>(staged.rows,
                            [&](auto rows) { multiply_few<rows.value>(coded, staged, totals); });
  }
}

template <class X>
struct GroupKernels {
  void (*stage_row)(Row, const int32_t*, const Staged<X>&, int, int, int);
  void (*multiply_panel)(const Weights&, int, const char*, const Staged<X>&, float (*)[kPanel]);
};

template <Format kFormat, class Steps>
constexpr GroupKernels<typename Steps::X> kGroupKernels = {stage_row<kFormat, typename Steps::X>,
                                                           multiply_panel<kFormat, Steps>};

template <class X>
void multiply_groups_by(GroupKernels<X> kernels, const Linear& op, const std::vector<Block>& whole,
                        const int* sources, Pool& pool) {
  const Weights& weights = op.weights;
  const int inputs = round_up(weights.inputs, kPanel), group = weights.groups.size;
  const int chunk = group >= inputs || group == kNvfp4Group ? kChunk : std::gcd(group, kChunk);
  const int fitting = kStagedBytes / (inputs * int(sizeof(X))) / kTileRows * kTileRows;
  std::vector<Block> blocks;
  for (const Block& block : whole) {
    add_blocks(blocks, block, std::clamp(fitting, kFewestBlockRows, kMostBlockRows));
  }
  const PanelTasks tasks(op, blocks);
  std::vector<int> staged_block(pool.threads(), -1);
  pool.run(tasks.count, [&](int task, int thread) {
    const int index = task / tasks.panels, panel = task % tasks.panels;
    const auto [first, rows, first_panel, expert] = blocks[index];
    if ((first_panel + panel) * kPanel >= weights.outputs) return;
    const Parts tiles(rows, kTileRows);
    const Staged<X> staged(pool, thread, rows, inputs, chunk);
    if (std::exchange(staged_block[thread], index) != index) {
      const int32_t* order = weights.groups.order;
      for (int tile = 0; tile < tiles.parts; ++tile) {
        for (int r = 0; r < tiles.size(tile); ++r) {
          const int row = first + tiles.begin(tile) + r;
          kernels.stage_row(Row(op.x, sources ? sources[row] : row),
                            order ? order + int64_t(expert) * inputs : nullptr, staged,
                            tiles.begin(tile), tiles.size(tile), r);
        }
      }
    }
    alignas(64) float totals[kMostBlockRows][kPanel];
    std::memset(totals, 0, rows * sizeof totals[0]);
    kernels.multiply_panel(weights, first_panel + panel, tasks.data(task + 1), staged, totals);
    for (int tile = 0; tile < tiles.parts; ++tile) {
      const int row = tiles.begin(tile);
      write_tile(op, first + row, tiles.size(tile), first_panel, panel, totals + row);
    }
  });
}

template <class Steps>
GroupKernels<typename Steps::X> kernels_for_integers(Format format) {
  return format == Format::int4    ? kGroupKernels<Format::int4, Steps>
         : format == Format::int8  ? kGroupKernels<Format::int8, Steps>
         : format == Format::mxfp4 ? kGroupKernels<Format::mxfp4, Steps>
                                   : kGroupKernels<Format::nvfp4, Steps>;
}

void multiply_groups(const Linear& op, const std::vector<Block>& blocks, const int* sources,
                     Pool& pool) {
  const auto run = [&](auto kernels) { multiply_groups_by(kernels, op, blocks, sources, pool); };
  const Format format = op.weights.groups.format;
  if (format == Format::fp8) return run(kGroupKernels<Format::fp8, FloatSteps>);
  if (op.x.type == Type::float32) return run(kernels_for_integers<FloatSteps>(format));
#if defined(PELTON_BF16)
  run(kernels_for_integers<VnniSteps>(format));
#else
#if PELTON_LANES == 16
  if (__builtin_cpu_supports("avx512vnni")) return run(kernels_for_integers<VnniSteps>(format));
#endif
  run(kernels_for_integers<IntegerSteps>(format));
#endif
}

}  // namespace
}  // namespace pelton
