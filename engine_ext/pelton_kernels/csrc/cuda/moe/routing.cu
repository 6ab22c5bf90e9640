// What stands around the experts' two grouped GEMMs: route_rows, place_rows and combine_rows.
// Shapes: up to 512 experts, of which a row takes up to 32; widths a multiple of 8.
// Layout: the GEMMs' rows are (row, expert) pairs, expert after expert. Atomics decide only a
//         pair's place among those of its expert, which changes no bit.
// Sum:    the softmax by a fixed tree over a warp; a row's experts in order of index, in float32.
// Bound:  launch latency for few rows; memory bandwidth for many.
#include "common/row_values.cuh"

namespace pelton {
namespace {

// A warp takes each row, and then a thread takes each expert.
constexpr int kRouteThreads = kMaxExperts;
constexpr int kRouteRows = kRouteThreads / 32;
constexpr int kFewExperts = 128;  // have a shorter kernel
constexpr int kRowThreads = 256;

__device__ uint32_t in_order(float value) {
  const uint32_t bits = __float_as_uint(__fadd_rn(value, 0.0f));  // no negative zero
  return bits >> 31 ? ~bits : bits | 0x80000000;
}

// The larger logit has the larger key, and of equal ones the lower expert. No key is zero.
__device__ uint32_t choice_key(float logit, int expert) {
  return in_order(logit) & 0xffff0000 | (0xffff - expert);
}

__device__ int key_expert(uint32_t key) { return 0xffff - (key & 0xffff); }

__device__ float key_logit(uint32_t key) {
  return __uint_as_float((key >> 31 ? key & 0x7fffffff : ~key) & 0xffff0000);
}

// By one warp. Each of the first `chosen` lanes gets a choice.
template <int kLaneExperts>
__device__ Choice choose_by_softmax(const Router& router, const Routing& routing,
                                    const uint16_t* logits) {
  const int lane = threadIdx.x % 32;
  uint32_t keys[kLaneExperts] = {};
  const auto for_each_expert = [&](auto visit) {
#pragma unroll
    for (int i = 0; i < kLaneExperts; ++i) {
      if (i * 32 + lane < router.count) visit(keys[i], i * 32 + lane);
    }
  };
  for_each_expert([&](uint32_t& key, int expert) { key = __ldcg(logits + expert); });
  for_each_expert([&](uint32_t& key, int expert) { key = choice_key(unpack(key).x, expert); });

  uint32_t own = 0;
  for (uint32_t i = 0, previous = 0; i < routing.chosen; ++i) {
    uint32_t gap = ~0u;  // below the previous choice; it wraps for those already taken
#pragma unroll
    for (uint32_t key : keys) gap = min(gap, previous - 1 - key);
    previous -= 1 + __reduce_min_sync(kAllLanes, gap);
    if (lane == i) own = previous;
  }
  const float peak = key_logit(__shfl_sync(kAllLanes, own, 0));
  const auto mass = [&](uint32_t key) {
    return exp2_fast(__fmul_rn(__fsub_rn(key_logit(key), peak), kLog2E));
  };
  float total = 0;
  if (!router.renormalizes) {
    for_each_expert([&](uint32_t key, int) { total = __fadd_rn(total, mass(key)); });
  } else if (lane < routing.chosen) {
    total = mass(own);
  }
  return {key_expert(own), 0, __fdividef(mass(own), sum_lanes(total))};
}

// The same. A biased score needs all 32 bits, so a tie takes a second reduction.
template <int kLaneExperts>
__device__ Choice choose_by_sigmoid(const Router& router, const Routing& routing,
                                    const uint16_t* logits) {
  const int lane = threadIdx.x % 32;
  float scores[kLaneExperts];
  uint32_t keys[kLaneExperts];  // zero for an expert that is taken, or is not there
#pragma unroll
  for (int i = 0; i < kLaneExperts; ++i) {
    const int expert = min(i * 32 + lane, router.count - 1);
    const float logit = unpack(__ldcg(logits + expert)).x, bias = __ldg(router.score_bias + expert);
    scores[i] = __fdividef(1.0f, __fadd_rn(1.0f, exp2_fast(__fmul_rn(logit, -kLog2E))));
    keys[i] = i * 32 + lane < router.count ? max(in_order(__fadd_rn(scores[i], bias)), 1u) : 0;
  }
  Choice own = {};
  for (int turn = 0; turn < routing.chosen; ++turn) {
    uint32_t key = 0;
    Choice best = {};
#pragma unroll
    for (int i = 0; i < kLaneExperts; ++i) {
      if (keys[i] > key) key = keys[i], best = {i * 32 + lane, 0, scores[i]};
    }
    const bool leads = key == __reduce_max_sync(kAllLanes, key);
    const int expert = __reduce_min_sync(kAllLanes, leads ? best.expert : kMaxExperts);
    const float score = __shfl_sync(kAllLanes, best.weight, expert % 32);
    if (lane == turn) own = {expert, 0, score};
#pragma unroll
    for (int i = 0; i < kLaneExperts; ++i) keys[i] = i * 32 + lane == expert ? 0 : keys[i];
  }
  const float total = __fadd_rn(sum_lanes(own.weight), 1e-20f);
  if (router.renormalizes) own.weight = __fdividef(own.weight, total);
  return own;
}

// Also gives each choice its place in order of expert.
template <int kLaneExperts>
__device__ Choice choose(const Router& router, const Routing& routing, int row, int& place) {
  const auto* logits =
      reinterpret_cast<const uint16_t*>(router.logits) + int64_t(row) * router.stride;
  const Choice own = router.score_bias ? choose_by_sigmoid<kLaneExperts>(router, routing, logits)
                                       : choose_by_softmax<kLaneExperts>(router, routing, logits);
  place = 0;
  for (int i = 0; i < routing.chosen; ++i) {
    place += __shfl_sync(kAllLanes, own.expert, i) < own.expert;
  }
  return own;
}

// The sums of `value` over the threads before this one, and over all.
__device__ int2 count_before(int2 value, int2& all) {
  __shared__ int2 of_warps[kRouteRows];
  const int lane = threadIdx.x % 32, warp = threadIdx.x / 32;
  int2 sum = value;
#pragma unroll
  for (int offset = 1; offset < 32; offset *= 2) {
    const int2 lower = {__shfl_up_sync(kAllLanes, sum.x, offset),
                        __shfl_up_sync(kAllLanes, sum.y, offset)};
    if (lane >= offset) sum = {sum.x + lower.x, sum.y + lower.y};
  }
  if (lane == 31) of_warps[warp] = sum;
  __syncthreads();
  const int2 other = lane < kRouteRows ? of_warps[lane] : int2{};
  all = {__reduce_add_sync(kAllLanes, other.x), __reduce_add_sync(kAllLanes, other.y)};
  return {sum.x - value.x + __reduce_add_sync(kAllLanes, lane < warp ? other.x : 0),
          sum.y - value.y + __reduce_add_sync(kAllLanes, lane < warp ? other.y : 0)};
}

template <int kLaneExperts>
__global__ void __launch_bounds__(kRouteThreads)
    route_rows_kernel(const Router router, const Routing routing, const TileList list) {
  __shared__ int tallies[kMaxExperts];
  let_next_kernel_start();
  const int lane = threadIdx.x % 32, row = blockIdx.x * kRouteRows + threadIdx.x / 32;
  const int expert = threadIdx.x, rows = routing.rows;
  const auto [tiles, most_tiles, tile_rows] = list;
  const bool live = row < rows && router.slots[row] != router.padding_slot;
  tallies[expert] = 0;
  if (router.score_bias && expert < router.count) prefetch_line(router.score_bias + expert);
  __syncthreads();
  wait_for_inputs();

  int place = lane;
  Choice choice = {kNoExpert};
  if (live) choice = choose<kLaneExperts>(router, routing, row, place);
  const bool chose = live && lane < routing.chosen;
  if (chose) choice.rank = atomicAdd(tallies + choice.expert, 1);
  __syncthreads();
  int pairs = tallies[expert];
  if (gridDim.x > 1) {
    if (pairs) tallies[expert] = atomicAdd(router.tallies + expert, pairs);
    __syncthreads();
    if (chose) choice.rank += tallies[choice.expert];
  }
  if (row < rows && lane < routing.chosen) routing.choices[row * routing.chosen + place] = choice;
  if (gridDim.x > 1) {
    if (!is_last_to_arrive(router.tallies + kMaxExperts, gridDim.x)) return;
    pairs = atomicExch(router.tallies + expert, 0);
  }

  int2 all;
  auto [first_row, tile] = count_before({pairs, ceil_div(pairs, tile_rows)}, all);
  if (expert < router.count) routing.starts[expert] = first_row;
  for (int done = 0; done < pairs; done += tile_rows) {
    tiles[tile++] = {first_row + done, uint16_t(min(tile_rows, pairs - done)), uint16_t(expert)};
  }
  for (int i = all.y + threadIdx.x; i < most_tiles; i += kRouteThreads) tiles[i] = {};
}

// The row of the GEMMs that a choice has, or -1.
__device__ int pair_of(const Routing& routing, int choice) {
  const int expert = __ldcg(&routing.choices[choice].expert),
            rank = __ldcg(&routing.choices[choice].rank);
  return expert == kNoExpert ? -1 : __ldcg(routing.starts + expert) + rank;
}

// One thread per choice.
__global__ void place_rows_kernel(const Routing routing, int* sources, int choices) {
  let_next_kernel_start();
  wait_for_inputs();
  const int index = blockIdx.x * kRowThreads + threadIdx.x;
  const int pair = index < choices ? pair_of(routing, index) : -1;
  if (pair >= 0) sources[pair] = index / routing.chosen;
}

template <bool kAdjusts>
__global__ void combine_rows_kernel(const Routing routing, const bf16* y, const bf16* extra,
                                    bool adds, bf16* out, int width,
                                    const Adjustments adjustments) {
  constexpr int kAtOnce = 8;
  let_next_kernel_start();
  // A lane for each choice. The grouped GEMMs have waited for the routing.
  const int choice = blockIdx.x * routing.chosen + min(threadIdx.x % 32, routing.chosen - 1);
  const int pair = pair_of(routing, choice);
  float own_weight = __ldcg(&routing.choices[choice].weight);
  const int own_expert = kAdjusts ? max(__ldcg(&routing.choices[choice].expert), 0) : 0;
  if (kAdjusts && adjustments.gains) {
    own_weight = __fmul_rn(own_weight, adjustments.gains[own_expert]);
  }
  const int wanted = (blockIdx.y * kRowThreads + threadIdx.x) * 8;
  const int column = min(wanted, width - 8), chosen = pair < 0 ? 0 : routing.chosen;
  for (int i = 0; kAdjusts && adjustments.bias && i < chosen; ++i) {
    prefetch_line(adjustments.bias + __shfl_sync(kAllLanes, own_expert, i) * width + column);
  }
  wait_for_inputs();
  const int64_t offset = int64_t(blockIdx.x) * width + column;
  const Pack shared = extra ? load_pack(extra + offset) : Pack{};
  Pack result = adds ? load_pack(out + offset) : Pack{};
  float2 sums[4] = {};
  for (int first = 0; first < chosen; first += kAtOnce) {
    Pack values[kAtOnce], biases[kAtOnce];
    const auto load_rows = [&](Pack(&rows)[kAtOnce], const bf16* matrix, int own_row) {
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        const int64_t row = __shfl_sync(kAllLanes, own_row, min(first + i, chosen - 1));
        rows[i] = load_pack(matrix + row * width + column);
      }
    };
    load_rows(values, y, pair);
    if (kAdjusts && adjustments.bias) {
      load_rows(biases, adjustments.bias, own_expert);
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        values[i] = (Values::of(values[i]) + Values::of(biases[i])).rounded();
      }
    }
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      if (first + i >= chosen) break;
      const float weight = __shfl_sync(kAllLanes, own_weight, first + i);
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        const auto [low, high] = unpack(values[i].pairs[j]);
        sums[j] = {__fmaf_rn(low, weight, sums[j].x), __fmaf_rn(high, weight, sums[j].y)};
      }
    }
  }
#pragma unroll
  for (int j = 0; j < 4; ++j) {
    const auto [low, high] = unpack(shared.pairs[j]);
    result.pairs[j] =
        add(result.pairs[j], pack(__fadd_rn(sums[j].x, low), __fadd_rn(sums[j].y, high)));
  }
  if (wanted < width) store(out + offset, result);
}

}  // namespace

void route_rows(const Router& router, const Routing& routing, const TileList& list) {
  require(router.count <= kMaxExperts && routing.chosen <= 32, "route_rows: too many experts");
  const Grid grid = {dim3(ceil_div(routing.rows, kRouteRows)), kRouteThreads};
  if (router.count <= kFewExperts) {
    launch<route_rows_kernel<kFewExperts / 32>>(grid, router, routing, list);
  } else {
    launch<route_rows_kernel<kMaxExperts / 32>>(grid, router, routing, list);
  }
}

void place_rows(const Routing& routing, int* sources) {
  const int choices = routing.rows * routing.chosen;
  launch<place_rows_kernel>({dim3(ceil_div(choices, kRowThreads)), kRowThreads}, routing, sources,
                            choices);
}

void combine_rows(const Routing& routing, const bf16* y, Adjustments adjustments,
                  OrNull<const bf16> extra, bool adds, Matrix out) {
  const Grid grid = {dim3(out.rows, ceil_div(out.columns, kRowThreads * 8)), kRowThreads};
  if (adjustments.bias || adjustments.gains) {
    launch<combine_rows_kernel<true>>(grid, routing, y, extra.data, adds, out.data, out.columns,
                                      adjustments);
  } else {
    launch<combine_rows_kernel<false>>(grid, routing, y, extra.data, adds, out.data, out.columns,
                                       adjustments);
  }
}

}  // namespace pelton
