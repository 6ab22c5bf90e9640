// decode_attention: attention for rows that come one or a few per sequence.
// Shapes: head size 64, 96 or 128; up to 16 query heads per KV head.
// Layout: a block takes one row, one KV head and one segment, and reads those keys once for the
//         whole query group. Each of its warps streams one strand through a ring of its own. If
//         the row has several segments, the last block to finish folds them.
// Sum:    see attention.cuh.
// Bound:  reading the keys and values once; latency for short contexts.
#include "attention.cuh"

namespace pelton {
namespace {

constexpr int kThreads = 32 * kStrands;
constexpr int kHalfRows = 8;
constexpr int kStrandTiles = kSegmentTiles / kStrands;
static_assert(kStrandTiles * kTilePages <= 32, "each lane holds one of the strand's pages");

// A warp's shared memory. FP8 panels take half the room, behind one that they are widened into.
template <class Element>
struct WarpRing {
  static constexpr bool kWidens = sizeof(Element) < sizeof(bf16);
  static constexpr int kStages = kWidens ? 2 : 3;
  static constexpr int kStageBytes = kTileKeys * kPanelWidth * sizeof(Element);
  static constexpr int kFirstStage = kWidens ? kKvPanelBytes : 0;
  static constexpr int kBytes = kFirstStage + kStages * kStageBytes;
};

// One query head's share of a finished strand.
template <int kHeadSize>
struct alignas(16) Partial {
  float out[kHeadSize];
  Softmax softmax;
};

// Runs this warp's strand, and leaves a Partial per query head at the start of its ring.
template <int kHeadSize, class Element>
__device__ void attend_strand(const Attention& attention, const DecodeItem& item, int head,
                              uint32_t ring) {
  constexpr int kPanels = head_panels(kHeadSize);
  using Ring = WarpRing<Element>;
  constexpr int kStages = Ring::kStages, kStageBytes = Ring::kStageBytes;
  const uint32_t stages = ring + Ring::kFirstStage;
  const int lane = threadIdx.x % 32;
  const int first_tile = item.segment * kSegmentTiles + threadIdx.x / 32;
  const int tiles =
      min(kStrandTiles, (item.position / kTileKeys - first_tile + kStrands) / kStrands);
  const int page_index =
      (first_tile + lane / kTilePages * kStrands) * kTilePages + lane % kTilePages;
  const bool has_page = lane / kTilePages < tiles && page_index * kPageTokens <= item.position;
  const int* table = attention.tables.pages + int64_t(item.slot) * attention.tables.width;
  const int page = has_page ? __ldcg(table + page_index) : 0;
  const KvCache& kv = attention.kv;

  const auto tile_of = [&](int panel) { return first_tile + panel / (2 * kPanels) * kStrands; };
  const auto load = [&](int panel, int stage) {
    if (panel < tiles * 2 * kPanels) {
      const int first_lane = panel / (2 * kPanels) * kTilePages;
      copy_kv_panel<kHeadSize, 32>(
          stages + stage * kStageBytes, tile_of(panel), panel, item.position, [&](int i) {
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
    if (attention.group > kHalfRows) visit(1);
  };
  int loaded = 0;
  for (; loaded < kStages && (tile_of(loaded) + 1) * kTileKeys <= item.span_start; ++loaded) {
    load(loaded, loaded);
  }
  wait_for_inputs();
  for_each_half([&](int half) {
    const int query = min(half * kHalfRows + lane / 4, attention.group - 1);
    load_query<kHeadSize>(q, half, queries + query * kHeadSize);
  });
  for (; loaded < kStages; ++loaded) load(loaded, loaded);

  RingCursor place;
  const auto with_next_panel = [&](auto use) {
    wait_for_copies<kStages - 1>();
    const uint32_t arrived = stages + place.stage * kStageBytes;
    if constexpr (Ring::kWidens) {
      constexpr int kRuns = kStageBytes / 512;  // of 16 values: those that this lane copied
      uint4 bytes[kRuns];
#pragma unroll
      for (int i = 0; i < kRuns; ++i) bytes[i] = shared_pointer<uint4>(arrived)[i * 32 + lane];
#pragma unroll
      for (int i = 0; i < kRuns; ++i)
        Fp8Scale().widen_into_panel(ring + (i * 32 + lane) * 32, bytes[i]);
      load(loaded++, place.stage);
    }
    __syncwarp();
    use(Ring::kWidens ? ring : arrived);
    __syncwarp();
    if constexpr (!Ring::kWidens) load(loaded++, place.stage);
    place.advance(kStages);
  };
  Softmax softmax[2];
  Sums out[kPanels] = {};
  for (int i = 0; i < tiles; ++i) {
    Sums scores = {};
#pragma unroll
    for (int p = 0; p < kPanels; ++p) {
      with_next_panel([&](uint32_t keys) { multiply_keys(scores, q + 4 * p, keys); });
    }
    Fragment weights[4] = {};
    for_each_half([&](int half) {
      if (i == tiles - 1) mask_future(scores, half, first_tile + i * kStrands, item.position);
      const float factor = weigh<kHeadSize>(scores, half, softmax[half]);
      round_weights(weights, scores, half);
#pragma unroll
      for (Sums& panel : out) rescale(panel, half, factor);
    });
#pragma unroll
    for (int p = 0; p < kPanels; ++p) {
      with_next_panel([&](uint32_t values) { multiply_values(out[p], weights, values); });
    }
  }

  for_each_half([&](int half) {
    const Softmax ended = end_strand(softmax[half]);
    auto& partial = shared_pointer<Partial<kHeadSize>>(ring)[half * kHalfRows + lane / 4];
    if (lane % 4 == 0) partial.softmax = ended;
#pragma unroll
    for (int i = 0; i < kHeadSize / 8; ++i) {
      const float* values = out[i / 8][i % 8] + 2 * half;
      *reinterpret_cast<float2*>(partial.out + i * 8 + lane % 4 * 2) = {values[0], values[1]};
    }
  });
}

// Folds strands for the values that one thread owns: four neighbours in each panel, of a query head
// in each half of the group.
template <int kHeadSize>
class RowFold {
 public:
  __device__ explicit RowFold(int group) : group_(group) {}

  __device__ void add(uint32_t partials, int stride, int strands) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      if (query(half) >= group_) return;
#pragma unroll 4
      for (int strand = 0; strand < strands; ++strand) {
        const auto& partial =
            shared_pointer<Partial<kHeadSize>>(partials + strand * stride)[query(half)];
        const Fold fold(softmax_[half], partial.softmax);
#pragma unroll
        for (int p = 0; p < kPanels; ++p) {
          if (column(p) >= kHeadSize) continue;
          const float4 next = *reinterpret_cast<const float4*>(partial.out + column(p));
          float4& out = out_[half][p];
          out = {fold(out.x, next.x), fold(out.y, next.y), fold(out.z, next.z),
                 fold(out.w, next.w)};
        }
      }
    }
  }

  __device__ void write(bf16* group_out) const {
#pragma unroll
    for (int i = 0; i < 2 * kPanels; ++i) {
      const int half = i / kPanels, p = i % kPanels;
      if (query(half) >= group_ || column(p) >= kHeadSize) continue;
      const float4& out = out_[half][p];
      *reinterpret_cast<uint2*>(group_out + query(half) * kHeadSize + column(p)) = {
          attended(out.x, out.y, softmax_[half]), attended(out.z, out.w, softmax_[half])};
    }
  }

 private:
  static constexpr int kPanels = head_panels(kHeadSize);
  static_assert(kThreads == kHalfRows * kPanelWidth / 4 && kMaxGroup == 2 * kHalfRows);

  __device__ static int query(int half) { return half * kHalfRows + threadIdx.x / 16; }
  __device__ static int column(int panel) { return panel * kPanelWidth + threadIdx.x % 16 * 4; }

  int group_;
  Softmax softmax_[2];
  float4 out_[2][kPanels] = {};
};

// Publishes this block's strands. True in the block that is the last of its row and head to do so.
__device__ bool publish(float4* target, uint32_t ring, int strand_bytes, int* arrivals,
                        int segments) {
  for (int i = threadIdx.x % 32; i < strand_bytes / 16; i += 32) {
    target[threadIdx.x / 32 * strand_bytes / 16 + i] = shared_pointer<float4>(ring)[i];
  }
  __syncthreads();
  bool last = false;
  if (threadIdx.x == 0) {
    unsigned earlier;  // the count wraps to zero, ready for the next launch
    asm volatile("atom.acq_rel.gpu.inc.u32 %0, [%1], %2;"
                 : "=r"(earlier)
                 : "l"(arrivals), "r"(segments - 1)
                 : "memory");
    last = earlier == segments - 1;
  }
  return __syncthreads_or(last);
}

template <int kHeadSize, class Element>
__global__ void __launch_bounds__(kThreads)
    decode_attention_kernel(const Attention attention, const AttentionWork* work, float* partials,
                            int* arrivals) {
  constexpr int kWarpBytes = WarpRing<Element>::kBytes;
  let_next_kernel_start();
  const int heads = attention.kv.heads, units = work->decode_items * heads;
  const uint32_t memory = dynamic_shared_memory(), ring = memory + threadIdx.x / 32 * kWarpBytes;
  const int strand_bytes = attention.group * sizeof(Partial<kHeadSize>);
  if (units == 0) wait_for_inputs();  // kernels must still finish in order

  for (int unit = blockIdx.x; unit < units; unit += gridDim.x) {
    const DecodeItem item = reinterpret_cast<const DecodeItem*>(work + 1)[unit / heads];
    const int head = unit % heads, segments = item.position / kSegmentKeys + 1;
    bf16* out = attention.out + (int64_t(item.row) * heads + head) * attention.group * kHeadSize;
    attend_strand<kHeadSize, Element>(attention, item, head, ring);
    __syncthreads();

    RowFold<kHeadSize> fold(attention.group);
    const int first = item.first_partial * heads + head * segments;
    float4* meeting =
        reinterpret_cast<float4*>(partials) + int64_t(first) * kStrands * strand_bytes / 16;
    if (segments == 1) {
      fold.add(memory, kWarpBytes, kStrands);
      fold.write(out);
    } else if (publish(meeting + item.segment * kStrands * strand_bytes / 16, ring, strand_bytes,
                       arrivals + first, segments)) {
      const int capacity = kStrands * kWarpBytes / strand_bytes;
      for (int done = 0; done < segments * kStrands; done += capacity) {
        const int strands = min(capacity, segments * kStrands - done);
        for (int i = threadIdx.x; i < strands * strand_bytes / 16; i += kThreads) {
          copy_async(memory + i * 16, meeting + done * strand_bytes / 16 + i);
        }
        commit_copies();
        wait_for_copies<0>();
        __syncthreads();
        fold.add(memory, strand_bytes, strands);
        __syncthreads();
      }
      fold.write(out);
    }
    __syncthreads();
  }
}

}  // namespace

void decode_attention(const Attention& attention, const AttentionWork* work, int expected_items,
                      float* partials, int* arrivals, cudaStream_t stream) {
  with_kv_types(attention.kv, [&](auto head_size, auto element) {
    const Grid grid = {dim3(expected_items * attention.kv.heads), kThreads,
                       kSwizzleSpan + kStrands * WarpRing<decltype(element)>::kBytes};
    launch<decode_attention_kernel<head_size(), decltype(element)>>(grid, stream, attention, work,
                                                                    partials, arrivals);
  });
}

}  // namespace pelton
