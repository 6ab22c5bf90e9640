// cascade_attention: takes decoding rows through the tiles of keys that they share, read once.
// Shapes: as decode_attention, which must follow; no window.
// Layout: see tile_attention.cuh. Each subsplit is left in the workspace as it stands, and
//         decode_attention goes on from there.
// Sum:    see attention.cuh. Where a subsplit is put down changes no bit.
// Bound:  reading the keys and values for small groups; tensor cores and exp for large ones.
#include <climits>

#include "attention/paged_work.cuh"
#include "attention/tile_attention.cuh"

namespace pelton {
namespace {

using namespace tiled;

template <int kHeadSize, class Element>
struct CascadeWork : PagedWork<kHeadSize, Element> {
  // Most groups fill one warpgroup at most, and their units are short: small blocks overlap them.
  __host__ __device__ static constexpr BlockShape shape(bool hopper) {
    if (!is_pipelined(kHeadSize, hopper)) return lockstep::shape(kHeadSize, hopper);
    if (kHeadSize > kWidestSlice) return {2, 5, 1, 56, 224, true};
    if (kHeadSize > 64) return {1, 6, 2, 56, 200};
    return sizeof(Element) < sizeof(bf16) ? BlockShape{1, 8, 2, 56, 200}
                                          : BlockShape{1, 8, 3, 32, 128};
  }

  const AttentionWork* work;
  float* workspace;

  __device__ bool reads_old_keys() const { return true; }
  __device__ bool has_kernel_beside() const { return false; }
  __device__ int items() const { return work->cascade_items; }

  __device__ Unit unit(int index, int head, int slice) const {
    const CascadeItem item = items_at<CascadeItem>(work, work->cascade_offset)[index];
    return {head,
            slice,
            item.slot,
            item.first_sharer,
            item.first_pair,
            item.end_pair,
            item.first_tile,
            item.stop_tile,
            0,
            item.shared_tiles * kTileKeys - 1};
  }

  __device__ const Sharer& sharer(const Unit& unit, int token) const {
    return items_at<Sharer>(work, work->sharer_offset)[unit.first_token + token];
  }

  __device__ const bf16* query(const Unit& unit, int pair) const {
    const auto row = [&](int token) { return sharer(unit, token).row; };
    return this->attention.q + this->head_offset(unit, pair, row);
  }

  class Rows {
    static constexpr int kSize = unit_size(kHeadSize, PELTON_HOPPER);

   public:
    __device__ Rows(const CascadeWork& work, const Unit& unit, uint32_t)
        : group_(work.attention.group) {
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        // Pairs past the end repeat the last, and store the same bits in the same place.
        const int pair = min(thread_pair<kHeadSize>(unit) + 8 * half, unit.end_pair - 1);
        const Sharer& sharer = work.sharer(unit, pair / group_);
        partials_[half] = pair % group_ + slice_partials<kHeadSize>(
                                              work.attention, work.workspace, sharer.first_partial,
                                              sharer.splits, unit.head, unit.slice);
        slice_subsplits_[half] = sharer.splits * kSubsplits;
      }
    }

    __device__ void mask(Sums&, int) const {}

    __device__ void end_subsplit(int first_tile, const Softmax (&softmax)[2],
                                 const Sums (&out)[head_panels(kSize)]) const {
      const int subsplit = first_tile / kSplitTiles * kSubsplits + first_tile % kSubsplits;
#pragma unroll
      for (int i = 0; i < 2 * head_slices(kSize); ++i) {
        const int slice = i / 2, half = i % 2;
        save_subsplit(partials_[half] + (slice * slice_subsplits_[half] + subsplit) * group_,
                      softmax[half], out + slice * slice_panels(kSize), half);
      }
    }

    __device__ void finish(const CascadeWork&, const Unit&) const {}

   private:
    int group_, slice_subsplits_[2];
    Partial<slice_size(kHeadSize)>* partials_[2];
  };
};

}  // namespace

ItemLimits cascade_limits(const KvCache& kv) {
  ItemLimits limits;
  with_kv_types(kv, [&](auto head_size, auto element) {
    limits = item_limits<CascadeWork<head_size(), decltype(element)>>();
  });
  return limits;
}

void cascade_attention(const Attention& attention, const AttentionWork* work, float* partials) {
  with_kv_types(attention.kv, [&](auto head_size, auto element) {
    launch_units(CascadeWork<head_size(), decltype(element)>{{attention}, work, partials}, INT_MAX);
  });
}

}  // namespace pelton
