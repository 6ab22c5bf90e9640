// decode_attention: attention for rows that come one or a few per sequence.
// Shapes: head size 64, 96, 128, 256 or 512; up to 16 query heads per KV head.
// Layout: a block takes one row, one slice of a KV head and one split, and reads those keys
//         once for the whole query group. Each of its warps streams one subsplit through a pipeline
//         of its own. If the row has several splits, the last block to finish folds them. Subsplits
//         go on from where cascade_attention left them, and splits that it finished have no block.
// Sum:    see attention.cuh.
// Bound:  reading the keys and values once; latency for short contexts.
#include "attention/attention.cuh"

namespace pelton {
namespace {

constexpr int kThreads = 32 * kSubsplits;
constexpr int kHalfRows = 8;
constexpr int kSubsplitTiles = kSplitTiles / kSubsplits;
static_assert(kSubsplitTiles * kTilePages <= 32, "each lane holds one of the subsplit's pages");

// A warp's shared memory. FP8 panels take half the room, behind one that they are dequantized into.
template <class Stored, int kDepth>
struct WarpPipeline {
  using Element = Stored;
  static constexpr bool kDequantizes = sizeof(Element) < sizeof(bf16);
  static constexpr int kStages = kDepth;
  static constexpr int kStageBytes = kTileKeys * kPanelWidth * sizeof(Element);
  static constexpr int kFirstStage = kDequantizes ? kKvPanelBytes : 0;
  static constexpr int kBytes = kFirstStage + kStages * kStageBytes;
};

// Fills one half of the fragments with a query row; `q` points at the start of its head.
template <int kHeadSize, int kSteps>
__device__ void load_query(Fragment (&fragments)[kSteps], int half, const bf16* q) {
#pragma unroll
  for (int i = 0; i < kHeadSize / 8; ++i) {
    fragments[i / 2][i % 2 * 2 + half] = load_pair(q + i * 8 + threadIdx.x % 4 * 2);
  }
}

// Runs this warp's subsplit, and leaves a Partial per query head at the start of its pipeline.
// `saved` is the split's place in the workspace. Calls meanwhile() once its loads are under way.
template <int kHeadSize, int kHalves, class Pipeline, class Meanwhile>
__device__ void attend_subsplit(const Attention& attention, const DecodeItem& item, int head,
                                int slice, uint32_t pipeline, bool has_inputs,
                                const Partial<slice_size(kHeadSize)>* saved, Meanwhile meanwhile) {
  constexpr int kPanels = head_panels(kHeadSize), kTilePanels = tile_panels(kHeadSize);
  using Element = typename Pipeline::Element;
  constexpr int kStages = Pipeline::kStages, kStageBytes = Pipeline::kStageBytes;
  const uint32_t stages = pipeline + Pipeline::kFirstStage;
  const int lane = threadIdx.x % 32;
  const int subsplit = threadIdx.x / 32, subsplit_start = item.split * kSplitTiles + subsplit;
  const int first_key = first_visible_key(attention, item.position);
  const int skipped_tiles = max(item.shared_tiles, first_key / kTileKeys);
  const int skipped = max(0, skipped_tiles - subsplit_start + kSubsplits - 1) / kSubsplits;
  const int first_tile = subsplit_start + skipped * kSubsplits;
  const int tiles = min(kSubsplitTiles - skipped,
                        (item.position / kTileKeys - first_tile + kSubsplits) / kSubsplits);
  const int page_index =
      (first_tile + lane / kTilePages * kSubsplits) * kTilePages + lane % kTilePages;
  const bool has_page = lane / kTilePages < tiles && page_index * kPageTokens <= item.position;
  const int* table = attention.tables.pages + int64_t(item.slot) * attention.tables.width;
  // The window's first page stands in for those before it, which may have been released.
  const int page = has_page ? __ldcg(table + max(page_index, first_key / kPageTokens)) : 0;
  const KvCache& kv = attention.kv;

  const auto tile_of = [&](int panel) { return first_tile + panel / kTilePanels * kSubsplits; };
  const auto load = [&](int panel, int stage) {
    if (panel < tiles * kTilePanels) {
      const int first_lane = panel / kTilePanels * kTilePages;
      copy_kv_panel<kHeadSize, 32, copy_evicting_first>(
          stages + stage * kStageBytes, pool_layout(kHeadSize), tile_of(panel),
          cached_panel<kHeadSize>(panel, slice), item.position, [&](int i) {
            const int its_page = __shfl_sync(kAllLanes, page, first_lane + i);
            return kv_page<Element, kHeadSize>(kv, its_page, head);
          });
    }
    commit_copies();
  };

  // Old keys load while the projection before this kernel still runs.
  Fragment q[4 * kPanels] = {};
  const bf16* queries =
      attention.q + (int64_t(item.row) * kv.heads + head) * attention.group * kHeadSize;
  const auto for_each_half = [&](auto visit) {
    visit(0);
    if constexpr (kHalves == 2) visit(1);
  };
  int loaded = 0;
  for (; loaded < kStages && (tile_of(loaded) + 1) * kTileKeys <= item.span_start; ++loaded) {
    load(loaded, loaded);
  }
  Softmax softmax[2];
  Sums out[slice_panels(kHeadSize)] = {};
  const bool resumes = item.shared_tiles > subsplit_start;
  if (!has_inputs) wait_for_inputs();
  for_each_half([&](int half) {
    const int query = min(half * kHalfRows + lane / 4, attention.group - 1);
    load_query<kHeadSize>(q, half, queries + query * kHeadSize);
    if (resumes) {
      resume_subsplit(saved + subsplit * attention.group + query, softmax[half], out, half);
    }
  });
  for (; loaded < kStages; ++loaded) load(loaded, loaded);
  meanwhile();

  PipelineState place;
  const auto with_next_panel = [&](auto use) {
    wait_for_copies<kStages - 1>();
    const uint32_t arrived = stages + place.stage * kStageBytes;
    if constexpr (Pipeline::kDequantizes) {
      constexpr int kRuns = kStageBytes / 512;  // of 16 values: those that this lane copied
      uint4 bytes[kRuns];
#pragma unroll
      for (int i = 0; i < kRuns; ++i) bytes[i] = shared_pointer<uint4>(arrived)[i * 32 + lane];
#pragma unroll
      for (int i = 0; i < kRuns; ++i)
        dequantize_fp8_into_panel(pipeline + (i * 32 + lane) * 32, bytes[i]);
      load(loaded++, place.stage);
    }
    __syncwarp();
    use(Pipeline::kDequantizes ? pipeline : arrived);
    __syncwarp();
    if constexpr (!Pipeline::kDequantizes) load(loaded++, place.stage);
    place.advance(kStages);
  };
  for (int i = 0; i < tiles; ++i) {
    Sums scores = {};
#pragma unroll
    for (int p = 0; p < kPanels; ++p) {
      with_next_panel([&](uint32_t keys) { multiply_keys(scores, q + 4 * p, keys); });
    }
    Fragment weights[4] = {};
    for_each_half([&](int half) {
      if (i == tiles - 1) mask_future(scores, half, first_tile + i * kSubsplits, item.position);
      if (i == 0 && first_key) mask_past(scores, half, first_tile, first_key);
    });
    // A softmax that starts here would overflow anyway.
    const bool raises_peaks = in_first_split(first_tile) || (i == 0 && !resumes);
    weigh<kHalves, /*kRepeats=*/true>(weights, scores, score_scale(kHeadSize), softmax,
                                      raises_peaks,
                                      [&](int half, float factor) { rescale(out, half, factor); });
#pragma unroll
    for (Sums& panel : out) {
      with_next_panel([&](uint32_t values) { multiply_values(panel, weights, values); });
    }
  }

  for_each_half([&](int half) {
    auto* partials = shared_pointer<Partial<slice_size(kHeadSize)>>(pipeline);
    save_subsplit(partials + half * kHalfRows + lane / 4, softmax[half], out, half);
  });
}

// Folds subsplits for the values that one thread owns: four neighbours in each panel, of a query
// head in each half of the group.
template <int kHeadSize, int kHalves>
class RowFold {
  static constexpr int kSize = slice_size(kHeadSize), kPanels = slice_panels(kHeadSize);

 public:
  __device__ RowFold(const Attention& attention, int head) : group_(attention.group) {
#pragma unroll
    for (int half = 0; half < kHalves; ++half) {
      softmax_[half] = sink_of(attention, head * group_ + min(query(half), group_ - 1));
    }
  }

  // Each subsplit's partials lie `stride` bytes after those of the one before.
  __device__ void add_from_shared(uint32_t partials, int stride, int subsplits) {
    add(
        subsplits,
        [&](int subsplit) { return shared_pointer<Partial<kSize>>(partials + subsplit * stride); },
        [](auto* value) { return *value; });
  }

  __device__ void add_from_workspace(const Partial<kSize>* partials, int subsplits) {
    add(
        subsplits, [&](int subsplit) { return partials + subsplit * group_; },
        [](auto* value) { return __ldcg(value); });
  }

  __device__ void write(bf16* group_out) const {
#pragma unroll
    for (int i = 0; i < kHalves * kPanels; ++i) {
      const int half = i / kPanels, p = i % kPanels;
      if (query(half) >= group_ || column(p) >= kSize) continue;
      const float4& out = out_[half][p];
      *reinterpret_cast<uint2*>(group_out + query(half) * kHeadSize + column(p)) = {
          attended(out.x, out.y, softmax_[half]), attended(out.z, out.w, softmax_[half])};
    }
  }

 private:
  static_assert(kThreads == kHalfRows * kPanelWidth / 4 && kMaxGroup == 2 * kHalfRows);

  __device__ static int query(int half) { return half * kHalfRows + threadIdx.x / 16; }
  __device__ static int column(int panel) { return panel * kPanelWidth + threadIdx.x % 16 * 4; }

  // Four subsplits at a time, so that their loads overlap.
  template <class Locate, class Read>
  __device__ void add(int subsplits, Locate locate, Read read) {
#pragma unroll
    for (int half = 0; half < kHalves; ++half) {
      if (query(half) >= group_) return;
#pragma unroll 1
      for (int first = 0; first < subsplits; first += kSubsplits) {
        float2 ends[kSubsplits];
        float4 next[kSubsplits][kPanels];
#pragma unroll
        for (int i = 0; i < kSubsplits; ++i) {
          const Partial<kSize>* partial = locate(first + i) + query(half);
          ends[i] = read(reinterpret_cast<const float2*>(&partial->softmax));
#pragma unroll
          for (int p = 0; p < kPanels; ++p) {
            next[i][p] =
                read(reinterpret_cast<const float4*>(partial->out + min(column(p), kSize - 4)));
          }
        }
#pragma unroll
        for (int i = 0; i < kSubsplits; ++i) {
          const Fold fold(softmax_[half], {ends[i].x, ends[i].y});
#pragma unroll
          for (int p = 0; p < kPanels; ++p) {
            const auto& [x, y, z, w] = next[i][p];
            float4& out = out_[half][p];
            out = {fold(out.x, x), fold(out.y, y), fold(out.z, z), fold(out.w, w)};
          }
        }
      }
    }
  }

  int group_;
  Softmax softmax_[kHalves];
  float4 out_[kHalves][kPanels] = {};
};

// Publishes this block's subsplits. True in the block that is the last of its row and head to do
// so.
__device__ bool publish(float4* target, uint32_t pipeline, int subsplit_bytes, int* arrivals,
                        int splits) {
  for (int i = threadIdx.x % 32; i < subsplit_bytes / 16; i += 32) {
    target[threadIdx.x / 32 * subsplit_bytes / 16 + i] = shared_pointer<float4>(pipeline)[i];
  }
  return is_last_to_arrive(arrivals, splits);
}

template <int kHeadSize, int kHalves, class Pipeline>
__global__ void __launch_bounds__(kThreads, kHeadSize == 64 && kHalves == 1 ? 3 : 1)
    decode_attention_kernel(const Attention attention, const AttentionWork* work, float* partials,
                            int* arrivals) {
  let_next_kernel_start();
  constexpr int kSize = slice_size(kHeadSize), kSlices = head_slices(kHeadSize);
  const int heads = attention.kv.heads, slices = heads * kSlices;
  const int units = work->decode_items * slices;
  const uint32_t memory = dynamic_shared_memory(),
                 pipeline = memory + threadIdx.x / 32 * Pipeline::kBytes;
  const int subsplit_bytes = attention.group * sizeof(Partial<kSize>);
  const bool has_inputs = decodes_beside_prefill(work);

  for (int unit = blockIdx.x; unit < units; unit += gridDim.x) {
    const DecodeItem item = decode_item(work, unit / slices);
    const int head = unit % slices / kSlices, slice = unit % kSlices;
    // Splits that a window has left behind have no place in the workspace.
    const int first_split = first_visible_key(attention, item.position) / kSplitKeys;
    const int splits = item.position / kSplitKeys + 1 - first_split;
    bf16* out = attention.out + (int64_t(item.row) * heads + head) * attention.group * kHeadSize +
                slice * kSize;
    const int shared_splits = item.shared_tiles / kSplitTiles, own = splits - shared_splits;
    auto* meeting =
        slice_partials<kHeadSize>(attention, partials, item.first_partial, splits, head, slice);
    const auto split = [&](int index) { return meeting + index * kSubsplits * attention.group; };
    auto* own_place = split(item.split - first_split);
    RowFold<kHeadSize, kHalves> fold(attention, head);
    attend_subsplit<kHeadSize, kHalves, Pipeline>(
        attention, item, head, slice, pipeline, has_inputs, own_place,
        [&] { fold.add_from_workspace(meeting, shared_splits * kSubsplits); });
    __syncthreads();

    if (own == 1) {
      fold.add_from_shared(memory, Pipeline::kBytes, kSubsplits);
      fold.write(out);
    } else if (publish(reinterpret_cast<float4*>(own_place), pipeline, subsplit_bytes,
                       arrivals + item.first_partial * slices + unit % slices, own)) {
      const int capacity = Pipeline::kBytes / subsplit_bytes;  // in splits
      for (int done = shared_splits; done < splits; done += capacity) {
        const int subsplits = min(capacity, splits - done) * kSubsplits;
        for (int i = threadIdx.x; i < subsplits * subsplit_bytes / 16; i += kThreads) {
          copy_async(memory + i * 16, reinterpret_cast<const float4*>(split(done)) + i);
        }
        commit_copies();
        wait_for_copies<0>();
        __syncthreads();
        fold.add_from_shared(memory, subsplit_bytes, subsplits);
        __syncthreads();
      }
      fold.write(out);
    }
    __syncthreads();
  }
  if (blockIdx.x == 0) wait_for_inputs();  // kernels must finish in order, whatever they needed
}

}  // namespace

void decode_attention(const Attention& attention, const AttentionWork* work, int expected_items,
                      bool is_crowded, float* partials, int* arrivals) {
  with_kv_types(attention.kv, [&](auto head_size, auto element) {
    constexpr int kHeadSize = decltype(head_size)::value;
    using Element = decltype(element);
    using Pipeline = WarpPipeline<Element, sizeof(Element) < sizeof(bf16) ? 2 : 3>;
    // It trades a third stage for a third block, which wider heads have no registers for.
    using CrowdedPipeline = std::conditional_t<kHeadSize == 64, WarpPipeline<Element, 2>, Pipeline>;
    const auto run = [&](auto halves, auto pipeline) {
      const Grid grid = {dim3(expected_items * attention.kv.heads * head_slices(kHeadSize)),
                         kThreads, kSwizzleSpan + kSubsplits * pipeline.kBytes};
      launch<decode_attention_kernel<kHeadSize, halves(), decltype(pipeline)>>(
          grid, attention, work, partials, arrivals);
    };
    constexpr std::integral_constant<int, 1> kOneHalf;
    if (attention.group > kHalfRows) return run(std::integral_constant<int, 2>(), Pipeline());
    is_crowded ? run(kOneHalf, CrowdedPipeline()) : run(kOneHalf, Pipeline());
  });
}

}  // namespace pelton
