// prefill_attention: causal attention for spans of many tokens, over their cached pages. The rows
//         of an image may also see the rest of that image.
// Shapes: head size 64, 96, 128, 256 or 512; any number of query heads per KV head.
// Layout: see tile_attention.cuh. A row folds each subsplit as it ends.
// Sum:    see attention.cuh.
// Bound:  tensor cores and exp, about equally at head size 64.
#include "attention/paged_work.cuh"
#include "attention/tile_attention.cuh"

namespace pelton {
namespace {

using namespace tiled;

// The pipelined loop has no registers to spare, so it has a plain form, with no window or sinks.
template <int kHeadSize, class Element, bool kPlain>
struct PrefillWork : PagedWork<kHeadSize, Element> {
  using PagedWork<kHeadSize, Element>::attention;
  [[maybe_unused]] static constexpr bool kReadsOldKeys = false;
  static constexpr int kSize = slice_size(kHeadSize), kPanels = slice_panels(kHeadSize);

  __host__ __device__ static constexpr BlockShape shape(bool hopper) {
    constexpr bool kDequantizes = sizeof(Element) < sizeof(bf16);
    if (!is_pipelined(kHeadSize, hopper)) return lockstep::shape(kHeadSize, hopper);
    if (kHeadSize == 64) return {3, 6, 1, kDequantizes ? 56 : 32, kDequantizes ? 152 : 160};
    return {2, kHeadSize > kWidestSlice ? 3 : 5, 1, kDequantizes ? 56 : 40,
            kDequantizes ? 224 : 232};
  }

  const AttentionWork* work;

  __device__ int items() const { return work->prefill_items; }

  __device__ Unit unit(int index, int head, int slice) const {
    const PrefillItem item = items_at<PrefillItem>(work, work->prefill_offset)[index];
    const int end_pair = min(item.first_pair + shape(PELTON_HOPPER).groups * kGroupRows,
                             item.length * attention.group);
    const int last_key = max(item.start + (end_pair - 1) / attention.group, item.common_key);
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
            last_key,
            item.start,
            item.common_key};
  }

  __device__ int64_t offset(const Unit& unit, int pair) const {
    return this->head_offset(unit, pair, [&](int token) { return unit.first_token + token; });
  }

  __device__ const bf16* query(const Unit& unit, int pair) const {
    return attention.q + offset(unit, pair);
  }

  __device__ bf16* output(const Unit& unit, int pair) const {
    return attention.out + offset(unit, pair);
  }

  class Rows {
   public:
    __device__ Rows(const PrefillWork& work, const Unit& unit) {
      const int group = work.attention.group;
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const int pair = min(thread_pair<kHeadSize>(unit) + 8 * half, unit.end_pair - 1);
        const int position = unit.first_position + pair / group;
        first_keys_[half] = kPlain ? 0 : first_visible_key(work.attention, position);
        last_keys_[half] = max(position, unit.common_key);
        if (!kPlain) softmax_[half] = sink_of(work.attention, unit.head * group + pair % group);
      }
      first_masked_tile_ = uniform(last_keys_[0]) / kTileKeys;
    }

    __device__ void mask(Sums& scores, int tile) const {
      if (!kPlain && tile * kTileKeys < first_keys_[1]) {
        mask_past(scores, 0, tile, first_keys_[0]);
        mask_past(scores, 1, tile, first_keys_[1]);
      }
      if (tile < first_masked_tile_) return;
      mask_future(scores, 0, tile, last_keys_[0]);
      mask_future(scores, 1, tile, last_keys_[1]);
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
      write_rows<kSize>(work, unit, softmax_, out_);
    }

   private:
    int first_keys_[2], last_keys_[2], first_masked_tile_;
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
        return launch_units(PrefillWork<head_size(), Element, true>{{attention}, work}, most_items);
      }
    }
    launch_units(PrefillWork<head_size(), Element, false>{{attention}, work}, most_items);
  });
}

}  // namespace pelton
