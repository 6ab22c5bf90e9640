// The order in which Hopper's GEMM kernels take tiles, and their pace in asking for weights.
#pragma once

#include <algorithm>

#include "common/tma.cuh"

namespace pelton {

constexpr int kMaxStages = 16;
constexpr int kBandTokens = 2048;  // tiles are taken band by band, so that x stays in L2

// A tile is what one cluster of blocks covers. Resident clusters share the tiles out.
struct Walk {
  const RowTile* list;  // or null
  int tokens, tile_tokens;
  int rows, columns;  // of tiles
  int cluster, clusters;
  int band_rows;
  bool evicts_first;  // its weights, where few blocks read each

  // There is `room` for so many clusters.
  static Walk over(const Matrix& x, const Groups& groups, int tile_tokens, int columns, int cluster,
                   int room) {
    const int rows = groups.tiles ? groups.most_tiles : ceil_div(x.rows, tile_tokens);
    const int tiles = rows * columns;
    // A list may be shorter than its room, so every cluster takes part.
    const int clusters =
        groups.tiles ? std::min(tiles, room) : ceil_div(tiles, ceil_div(tiles, room));
    // Each band reads the weights again, so none is left with only a few rows.
    const int band_rows = ceil_div(rows, std::max(1, (x.rows + kBandTokens / 2) / kBandTokens));
    const bool evicts_first = groups.tiles ? tile_tokens <= 64 : x.rows <= 256;
    return {groups.tiles, x.rows,   tile_tokens, rows,        columns,
            cluster,      clusters, band_rows,   evicts_first};
  }
};

#if PELTON_HOPPER

struct Pipeline {
  Barriers weights_full, x_full, empty;
  uint32_t buffers;
};

struct Stop {
  int first_token, tokens;
  int column, expert;
};

__device__ inline int cluster_rank(const Walk& walk) { return blockIdx.x & (walk.cluster - 1); }

__device__ inline void sync_cluster() {
  asm volatile(
      "fence.mbarrier_init.release.cluster;"
      " barrier.cluster.arrive.relaxed; barrier.cluster.wait;" ::
          : "memory");
}

// Calls visit(stop) for each of this cluster's tiles.
template <bool kWholeWarps, class Visit>
__device__ void for_each_stop(const Walk& walk, Visit visit) {
  const int rows = walk.rows, columns = walk.columns, clusters = walk.clusters;
  const auto fetch = [&](int i) {
    const bool listed = walk.list && i < rows * columns;
    return listed ? __ldcg(reinterpret_cast<const uint2*>(walk.list + i / columns)) : uint2{};
  };
  int i = blockIdx.x >> (walk.cluster - 1);
#pragma unroll 1
  for (uint2 listed = fetch(i); i < rows * columns; i += clusters) {
    Stop stop = {.column = i};
    if (walk.list) {
      if (kWholeWarps) listed = {uniform(listed.x), uniform(listed.y)};
      stop = {int(listed.x), int(listed.y & 0xffff), i % columns, int(listed.y >> 16)};
      if (!stop.tokens) return;
      listed = fetch(i + clusters);
    } else {
      if (rows > 1) {
        const int band_rows = walk.band_rows;
        const int band_start = i / (band_rows * columns) * band_rows;
        const int within = i - band_start * columns, height = min(band_rows, rows - band_start);
        stop.first_token = (band_start + within % height) * walk.tile_tokens;
        stop.column = within / height;
      }
      stop.tokens = min(walk.tile_tokens, walk.tokens - stop.first_token);
    }
    visit(stop);
  }
}

// Asking for more weights than keeps memory busy only lengthens the queue that x must wait in.
class Pace {
 public:
  __device__ void wait_for_room(Barriers full, int stages, int most_in_flight) {
    if (in_flight_ == most_in_flight) {
      full[oldest_.stage].wait(oldest_.lap);
      oldest_.advance(stages);
    } else {
      ++in_flight_;
    }
  }

 private:
  PipelineState oldest_;
  int in_flight_ = 0;
};

#endif

}  // namespace pelton
