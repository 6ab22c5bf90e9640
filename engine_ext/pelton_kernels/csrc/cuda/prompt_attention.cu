// prompt_attention: causal attention for spans of many tokens, over their cached pages.
// Shapes: head size 64, 96 or 128; any number of query heads per KV head.
// Layout: the rows of the product are a span's (token, query head) pairs for one KV head. A block
//         has one warpgroup that copies tiles into a ring, and two or three that take 64 rows each,
//         by wgmma on Hopper and mma.sync elsewhere. Blocks stay resident and share out the items.
// Sum:    see attention.cuh.
// Bound:  tensor cores and exp, about equally at head size 64.
#include <algorithm>

#include "attention.cuh"
#include "wgmma.cuh"

namespace pelton {
namespace {

constexpr int kGroupRows = 64;

__host__ __device__ constexpr int consumer_groups(int head_size, bool hopper) {
  return hopper && head_size == 64 ? 3 : 2;
}

// The portable ring fits the 99 KB of an sm_86 block.
__host__ __device__ constexpr int ring_stages(int head_size, bool hopper) {
  return head_size == 64 ? 6 : hopper ? 5 : 3;
}

template <int kHeadSize>
struct Shape {
  static constexpr int kPanels = head_panels(kHeadSize);
  static constexpr int kStageBytes = 2 * kPanels * kKvPanelBytes;  // keys, then values
  static constexpr int kStages = ring_stages(kHeadSize, PELTON_HOPPER);
  static constexpr int kGroups = consumer_groups(kHeadSize, PELTON_HOPPER);
};

struct Ring {
  Barriers full, empty;
  uint32_t buffers;
};

// An item for one KV head.
struct Unit : PromptItem {
  int head;
  int last_key;
  int tiles;
};

// Items come heaviest first, so dealing them back and forth evens out the blocks' work.
template <int kHeadSize, class Visit>
__device__ void for_each_unit(const Attention& attention, const AttentionWork* work, Visit visit) {
  const int heads = attention.kv.heads, items = work->prompt_items;
  for (int round = 0;; ++round) {
    const int index = round * gridDim.x + (round % 2 ? gridDim.x - 1 - blockIdx.x : blockIdx.x);
    if (index >= items * heads) return;
    const PromptItem item = items_at<PromptItem>(work, work->prompt_offset)[index / heads];
    const int last_pair = item.first_pair + Shape<kHeadSize>::kGroups * kGroupRows - 1;
    const int last_key = item.start + min(last_pair / attention.group, item.length - 1);
    visit(Unit{item, index % heads, last_key, last_key / kTileKeys + 1});
  }
}

// Tiles are visited strand by strand.
__device__ int next_tile(int tile, int tiles) {
  const int segment = tile - tile % kSegmentTiles, strand = tile % kStrands;
  if (tile + kStrands < min(tiles, segment + kSegmentTiles)) return tile + kStrands;
  return segment + (strand + 1 < kStrands ? strand + 1 : kSegmentTiles);
}

__device__ bool starts_strand(int tile) { return tile % kSegmentTiles < kStrands; }

// FP8 passes through registers, a tile's worth of loads at a time.
template <int kHeadSize>
__device__ void fill_stage(const Unit& unit, int tile, const fp8* (&pages)[kTilePages],
                           uint32_t target, Barrier empty, int empty_lap, Barrier full) {
  uint2 bytes[2 * Shape<kHeadSize>::kPanels][kTilePages];
  const auto for_each_run = [&](auto visit) {
#pragma unroll
    for (int panel = 0; panel < 2 * Shape<kHeadSize>::kPanels; ++panel) {
      int run = 0;
      for_each_kv_run<kHeadSize, kGroupThreads, 8>(
          tile, panel, unit.last_key, [&](int i) { return pages[i]; },
          [&](int key, int column, const fp8* source, bool valid) {
            const uint32_t offset = swizzle((key * kPanelWidth + column) * sizeof(bf16));
            visit(bytes[panel][run++], source, valid, target + panel * kKvPanelBytes + offset);
          });
    }
  };
  for_each_run([](uint2& run, const fp8* source, bool valid, uint32_t) {
    run = valid ? __ldcg(reinterpret_cast<const uint2*>(source)) : uint2{};
  });
  empty.wait(empty_lap);
  for_each_run([](uint2 run, const fp8*, bool, uint32_t place) {
    *shared_pointer<Pack>(place) = Fp8Scale().widen(run);
  });
  fence_async_proxy();
  full.arrive();
}

template <int kHeadSize>
__device__ void fill_stage(const Unit& unit, int tile, const bf16* (&pages)[kTilePages],
                           uint32_t target, Barrier empty, int empty_lap, Barrier full) {
  empty.wait(empty_lap);
#pragma unroll
  for (int panel = 0; panel < 2 * Shape<kHeadSize>::kPanels; ++panel) {
    copy_kv_panel<kHeadSize, kGroupThreads>(target + panel * kKvPanelBytes, tile, panel,
                                            unit.last_key, [&](int i) { return pages[i]; });
  }
  full.arrive_after_copies();
}

template <int kHeadSize, class Element>
__device__ void produce(const Attention& attention, const Unit& unit, const Ring& ring,
                        RingCursor& place) {
  using S = Shape<kHeadSize>;
  const int* table = attention.tables.pages + int64_t(unit.slot) * attention.tables.width;
  for (int tile = 0; tile < unit.tiles; tile = next_tile(tile, unit.tiles)) {
    const Element* pages[kTilePages];
#pragma unroll
    for (int i = 0; i < kTilePages; ++i) {
      const int page = table[min(tile * kTilePages + i, unit.last_key / kPageTokens)];
      pages[i] = kv_page<Element, kHeadSize>(attention.kv, page, unit.head);
    }
    fill_stage<kHeadSize>(unit, tile, pages, ring.buffers + place.stage * S::kStageBytes,
                          ring.empty[place.stage], place.lap ^ 1, ring.full[place.stage]);
    place.advance(S::kStages);
  }
}

template <int kSteps>
__device__ void start_scores(Sums& scores, const Fragment (&q)[kSteps], uint32_t keys) {
#if PELTON_HOPPER
  const Operand panel(keys);
#pragma unroll
  for (int step = 0; step < kSteps; ++step) {
    wgmma<false>(scores, q[step], panel + (step / 4 * kKvPanelBytes + step % 4 * 32), step > 0);
  }
#else
  clear(scores);
#pragma unroll
  for (int p = 0; p < kSteps / 4; ++p) multiply_keys(scores, q + 4 * p, keys + p * kKvPanelBytes);
#endif
  commit_products();
}

template <int kPanels>
__device__ void start_output(Sums (&out)[kPanels], const Fragment (&weights)[4], uint32_t values) {
#pragma unroll
  for (int p = 0; p < kPanels; ++p) {
#if PELTON_HOPPER
    const Operand panel(values + p * kKvPanelBytes);
#pragma unroll
    for (int step = 0; step < 4; ++step) {
      wgmma<true>(out[p], weights[step], panel + step * 2 * kSwizzleSpan, true);
    }
#else
    multiply_values(out[p], weights, values + p * kKvPanelBytes);
#endif
  }
  commit_products();
}

// The strands that a thread's two rows have finished.
template <int kPanels>
struct Folded {
  Softmax softmax[2];
  Sums out[kPanels] = {};

  // Takes over a strand's output, and leaves zeros for the next one.
  __device__ void take(const Softmax (&strand)[2], Sums (&strand_out)[kPanels]) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const Fold fold(softmax[half], end_strand(strand[half]));
#pragma unroll
      for (int i = 0; i < kPanels * 16; ++i) {
        const int p = i / 16, block = i % 16 / 2, j = 2 * half + i % 2;
        out[p][block][j] = fold(out[p][block][j], strand_out[p][block][j]);
        strand_out[p][block][j] = 0;
      }
    }
  }
};

template <int kHeadSize>
__device__ void consume(const Attention& attention, const Unit& unit, const Ring& ring,
                        RingCursor& place) {
  using S = Shape<kHeadSize>;
  const int warp_pair = unit.first_pair + (threadIdx.x - kGroupThreads) / 32 * 16;
  const int first_masked_tile = (unit.start + warp_pair / attention.group) / kTileKeys;
  const auto pair = [&](int half) -> int { return warp_pair + half * 8 + threadIdx.x % 32 / 4; };
  // Rows past the span repeat its last token, and are not stored.
  const auto token = [&](int half) { return min(pair(half) / attention.group, unit.length - 1); };
  const auto head_offset = [&](int half) {
    const int64_t kv_row = int64_t(unit.first_row + token(half)) * attention.kv.heads + unit.head;
    return (kv_row * attention.group + pair(half) % attention.group) * kHeadSize;
  };
  const int positions[2] = {unit.start + token(0), unit.start + token(1)};

  Fragment q[4 * S::kPanels], weights[4];
  Sums scores, out[S::kPanels] = {};
  Softmax softmax[2];
  Folded<S::kPanels> folded;
  float factors[2];
  const auto wait_for_tile = [&](RingCursor at) {
    ring.full[at.stage].wait(at.lap);
    fence_async_proxy();
  };
  // The tile after the one at `place`, which is ready when this returns.
  const auto following = [&](int tile) {
    const int next = next_tile(tile, unit.tiles);
    RingCursor ahead = place;
    ahead.advance(S::kStages);
    if (next < unit.tiles) wait_for_tile(ahead);
    return next;
  };
  const auto weigh_tile = [&](int tile) {
    pin(scores);
    if (tile >= min(first_masked_tile, unit.tiles - 1)) {
      mask_future(scores, 0, tile, positions[0]);
      mask_future(scores, 1, tile, positions[1]);
    }
    factors[0] = weigh<kHeadSize>(scores, 0, softmax[0]);
    factors[1] = weigh<kHeadSize>(scores, 1, softmax[1]);
    pin(scores);
  };
  const auto release = [&](int stage) {
    wait_for_products<0>();
#pragma unroll
    for (Sums& panel : out) pin(panel);
    __syncwarp();
    if (threadIdx.x % 32 == 0) ring.empty[stage].arrive();
  };

  load_query<kHeadSize>(q, 0, attention.q + head_offset(0));
  load_query<kHeadSize>(q, 1, attention.q + head_offset(1));
  wait_for_tile(place);
  begin_products();
  start_scores(scores, q, ring.buffers + place.stage * S::kStageBytes);
  wait_for_products<0>();
  weigh_tile(0);

  // Each tile's softmax runs while the tensor cores multiply the values of the tile before it.
  for (int tile = following(0);;) {
    round_weights(weights, scores, 0);
    round_weights(weights, scores, 1);
    const int stage = place.stage;
    const uint32_t values = ring.buffers + stage * S::kStageBytes + S::kPanels * kKvPanelBytes;
    place.advance(S::kStages);
    if (tile >= unit.tiles) {
      begin_products();
      start_output(out, weights, values);
      release(stage);
      break;
    }
    begin_products();
    start_scores(scores, q, ring.buffers + place.stage * S::kStageBytes);
    start_output(out, weights, values);
    const bool new_strand = starts_strand(tile);
    const Softmax before[2] = {softmax[0], softmax[1]};
    if (new_strand) softmax[0] = softmax[1] = {};
    wait_for_products<1>();
    weigh_tile(tile);
    tile = following(tile);  // its branch keeps ptxas from hoisting the next wait over the softmax
    release(stage);
    if (new_strand) {
      folded.take(before, out);
    } else {
#pragma unroll
      for (int i = 0; i < 2 * S::kPanels; ++i) rescale(out[i / 2], i % 2, factors[i % 2]);
    }
  }
  folded.take(softmax, out);

#pragma unroll
  for (int half = 0; half < 2; ++half) {
    if (pair(half) >= unit.length * attention.group) continue;
    bf16* target = attention.out + head_offset(half) + threadIdx.x % 4 * 2;
#pragma unroll
    for (int i = 0; i < kHeadSize / 8; ++i) {
      const float* values = folded.out[i / 8][i % 8] + 2 * half;
      store(target + i * 8, attended(values[0], values[1], folded.softmax[half]));
    }
  }
}

template <int kHeadSize, class Element>
__global__ void __launch_bounds__((Shape<kHeadSize>::kGroups + 1) * kGroupThreads, 1)
    prompt_attention_kernel(const Attention attention, const AttentionWork* work) {
  using S = Shape<kHeadSize>;
  __shared__ uint64_t barriers[2][S::kStages];
  const Ring ring = {Barriers(barriers[0]), Barriers(barriers[1]), dynamic_shared_memory()};
  let_next_kernel_start();
  if (threadIdx.x < S::kStages) {
    ring.full[threadIdx.x].init(kGroupThreads);
    ring.empty[threadIdx.x].init(S::kGroups * kGroupThreads / 32);
  }
  __syncthreads();
  wait_for_inputs();
  constexpr int kMovedRegisters = sizeof(Element) < sizeof(bf16) ? 8 : 0;  // per computing thread
  RingCursor place;
  if (threadIdx.x < kGroupThreads) {
    shrink_registers<(S::kGroups == 3 ? 32 : 40) + S::kGroups * kMovedRegisters>();
    for_each_unit<kHeadSize>(attention, work, [&](const Unit& unit) {
      produce<kHeadSize, Element>(attention, unit, ring, place);
    });
    commit_copies();
    wait_for_copies<0>();
  } else {
    grow_registers<(S::kGroups == 3 ? 160 : 232) - kMovedRegisters>();
    for_each_unit<kHeadSize>(attention, work, [&](const Unit& unit) {
      consume<kHeadSize>(attention, unit, ring, place);
    });
  }
}

}  // namespace

int prompt_item_pairs(int head_size) {
  return consumer_groups(head_size, device().hopper) * kGroupRows;
}

void prompt_attention(const Attention& attention, const AttentionWork* work, int most_items,
                      cudaStream_t stream) {
  const bool hopper = device().hopper;
  with_kv_types(attention.kv, [&](auto head_size, auto element) {
    const Grid grid = {
        dim3(std::min(most_items * attention.kv.heads, device().multiprocessors)),
        (consumer_groups(head_size, hopper) + 1) * kGroupThreads,
        kSwizzleSpan + ring_stages(head_size, hopper) * Shape<head_size()>::kStageBytes};
    launch<prompt_attention_kernel<head_size(), decltype(element)>>(grid, stream, attention, work);
  });
}

}  // namespace pelton
