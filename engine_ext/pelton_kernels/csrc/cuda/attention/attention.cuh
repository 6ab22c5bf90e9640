// The arithmetic that the attention kernels share, so that a row has the same bits in each.
//
// Keys are cut at fixed positions: into tiles of 64, and those into splits of 2,048 keys. Within
// a split, tile i belongs to subsplit i % 4. Each subsplit runs an online softmax over its tiles,
// from nothing; then the subsplits are folded together in order, split by split. Decode gives
// each subsplit its own warp, and a prompt row visits them one after another. A tile or subsplit
// whose keys are all masked changes no bit, so a window skips those that it has left behind. A sink
// is what the fold starts from.
//
// In the first split a row's peak follows its highest score. Later subsplits keep the peak of their
// first tile for as long as the weights stay far from overflow, since floats are as exact there.
// That spares a third of a tile's instructions: the search for the peak, and rescaling the output.
//
// The sums for a head wider than 128 may not fit in registers. Its values are then cut into slices,
// and each slice is attended on its own, from the same scores.
#pragma once

#include "common/fp8.cuh"
#include "common/tensor_core.cuh"

namespace pelton {

constexpr int kSplitTiles = kSplitKeys / kTileKeys;
constexpr int kTilePages = kTileKeys / kPageTokens;
constexpr int kKvPanelBytes = kTileKeys * kPanelRowBytes;
constexpr int kWidestSlice = 128;
constexpr float kNoPeak = -1e30f;       // finite, so that differences of it are never NaN
constexpr float kMostWeight = 0x1p30f;  // of a lane's part of a row, in one tile

// Past the head size, a panel holds zeros.
__host__ __device__ constexpr int head_panels(int head_size) {
  return ceil_div(head_size, kPanelWidth);
}

__host__ __device__ constexpr int slice_size(int head_size) {
  return head_size < kWidestSlice ? head_size : kWidestSlice;
}

__host__ __device__ constexpr int head_slices(int head_size) {
  return head_size / slice_size(head_size);
}

__host__ __device__ constexpr int slice_panels(int head_size) {
  return head_panels(slice_size(head_size));
}

// Those of a tile's keys, then those of one slice of its values.
__host__ __device__ constexpr int tile_panels(int head_size) {
  return head_panels(head_size) + slice_panels(head_size);
}

// Where one of those stands among all the panels of the tile's keys and values.
template <int kHeadSize>
__device__ inline int cached_panel(int panel, int slice) {
  if (head_slices(kHeadSize) == 1) return panel;
  const int within = panel % tile_panels(kHeadSize);
  return within < head_panels(kHeadSize) ? within : within + slice * slice_panels(kHeadSize);
}

__device__ inline int first_visible_key(const Attention& attention, int position) {
  return max(0, position - (attention.window - 1));
}

template <class Item>
__device__ inline const Item* items_at(const AttentionWork* work, int offset) {
  return reinterpret_cast<const Item*>(reinterpret_cast<const int*>(work) + offset);
}

__device__ inline DecodeItem decode_item(const AttentionWork* work, int index) {
  return items_at<DecodeItem>(work, sizeof(AttentionWork) / sizeof(int))[index];
}

// Prefill and decode attention share no rows, so where both have work, the second does not wait for
// the first. It fills the multiprocessors that the last wave of prefill blocks leaves idle.
__device__ inline bool decodes_beside_prefill(const AttentionWork* work) {
  return work->decode_items && work->prefill_items;
}

// A warp's 16 rows by 64 keys or values, as in tensor_core.cuh. A lane holds two rows, its
// "halves".
using Sums = float[8][4];

// A row's softmax so far, in powers of two: its weights are 2^(score - peak), and add up to total.
struct Softmax {
  float peak = kNoPeak;
  float total = 0;
};

__device__ inline Softmax sink_of(const Attention& attention, int query_head) {
  if (!attention.sinks) return {};
  return {__fmul_rn(attention.sinks[query_head], kLog2E), 1};
}

// One query head's share of a subsplit, for one slice, as far as it has been run.
template <int kSize>
struct alignas(16) Partial {
  float out[kSize];
  float lane_totals[4];  // to go on from
  Softmax softmax;       // if it ends here
};

// The workspace holds a row's partials by KV head, slice, split, subsplit and query head.
template <int kHeadSize>
__device__ inline auto* slice_partials(const Attention& attention, float* workspace,
                                       int first_partial, int splits, int head, int slice) {
  constexpr int kSlices = head_slices(kHeadSize);
  const int64_t first_split =
      first_partial * attention.kv.heads * kSlices + (head * kSlices + slice) * splits;
  return reinterpret_cast<Partial<slice_size(kHeadSize)>*>(workspace) +
         first_split * kSubsplits * attention.group;
}

// Keys and values are runs in the lines of a matrix. A page's keys are in consecutive lines.
struct KeyLayout {
  int head_size;
  int line_width;
  int values_line, values_column;  // counted from a key to its value
};

__device__ constexpr KeyLayout pool_layout(int head_size) {
  return {head_size, head_size, kPageTokens, 0};
}

// Calls visit(key of the tile, offset in the key, source, valid) for this thread's share of a
// panel, kRun values at a time. A key past `last_key` is not valid: its slot may hold anything,
// and must read as zeros. `page_start(i)` points at the keys of the tile's i-th page. Panels count
// through the keys and on through the values.
template <int kHeadSize, int kThreads, int kRun, class PageStart, class Visit>
__device__ inline void for_each_kv_run(KeyLayout layout, int tile, int panel, int last_key,
                                       PageStart page_start, Visit visit) {
  constexpr int kPanels = head_panels(kHeadSize);
  constexpr int kRowThreads = kPanelWidth / kRun, kRowsAtOnce = kThreads / kRowThreads;
  const int row = threadIdx.x % kThreads / kRowThreads, column = threadIdx.x % kRowThreads * kRun;
  const int head_column = panel % kPanels * kPanelWidth + column;
  const int is_value = panel / kPanels % 2, line = is_value * layout.values_line + row;
  const int in_page = line * layout.line_width + is_value * layout.values_column + head_column;
  const bool in_head = layout.head_size == kPanels * kPanelWidth || head_column < layout.head_size;
  const int rows_left = in_head ? last_key - tile * kTileKeys - row : -1;
#pragma unroll
  for (int page = 0; page < kTilePages; ++page) {
    const auto* source = page_start(page) + in_page;
#pragma unroll
    for (int offset = 0; offset < kPageTokens; offset += kRowsAtOnce) {
      const int first = page * kPageTokens + offset;
      visit(first + row, column, source + offset * layout.line_width, first <= rows_left);
    }
  }
}

// An FP8 panel lands without a swizzle, and is still to be dequantized.
template <int kHeadSize, int kThreads, auto kCopy, class PageStart>
__device__ inline void copy_kv_panel(uint32_t target, KeyLayout layout, int tile, int panel,
                                     int last_key, PageStart page_start) {
  constexpr int kBytes = sizeof(*page_start(0));
  for_each_kv_run<kHeadSize, kThreads, 16 / kBytes>(
      layout, tile, panel, last_key, page_start,
      [&](int key, int column, const void* source, bool valid) {
        const uint32_t offset = (key * kPanelWidth + column) * kBytes;
        kCopy(target + (kBytes == sizeof(bf16) ? swizzle(offset) : offset), source, valid);
      });
}

// Calls use(head size as a constant, a value of the cache's type).
template <class Use>
void with_kv_types(const KvCache& kv, Use use) {
  const auto sized = [&](auto element) {
    if (kv.head_size == 64) return use(std::integral_constant<int, 64>(), element);
    if (kv.head_size == 96) return use(std::integral_constant<int, 96>(), element);
    if (kv.head_size == 128) return use(std::integral_constant<int, 128>(), element);
    if (kv.head_size == 256) return use(std::integral_constant<int, 256>(), element);
    use(std::integral_constant<int, 512>(), element);
  };
  kv.is_fp8 ? sized(fp8()) : sized(bf16());
}

__device__ inline void clear(Sums& sums) {
#pragma unroll
  for (int i = 0; i < 32; ++i) sums[i / 4][i % 4] = 0;
}

// scores += q[4 fragments] * keys.T, by one warp.
__device__ inline void multiply_keys(Sums& scores, const Fragment* q, uint32_t panel) {
  const int lane = threadIdx.x % 32;
  const uint32_t address = panel + swizzle(lane % 8 * kPanelRowBytes + lane / 8 * 16);
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    Fragment keys[8];
#pragma unroll
    for (int i = 0; i < 8; ++i) load_matrices(keys[i], (address ^ half * 64) + i * kSwizzleSpan);
#pragma unroll
    for (int i = 0; i < 16; ++i) {
      const int step = i / 8, block = i % 8;
      mma(scores[block], q[2 * half + step], keys[block][2 * step], keys[block][2 * step + 1]);
    }
  }
}

// out += weights * values, by one warp.
__device__ inline void multiply_values(Sums& out, const Fragment (&weights)[4], uint32_t panel) {
  const int lane = threadIdx.x % 32;
  const uint32_t address = panel + swizzle(lane % 16 * kPanelRowBytes + lane / 16 * 16);
#pragma unroll
  for (int step = 0; step < 4; ++step) {
    Fragment values[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      load_transposed_matrices(values[i], (address ^ i * 32) + step * 2 * kSwizzleSpan);
    }
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      mma(out[i], weights[step], values[i / 2][i % 2 * 2], values[i / 2][i % 2 * 2 + 1]);
    }
  }
}

__device__ inline void mask_future(Sums& scores, int half, int tile, int position) {
  const int last = position - tile * kTileKeys - threadIdx.x % 4 * 2;
#pragma unroll
  for (int i = 0; i < 16; ++i) {
    if (i / 2 * 8 + i % 2 > last) scores[i / 2][2 * half + i % 2] = -INFINITY;
  }
}

__device__ inline void mask_past(Sums& scores, int half, int tile, int first_key) {
  const int first = first_key - tile * kTileKeys - threadIdx.x % 4 * 2;
#pragma unroll
  for (int i = 0; i < 16; ++i) {
    if (i / 2 * 8 + i % 2 < first) scores[i / 2][2 * half + i % 2] = -INFINITY;
  }
}

__host__ __device__ constexpr float inverse_root(int head_size) {
  if (head_size >= 256) return inverse_root(head_size / 4) / 2;
  return head_size == 64 ? 0.125f : head_size == 96 ? 0.10206207261596575f : 0.08838834764831845f;
}

__host__ __device__ constexpr float score_scale(int head_size) {
  return kLog2E * inverse_root(head_size);
}

__device__ inline float highest_score(const Sums& scores, int half) {
  float peaks[2] = {scores[0][2 * half], scores[0][2 * half + 1]};
#pragma unroll
  for (int i = 2; i < 16; ++i) peaks[i % 2] = fmaxf(peaks[i % 2], scores[i / 2][2 * half + i % 2]);
  return max_lanes(fmaxf(peaks[0], peaks[1]), 4);
}

// Returns the sum of this lane's weights, before they are rounded.
__device__ inline float weigh_row(Fragment (&weights)[4], const Sums& scores, int half, float scale,
                                  float peak) {
  float totals[2];
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    float pair[2];
#pragma unroll
    for (int j = 0; j < 2; ++j) {
      pair[j] = exp2_fast(__fmaf_rn(scores[i][2 * half + j], scale, -peak));
      totals[j] = i == 0 ? pair[j] : __fadd_rn(totals[j], pair[j]);
    }
    weights[i / 2][i % 2 * 2 + half] = pack(pair[0], pair[1]);
  }
  return __fadd_rn(totals[0], totals[1]);
}

__device__ inline bool in_first_split(int tile) { return tile < kSplitTiles; }

// Turns a warp's scores into weights. A row's peak rises to its highest score if `raises_peaks`, or
// if its weights would be too large. Then rescale(half, factor) is called for its earlier output.
// Until end_subsplit, `softmax.total` covers only this lane's columns. kRepeats gives the same bits
// in fewer registers: it tries the old peaks, and then works the weights out again in any case.
template <int kHalves = 2, bool kRepeats = false, class Rescale>
__device__ inline void weigh(Fragment (&weights)[4], const Sums& scores, float scale,
                             Softmax (&softmax)[2], bool raises_peaks, Rescale rescale) {
  float totals[2] = {INFINITY, INFINITY};
  if (!raises_peaks) {
    bool fits = true;
#pragma unroll
    for (int half = 0; half < kHalves; ++half) {
      totals[half] = weigh_row(weights, scores, half, scale, softmax[half].peak);
      fits &= !(totals[half] > kMostWeight);
    }
    if (!kRepeats && __builtin_expect(__all_sync(kAllLanes, fits), true)) {
#pragma unroll
      for (int half = 0; half < kHalves; ++half) {
        softmax[half].total = __fadd_rn(softmax[half].total, totals[half]);
      }
      return;
    }
#pragma unroll
    for (int half = 0; half < kHalves; ++half) totals[half] = max_lanes(totals[half], 4);
  }
#pragma unroll
  for (int half = 0; half < kHalves; ++half) {
    const Softmax before = softmax[half];
    const float highest = fmaxf(before.peak, __fmul_rn(highest_score(scores, half), scale));
    const float peak = totals[half] > kMostWeight ? highest : before.peak;
    const float factor = exp2_fast(__fsub_rn(before.peak, peak));
    const float total = weigh_row(weights, scores, half, scale, peak);
    softmax[half] = {peak, __fmaf_rn(before.total, factor, total)};
    rescale(half, factor);
  }
}

template <int kPanels>
__device__ inline void rescale(Sums (&out)[kPanels], int half, float factor) {
#pragma unroll
  for (int i = 0; i < 16 * kPanels; ++i) {
    float& value = out[i / 16][i % 16 / 2][2 * half + i % 2];
    value = __fmul_rn(value, factor);
  }
}

__device__ inline Softmax end_subsplit(Softmax softmax) {
  return {softmax.peak, sum_lanes(softmax.total, 4)};
}

template <int kSize>
__device__ inline void save_subsplit(Partial<kSize>* partial, Softmax softmax, const Sums* out,
                                     int half) {
  const Softmax ended = end_subsplit(softmax);
  const int lane = threadIdx.x % 4;
  if (lane == 0) partial->softmax = ended;
  partial->lane_totals[lane] = softmax.total;
#pragma unroll
  for (int i = 0; i < kSize / 8; ++i) {
    const float* values = out[i / 8][i % 8] + 2 * half;
    *reinterpret_cast<float2*>(partial->out + i * 8 + lane * 2) = {values[0], values[1]};
  }
}

// From the workspace.
template <int kSize, int kPanels>
__device__ inline void resume_subsplit(const Partial<kSize>* partial, Softmax& softmax,
                                       Sums (&out)[kPanels], int half) {
  const int lane = threadIdx.x % 4;
  softmax = {__ldcg(&partial->softmax.peak), __ldcg(partial->lane_totals + lane)};
#pragma unroll
  for (int i = 0; i < kSize / 8; ++i) {
    const float2 values = __ldcg(reinterpret_cast<const float2*>(partial->out + i * 8 + lane * 2));
    out[i / 8][i % 8][2 * half] = values.x;
    out[i / 8][i % 8][2 * half + 1] = values.y;
  }
}

// Folds a finished subsplit into the ones before it: first the softmax, then each output value.
class Fold {
 public:
  __device__ Fold(Softmax& folded, Softmax subsplit) {
    const float peak = fmaxf(folded.peak, subsplit.peak);
    earlier_ = exp2_fast(__fsub_rn(folded.peak, peak));
    later_ = exp2_fast(__fsub_rn(subsplit.peak, peak));
    folded = {peak, (*this)(folded.total, subsplit.total)};
  }

  __device__ float operator()(float folded, float subsplit) const {
    return __fmaf_rn(subsplit, later_, __fmul_rn(folded, earlier_));
  }

 private:
  float earlier_, later_;
};

__device__ inline uint32_t attended(float first, float second, Softmax folded) {
  const float inverse = __fdividef(1.0f, folded.total);
  return pack(__fmul_rn(first, inverse), __fmul_rn(second, inverse));
}

}  // namespace pelton
