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

  __host__ __device__ static constexpr BlockShape shape(bool hopper) {
    constexpr bool kDequantizes = sizeof(Element) < sizeof(bf16);
    if (!is_pipelined(kHeadSize, hopper)) return lockstep::shape(kHeadSize, hopper);
    if (kHeadSize == 64) return {3, 16, 1, kDequantizes ? 56 : 32, kDequantizes ? 152 : 160};
    if (kHeadSize < 256) return {2, 10, 1, kDequantizes ? 56 : 40, kDequantizes ? 224 : 232};
    // Half of the folded sums fit in shared memory, and ptxas spills a few of the rest.
    return {2, 3, 1, kDequantizes ? 56 : 24, kDequantizes ? 224 : 240, true, 16};
  }

  const AttentionWork* work;

  __device__ bool reads_old_keys() const { return false; }
  __device__ bool has_kernel_beside() const { return decodes_beside_prefill(work); }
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
    static constexpr int kSize = unit_size(kHeadSize, PELTON_HOPPER), kPanels = head_panels(kSize);
    static constexpr BlockShape kShape = shape(PELTON_HOPPER);

   public:
    __device__ Rows(const PrefillWork& work, const Unit& unit, uint32_t memory) : memory_(memory) {
#pragma unroll
      for (int block = 0; block < kSize / 8; ++block) put(block, {});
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
      const Fold upper(softmax_[0], pelton::end_subsplit(subsplit[0]));
      const Fold lower(softmax_[1], pelton::end_subsplit(subsplit[1]));
#pragma unroll
      for (int block = 0; block < kSize / 8; ++block) {
        const auto [a, b, c, d] = get(block);
        const float* next = subsplit_out[block / 8][block % 8];
        put(block, {upper(a, next[0]), upper(b, next[1]), lower(c, next[2]), lower(d, next[3])});
      }
    }

    __device__ void finish(const PrefillWork& work, const Unit& unit) const {
      Sums out[kPanels];
#pragma unroll
      for (int block = 0; block < kSize / 8; ++block) {
        const auto [a, b, c, d] = get(block);
        float* sums = out[block / 8][block % 8];
        sums[0] = a, sums[1] = b, sums[2] = c, sums[3] = d;
      }
      write_rows<kSize>(work, unit, softmax_, out);
    }

   private:
    // The folded sums are needed only once in a subsplit, so they give way to those of the loop.
    __device__ uint32_t place(int block) const {
      const int thread = threadIdx.x - kGroupThreads;
      return memory_ + (block * kShape.groups * kGroupThreads + thread) * sizeof(float4);
    }

    __device__ float4 get(int block) const {
      if (block >= kShape.stored_blocks) return held_[block];
      float4 sums;
      asm volatile("ld.shared.v4.f32 {%0, %1, %2, %3}, [%4];"
                   : "=f"(sums.x), "=f"(sums.y), "=f"(sums.z), "=f"(sums.w)
                   : "r"(place(block)));
      return sums;
    }

    __device__ void put(int block, float4 sums) {
      if (block >= kShape.stored_blocks) {
        held_[block] = sums;
        return;
      }
      asm volatile("st.shared.v4.f32 [%0], {%1, %2, %3, %4};" ::"r"(place(block)), "f"(sums.x),
                   "f"(sums.y), "f"(sums.z), "f"(sums.w));
    }

    uint32_t memory_;
    int first_keys_[2], last_keys_[2], first_masked_tile_;
    Softmax softmax_[2];
    float4 held_[kSize / 8];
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
    if constexpr (is_pipelined(head_size(), true)) {
      if (attention.window == kNoWindow && !attention.sinks) {
        return launch_units(PrefillWork<head_size(), Element, true>{{attention}, work}, most_items);
      }
    }
    launch_units(PrefillWork<head_size(), Element, false>{{attention}, work}, most_items);
  });
}

}  // namespace pelton
