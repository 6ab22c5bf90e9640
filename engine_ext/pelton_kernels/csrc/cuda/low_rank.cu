// add_low_rank: product += (x times its adapter's `down`, rounded) times that adapter's `up`.
//               A row with no adapter is not touched.
// Layout: bf16, 16-byte aligned; inputs % 32 == 0, outputs % 8 == 0, ranks % 16 == 0.
// Work:   rows go in tiles of 16. A block takes a tile once for each adapter in it, with zeros for
//         the other rows, so a prompt reads its factors once a tile. The host never learns who has
//         which adapter.
// Sum:    in fp32. Warp w chains inputs 32 * (w + 16 i) and the 31 after, and the warps are added
//         in order; then one chain over the rank. A row's bits never depend on its batch.
// Bound:  memory bandwidth, each adapter's factors once; launch latency at few rows.
#include <algorithm>

#include "tensor_core.cuh"

namespace pelton {
namespace {

constexpr int kTileRows = 16;
constexpr int kRanksAtOnce = 16;
constexpr int kReduceWarps = 16;
constexpr int kExpandWarps = 4;
constexpr int kWarpOutputs = 64;
constexpr int kMostSpreadRows = 512;  // more are mostly prompts, whose tiles have one adapter

// A lane's two rows of the tile, as mma lays them out.
struct LaneRows {
  int64_t at[2];
  bool own[2];  // whether each has the adapter in hand
};

// Calls body(place, rank, rows) for this block's share of the adapters in its tile.
template <class Body>
__device__ void for_each_adapter(const LowRank& op, const Body& body) {
  const int lane = threadIdx.x % 32, first = blockIdx.x * kTileRows;
  const int place =
      lane < kTileRows && first + lane < op.rows ? op.places[op.slots[first + lane]] : -1;
  const int rank = place < 0 ? 0 : op.ranks[place];
  wait_for_inputs();  // even with no work, so that the next kernel waits for the one before
  unsigned left = __ballot_sync(kAllLanes, rank > 0);
  for (unsigned turn = 0; left; ++turn) {
    const int leader = __ffs(left) - 1;
    const int its_place = __shfl_sync(kAllLanes, place, leader);
    const int its_rank = __shfl_sync(kAllLanes, rank, leader);
    const unsigned members = __ballot_sync(kAllLanes, place == its_place);
    left &= ~members;
    if (turn % gridDim.z != blockIdx.z) continue;
    const int row = lane / 4;
    body(int64_t(its_place), its_rank,
         LaneRows{{first + row, first + row + 8},
                  {bool(members >> row & 1), bool(members >> (row + 8) & 1)}});
  }
}

// blockIdx.y is a part and 16 of its ranks.
__global__ void __launch_bounds__(32 * kReduceWarps) reduce_kernel(const LowRank op) {
  __shared__ float4 shares[kReduceWarps][2][32];
  let_next_kernel_start();
  const int warp = threadIdx.x / 32, lane = threadIdx.x % 32;
  const int width = op.parts * op.max_rank, first = blockIdx.y * kRanksAtOnce;
  for_each_adapter(op, [&](int64_t place, int rank, const LaneRows& rows) {
    if (first % op.max_rank >= rank) return;
    const bf16* down = op.down + (place * width + first + lane / 4) * op.inputs;
    float sums[2][4] = {};
    // A lane loads 8 neighbouring inputs of both operands, so they pair up in any order.
#pragma unroll 4
    for (int run = 32 * warp; run < op.inputs; run += 32 * kReduceWarps) {
      const int input = run + 8 * (lane % 4);
      Pack x[2], weights[2];
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        x[i] = rows.own[i] ? load_pack(op.x + rows.at[i] * op.inputs + input) : Pack{};
        weights[i] = load_pack(down + 8 * i * op.inputs + input);
      }
#pragma unroll
      for (int p = 0; p < 4; p += 2) {
        const Fragment a = {x[0].pairs[p], x[1].pairs[p], x[0].pairs[p + 1], x[1].pairs[p + 1]};
#pragma unroll
        for (int i = 0; i < 2; ++i) mma(sums[i], a, weights[i].pairs[p], weights[i].pairs[p + 1]);
      }
    }
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      shares[warp][i][lane] = {sums[i][0], sums[i][1], sums[i][2], sums[i][3]};
    }
    __syncthreads();
    if (warp < 2) {
      float4 total = shares[0][warp][lane];
      for (int w = 1; w < kReduceWarps; ++w) {
        const float4 share = shares[w][warp][lane];
        total = {total.x + share.x, total.y + share.y, total.z + share.z, total.w + share.w};
      }
      bf16* out = op.reduced + first + 8 * warp + 2 * (lane % 4);
      if (rows.own[0]) store(out + rows.at[0] * width, pack(total.x, total.y));
      if (rows.own[1]) store(out + rows.at[1] * width, pack(total.z, total.w));
    }
    __syncthreads();
  });
}

// Value j of each pack, as a pair.
__device__ uint32_t pair_at(const Pack& low, const Pack& high, int j) {
  return __byte_perm(low.pairs[j / 2], high.pairs[j / 2], j % 2 ? 0x7632 : 0x5410);
}

// Column n of a warp's mma j is its output 8n + j, so that every access is to 8 neighbours.
__global__ void __launch_bounds__(32 * kExpandWarps) expand_kernel(const LowRank op) {
  let_next_kernel_start();
  const int lane = threadIdx.x % 32, width = op.parts * op.max_rank;
  const int first = (blockIdx.y * kExpandWarps + threadIdx.x / 32) * kWarpOutputs;
  const int loaded = first + 8 * (lane / 4);
  const bool loads = loaded < op.outputs;
  const uint64_t parts = loads ? *reinterpret_cast<const uint64_t*>(op.part_of + loaded) : 0;
  for_each_adapter(op, [&](int64_t place, int rank, const LaneRows& rows) {
    float sums[8][4] = {};
    for (int run = 0; run < rank; run += kRanksAtOnce) {
      const int k = run + 2 * (lane % 4);
      Pack up[4];
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const int64_t row = place * op.max_rank + k + i % 2 + i / 2 * 8;
        up[i] = loads ? load_pack(op.up + row * op.outputs + loaded) : Pack{};
      }
      for (int part = 0; part < op.parts; ++part) {
        Fragment a;
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          const bf16* reduced = op.reduced + rows.at[i % 2] * width + part * op.max_rank;
          a[i] = rows.own[i % 2] ? load_pair(reduced + k + i / 2 * 8) : 0;
        }
#pragma unroll
        for (int j = 0; j < 8; ++j) {
          const uint32_t mask = int(parts >> 8 * j & 0xff) == part ? ~0u : 0;
          mma(sums[j], a, pair_at(up[0], up[1], j) & mask, pair_at(up[2], up[3], j) & mask);
        }
      }
    }
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int column = first + 16 * (lane % 4) + 8 * (i % 2);
      if (!rows.own[i / 2] || column >= op.outputs) continue;
      bf16* product = op.product + rows.at[i / 2] * op.outputs + column;
      Pack values = load_pack(product);
#pragma unroll
      for (int p = 0; p < 4; ++p) {
        const float2 pair = unpack(values.pairs[p]);
        values.pairs[p] = pack(pair.x + sums[2 * p][i], pair.y + sums[2 * p + 1][i]);
      }
      store(product, values);
    }
  });
}

}  // namespace

void add_low_rank(const LowRank& op, cudaStream_t stream) {
  const unsigned tiles = ceil_div(op.rows, kTileRows);
  const unsigned spread =
      op.rows > kMostSpreadRows ? 1 : std::min({op.rows, op.place_count, kTileRows});
  const dim3 reducing(tiles, op.parts * op.max_rank / kRanksAtOnce, spread);
  launch<reduce_kernel>({reducing, 32 * kReduceWarps}, stream, op);
  const dim3 expanding(tiles, ceil_div(op.outputs, kExpandWarps * kWarpOutputs), spread);
  launch<expand_kernel>({expanding, 32 * kExpandWarps}, stream, op);
}

}  // namespace pelton
