// prefill_attention: causal attention for spans of many tokens, over their cached pages.
// Shapes: head size 64, 96, 128, 256 or 512; any number of query heads per KV head.
// Layout: see tile_attention.cuh. A row folds each subsplit as it ends.
// Sum:    see attention.cuh.
// Bound:  tensor cores and exp, about equally at head size 64.
#include "attention/tile_attention.cuh"

namespace pelton {
namespace {

using namespace tiled;

// The pipelined loop has no registers to spare, so it has a plain form, with no window or sinks.
template <int kHead, class Stored, bool kPlain>
struct PrefillWork {
  using Element = Stored;
  static constexpr int kHeadSize = kHead;
  [[maybe_unused]] static constexpr bool kReadsOldKeys = false;
  static constexpr int kSize = slice_size(kHeadSize), kPanels = slice_panels(kHeadSize);

  __host__ __device__ static constexpr BlockShape shape(bool hopper) {
    constexpr bool kDequantizes = sizeof(Element) < sizeof(bf16);
    if (!is_pipelined(kHeadSize, hopper)) return lockstep::shape(kHeadSize, hopper);
    if (kHeadSize == 64) return {3, 6, 1, kDequantizes ? 56 : 32, kDequantizes ? 152 : 160};
    return {2, kHeadSize > kWidestSlice ? 3 : 5, 1, kDequantizes ? 56 : 40,
            kDequantizes ? 224 : 232};
  }

  Attention attention;
  const AttentionWork* work;

  __device__ int items() const { return work->prefill_items; }

  __device__ Unit unit(int index, int head, int slice) const {
    const PrefillItem item = items_at<PrefillItem>(work, work->prefill_offset)[index];
    const int end_pair = min(item.first_pair + shape(PELTON_HOPPER).groups * kGroupRows,
                             item.length * attention.group);
    const int last_key = item.start + (end_pair - 1) / attention.group;
    const int first_position = item.start + item.first_pair / attention.group;
    const int first_key = kPlain ? 0 : first_visible_key(attention, first_position);
    return {head,
            slice,
            item.slot,
            item.first_row,
            item.first_pair,
            end_pair,
            Unit::first_round(first_key),
            -1,
            first_key,
            last_key};
  }

  __device__ int row(const Unit& unit, int token) const { return unit.first_token + token; }

  class Rows {
   public:
    __device__ Rows(const PrefillWork& work, const Unit& unit) : attention_(work.attention) {
      const int group = work.attention.group, last_token = (unit.end_pair - 1) / group;
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const int pair = thread_pair<kHeadSize>(unit) + 8 * half;
        positions_[half] = unit.last_key - max(0, last_token - pair / group);
        if (!kPlain) softmax_[half] = sink_of(attention_, unit.head * group + pair % group);
      }
      first_masked_tile_ = uniform(positions_[0]) / kTileKeys;
    }

    __device__ void mask(Sums& scores, int tile) const {
      if (!kPlain && tile * kTileKeys < first_visible_key(attention_, positions_[1])) {
        mask_past(scores, 0, tile, first_visible_key(attention_, positions_[0]));
        mask_past(scores, 1, tile, first_visible_key(attention_, positions_[1]));
      }
      if (tile < first_masked_tile_) return;
      mask_future(scores, 0, tile, positions_[0]);
      mask_future(scores, 1, tile, positions_[1]);
    }

    __device__ void end_subsplit(int, const Softmax (&subsplit)[2],
                                 const Sums (&subsplit_out)[kPanels]) {
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const Fold fold(softmax_[half], pelton::end_subsplit(subsplit[half]));
#pragma unroll
        for (int i = 0; i < kSize / 4; ++i) {
          const int p = i / 16, block = i % 16 / 2, j = 2 * half + i % 2;
          out_[p][block][j] = fold(out_[p][block][j], subsplit_out[p][block][j]);
        }
      }
    }

    __device__ void finish(const PrefillWork& work, const Unit& unit) const {
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const int pair = thread_pair<kHeadSize>(unit) + 8 * half;
        bf16* target =
            work.attention.out + head_offset<kHeadSize>(work, unit, pair) + unit.slice * kSize;
#pragma unroll
        for (int run = 0; run < kSize / 32; ++run) {
          Pack pairs;
#pragma unroll
          for (int i = 0; i < 4; ++i) {
            const float* values = out_[run / 2][run % 2 * 4 + i] + 2 * half;
            pairs.pairs[i] = attended(values[0], values[1], softmax_[half]);
          }
          pairs = transposed(pairs);
          if (pair < unit.end_pair) store(target + run * 32 + threadIdx.x % 4 * 8, pairs);
        }
      }
    }

   private:
    const Attention& attention_;
    int positions_[2], first_masked_tile_;
    Softmax softmax_[2];
    Sums out_[kPanels] = {};
  };
};

}  // namespace

ItemLimits prefill_limits(const KvCache& kv) {
  ItemLimits limits;
  with_kv_types(kv, [&](auto head_size, auto element) {
    limits = item_limits<PrefillWork<head_size(), decltype(element), false>>();
  });
  return limits;
}

void prefill_attention(const Attention& attention, const AttentionWork* work, int most_items) {
  with_kv_types(attention.kv, [&](auto head_size, auto element) {
    using Element = decltype(element);
    if constexpr (head_size() <= kWidestSlice) {
      if (attention.window == kNoWindow && !attention.sinks) {
        return launch_units(PrefillWork<head_size(), Element, true>{attention, work}, most_items);
      }
    }
    launch_units(PrefillWork<head_size(), Element, false>{attention, work}, most_items);
  });
}

}  // namespace pelton
