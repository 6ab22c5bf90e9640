// add_lora: product += (x times its adapter's `down`, rounded) times that adapter's `up`.
//         A row with no adapter is not touched.
// Shapes: bf16, 16-byte aligned; inputs % 32 == 0, outputs % 8 == 0, ranks % 16 == 0.
// Layout: in a tile of 32 rows, up to 16 with one adapter make a group, and each group has its own
//         blocks. The host never learns which row has which adapter. x times `down` runs beside
//         the base GEMM.
// Sum:    in float32. Warp w sums inputs 32 * (w + 16 i) and the 31 after. Every fourth warp is
//         added in order, and then those four sums. Then one K loop runs over the rank.
// Bound:  memory bandwidth, each adapter's factors once; launch latency at few rows. There, a block
//         has to fit beside a block of the base GEMM.
#include <algorithm>

#include "common/tensor_core.cuh"

namespace pelton {
namespace {

constexpr int kTileRows = 32;
constexpr int kGroupRows = 16;
constexpr int kRanksAtOnce = 16;
constexpr int kReduceWarps = 16;
constexpr int kExpandWarps = 4;
constexpr int kWarpOutputs = 64;
constexpr int kMostSpreadRows = 512;  // more are mostly prompts, whose tiles have one adapter

// A lane's two rows of a group, as mma lays them out.
struct LaneRows {
  int at[2];  // -1 if the group has fewer

  __device__ bool own(int i) const { return at[i] >= 0; }

  template <class T>
  __device__ T* of(int i, T* matrix, int width) const {
    return matrix + int64_t(at[i]) * width;
  }
};

__device__ LaneRows rows_among(unsigned members, int first) {
  LaneRows rows;
#pragma unroll
  for (int i = 0; i < 2; ++i) {
#pragma unroll
    for (int before = 0; before < 8; ++before) {
      if (i || before < threadIdx.x % 32 / 4) members &= members - 1;
    }
    rows.at[i] = members ? first + __ffs(members) - 1 : -1;
  }
  return rows;
}

// Calls body(LoRA slot, rank, rows) for this block's share of the groups in its tile.
template <class Body>
__device__ void for_each_group(const LoraWeights& op, const Body& body) {
  const int lane = threadIdx.x % 32, first = blockIdx.x * kTileRows;
  const int lora_slot = first + lane < op.rows ? op.lora_slots[op.slots[first + lane]] : -1;
  const int rank = lora_slot < 0 ? 0 : op.ranks[lora_slot];
  unsigned left = __ballot_sync(kAllLanes, rank > 0);
  for (unsigned turn = 0; left; ++turn) {
    const int leader = __ffs(left) - 1;
    const int its_place = __shfl_sync(kAllLanes, lora_slot, leader);
    const int its_rank = __shfl_sync(kAllLanes, rank, leader);
    const unsigned alike = __ballot_sync(kAllLanes, lora_slot == its_place) & left;
    const unsigned members =
        __ballot_sync(kAllLanes, __popc(alike & (1u << lane) - 1) < kGroupRows) & alike;
    left &= ~members;
    if (turn % gridDim.z != blockIdx.z) continue;
    body(int64_t(its_place), its_rank, rows_among(members, first));
  }
  wait_for_inputs();  // so that the next kernel waits for the one before
}

// By a whole block. `values` is a multiple of 8.
__device__ void prefetch_run(const bf16* first, int values) {
#if PELTON_HOPPER
  constexpr int kAtOnce = 2048;
  for (int done = threadIdx.x * kAtOnce; done < values; done += blockDim.x * kAtOnce) {
    asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(first + done),
                 "r"(min(kAtOnce, values - done) * 2));
  }
#endif
}

__device__ float4 operator+(float4 a, float4 b) {
  return {a.x + b.x, a.y + b.y, a.z + b.z, a.w + b.w};
}

// blockIdx.y is a part and 8 * kHalves of its ranks.
template <int kHalves>
__global__ void __maxnreg__(kHalves == 1 ? 64 : 80) reduce_kernel(const LoraWeights op) {
  constexpr int kQuarters = 4;
  __shared__ float4 shares[kQuarters][kHalves][32];
  let_next_kernel_start();
  const int warp = threadIdx.x / 32, lane = threadIdx.x % 32;
  const int width = op.parts * op.max_rank, first = blockIdx.y * 8 * kHalves;
  for_each_group(op, [&](int64_t lora_slot, int rank, const LaneRows& rows) {
    if (first % op.max_rank >= rank) return;
    const bf16* down = op.down + (lora_slot * width + first) * op.inputs;
    if (kHalves == 1) prefetch_run(down, 8 * op.inputs);
    float sums[kHalves][4] = {};
    // A lane loads 8 neighbouring inputs of both operands, so they pair up in any order.
    constexpr int kRunsAtOnce = 2, kRunStride = 32 * kReduceWarps;
#pragma unroll 1
    for (int start = 32 * warp; start < op.inputs; start += kRunsAtOnce * kRunStride) {
      Pack x[kRunsAtOnce][2] = {}, weights[kRunsAtOnce][kHalves] = {};
#pragma unroll
      for (int run = 0; run < kRunsAtOnce; ++run) {
        const int input = start + run * kRunStride + 8 * (lane % 4);
#pragma unroll
        for (int i = 0; i < 2; ++i) {
          if (input >= op.inputs) continue;
          if (rows.own(i)) x[run][i] = load_pack(rows.of(i, op.x, op.inputs) + input);
          if (i < kHalves)
            weights[run][i] = load_pack(down + (8 * i + lane / 4) * op.inputs + input);
        }
      }
#pragma unroll
      for (int n = 0; n < 2 * kRunsAtOnce; ++n) {
        const auto& [upper, lower] = x[n / 2];
        const int p = n % 2 * 2;
        const Fragment a = {upper.pairs[p], lower.pairs[p], upper.pairs[p + 1], lower.pairs[p + 1]};
#pragma unroll
        for (int i = 0; i < kHalves; ++i) {
          mma(sums[i], a, weights[n / 2][i].pairs[p], weights[n / 2][i].pairs[p + 1]);
        }
      }
    }
#pragma unroll
    for (int round = 0; round < kReduceWarps / kQuarters; ++round) {
#pragma unroll
      for (int i = 0; i < kHalves; ++i) {
        if (warp / kQuarters != round) continue;
        float4 &share = shares[warp % kQuarters][i][lane],
               own = {sums[i][0], sums[i][1], sums[i][2], sums[i][3]};
        share = round ? share + own : own;
      }
      __syncthreads();
    }
    if (warp < kHalves) {
      float4 total = shares[0][warp][lane];
#pragma unroll
      for (int i = 1; i < kQuarters; ++i) total = total + shares[i][warp][lane];
      bf16* out = op.reduced + first + 8 * warp + 2 * (lane % 4);
      if (rows.own(0)) store(rows.of(0, out, width), pack(total.x, total.y));
      if (rows.own(1)) store(rows.of(1, out, width), pack(total.z, total.w));
    }
    __syncthreads();
  });
}

// Value j of each pack, as a pair.
__device__ uint32_t pair_at(const Pack& low, const Pack& high, int j) {
  return __byte_perm(low.pairs[j / 2], high.pairs[j / 2], j % 2 ? 0x7632 : 0x5410);
}

// Column n of a warp's mma j is output j of its pack n / 2 + n % 2 * 4. So every access is to 8
// neighbours, and four lanes' accesses lie together.
__global__ void __launch_bounds__(32 * kExpandWarps, 4) expand_kernel(const LoraWeights op) {
  let_next_kernel_start();
  const int lane = threadIdx.x % 32, width = op.parts * op.max_rank;
  const int first = (blockIdx.y * kExpandWarps + threadIdx.x / 32) * kWarpOutputs;
  const int loaded = min(first + 8 * (lane / 8) + 32 * (lane / 4 % 2), op.outputs - 8);
  uint64_t parts = *reinterpret_cast<const uint64_t*>(op.part_of + loaded);
  unsigned present = 0;
#pragma unroll
  for (int j = 0; j < 8; ++j) present |= 1 << (parts >> 8 * j & 0xff);
  present = __reduce_or_sync(kAllLanes, present);
  for_each_group(op, [&](int64_t lora_slot, int rank, const LaneRows& rows) {
    const int column = first + 8 * (lane % 4);
    const auto for_each_pack = [&](auto visit) {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        if (rows.own(i / 2) && column + 32 * (i % 2) < op.outputs) {
          visit(i, rows.of(i / 2, op.product, op.outputs) + column + 32 * (i % 2));
        }
      }
    };
    const bf16* up = op.up + (lora_slot * op.max_rank + 2 * (lane % 4)) * op.outputs + loaded;
    const bf16* reduced = op.reduced + 2 * (lane % 4);
    Pack values[4];
    float sums[8][4] = {};
#pragma unroll 1
    for (int run = 0; run < rank; run += kRanksAtOnce) {
      Pack factors[4];
#pragma unroll
      for (int i = 0; i < 4; ++i)
        factors[i] = load_pack(up + (run + i % 2 + i / 2 * 8) * op.outputs);
      wait_for_inputs();
      if (run == 0)
        for_each_pack([&](int i, const bf16* source) { values[i] = load_pack(source); });
      const auto fetch = [&](unsigned left, Fragment& a) {
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          const int index = (__ffs(left) - 1) * op.max_rank + run + i / 2 * 8;
          a[i] = left && rows.own(i % 2) ? load_pair(rows.of(i % 2, reduced, width) + index) : 0;
        }
      };
      Fragment a, next;
      fetch(present, a);
      fetch(present & present - 1, next);
#pragma unroll 1
      for (unsigned left = present; left;) {
        const int part = __ffs(left) - 1;
        asm volatile("" : "+l"(parts));  // else its bytes would each keep a register
#pragma unroll
        for (int j = 0; j < 8; ++j) {
          const uint32_t mask = int(parts >> 8 * j & 0xff) == part ? ~0u : 0;
          mma(sums[j], a, pair_at(factors[0], factors[1], j) & mask,
              pair_at(factors[2], factors[3], j) & mask);
        }
#pragma unroll
        for (int i = 0; i < 4; ++i) a[i] = next[i];
        left &= left - 1;
        fetch(left & left - 1, next);
      }
    }
    for_each_pack([&](int i, bf16* target) {
#pragma unroll
      for (int p = 0; p < 4; ++p) {
        const float2 pair = unpack(values[i].pairs[p]);
        values[i].pairs[p] = pack(pair.x + sums[2 * p][i], pair.y + sums[2 * p + 1][i]);
      }
      store(target, values[i]);
    });
  });
}

}  // namespace

void add_lora(const LoraWeights& op) {
  const unsigned tiles = ceil_div(op.rows, kTileRows);
  const unsigned spread =
      std::clamp(op.rows > kMostSpreadRows ? 1 : std::min(op.rows, op.lora_slot_count),
                 kTileRows / kGroupRows, kTileRows);
  const int halves = op.rows > kMostSpreadRows ? 2 : 1;
  const Grid reducing = {dim3(tiles, op.parts * op.max_rank / (8 * halves), spread),
                         32 * kReduceWarps};
  if (halves > 1) {
    launch<reduce_kernel<2>>(reducing, op);
  } else {
    launch<reduce_kernel<1>>(reducing, op);
  }
  const dim3 expanding(tiles, ceil_div(op.outputs, kExpandWarps * kWarpOutputs), spread);
  launch<expand_kernel>({expanding, 32 * kExpandWarps}, op);
}

}  // namespace pelton
