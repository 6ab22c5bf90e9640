// Hopper's copy engine, loading boxes of a matrix as panels.
#pragma once

#include <cuda.h>

#include "common/pipeline.cuh"

namespace pelton {

// A box is `box_panels` panels of `box_rows` rows each. Rows past the matrix read as zeros.
CUtensorMap panel_map(const Matrix& matrix, int box_rows, int box_panels);

// A box is one panel of `box_rows` rows, shuffled within each 32 so that the sums a lane gets from
// wgmma belong to 8 neighbouring rows: row 8t + 2j + e of the matrix lands at 8j + 2t + e.
CUtensorMap shuffled_panel_map(const Matrix& matrix, int box_rows);

// A box is one panel of a page's keys or values, for one head. FP8 pools have no map.
CUtensorMap line_map(const Matrix& lines);
CUtensorMap line_map(const KvCache& kv);

struct Extent {
  int all, box;
};

// Rows that are each a run of units, loaded as they stand. load_box takes the unit, then the row.
CUtensorMap run_map(const void* data, int unit_bytes, Extent units, Extent rows);

#if PELTON_HOPPER

// True in one lane. Unlike a test of the lane's number, it lets the compiler issue TMA directly.
__device__ inline bool elect_one() {
  uint32_t elected;
  asm volatile("{ .reg .pred p; elect.sync _|p, 0xffffffff; selp.b32 %0, 1, 0, p; }"
               : "=r"(elected));
  return elected;
}

// Where a box goes. It and its count of bytes arrive in this block, or in the whole cluster.
struct Delivery {
  uint32_t target;
  Barrier full;
  int blocks = 1;
  bool evicts_first = false;
};

// clang-format off
#define PELTON_LOAD_BOX(rank, coordinates, first, second, options, operands)                       \
  asm volatile("cp.async.bulk.tensor." rank ".shared::cluster.global.mbarrier::complete_tx::bytes" \
               options " [%0], [%1, " coordinates "], [%4]" operands ";"                           \
               :: "r"(to.target), "l"(&map), "r"(first), "r"(second), "r"(to.full.address),        \
               "l"(evict_first()), "h"(uint16_t((1 << to.blocks) - 1)) : "memory")
#define PELTON_DELIVER_BOX(...)                                                     \
  if (to.blocks > 1 && to.evicts_first) {                                           \
    PELTON_LOAD_BOX(__VA_ARGS__, ".multicast::cluster.L2::cache_hint", ", %6, %5"); \
  } else if (to.blocks > 1) {                                                       \
    PELTON_LOAD_BOX(__VA_ARGS__, ".multicast::cluster", ", %6");                    \
  } else if (to.evicts_first) {                                                     \
    PELTON_LOAD_BOX(__VA_ARGS__, ".L2::cache_hint", ", %5");                        \
  } else {                                                                          \
    PELTON_LOAD_BOX(__VA_ARGS__, "", "");                                           \
  }
// clang-format on

__device__ inline void load_box(const Delivery& to, const CUtensorMap& map, int row, int panel) {
  PELTON_DELIVER_BOX("3d", "{0, %2, %3}", row, panel);
}

__device__ inline void load_shuffled_box(const Delivery& to, const CUtensorMap& map, int row,
                                         int panel) {
  PELTON_DELIVER_BOX("5d", "{%2, 0, 0, 0, %3}", panel * kPanelWidth, row / 32);
}

__device__ inline void load_lines(const Delivery& to, const CUtensorMap& map, int line,
                                  int column) {
  PELTON_DELIVER_BOX("2d", "{%2, %3}", column, line);
}

// Into L2. The address and the size are multiples of 16.
__device__ inline void prefetch_bulk(const void* address, int bytes) {
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(address), "r"(bytes) : "memory");
}

__device__ inline void prefetch_map(const CUtensorMap& map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map));
}

#endif

}  // namespace pelton
