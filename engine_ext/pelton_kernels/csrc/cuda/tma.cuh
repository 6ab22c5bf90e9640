// Hopper's copy engine, loading boxes of a matrix as panels. FP8 panels have rows of 64
// bytes, and no swizzle.
#pragma once

#include <cuda.h>

#include "pipeline.cuh"

namespace pelton {

// A box is `box_panels` panels of `box_rows` rows each. Rows past the matrix read as zeros.
CUtensorMap panel_map(const Matrix& matrix, int box_rows, int box_panels);

// A box is one panel of `box_rows` rows, shuffled within each 32 so that the sums a lane gets from
// wgmma belong to 8 neighbouring rows: row 8t + 2j + e of the matrix lands at 8j + 2t + e.
CUtensorMap shuffled_panel_map(const Matrix& matrix, int box_rows);

#if PELTON_HOPPER

// True in one lane. Unlike a test of the lane's number, it lets the compiler issue TMA directly.
__device__ inline bool elect_one() {
  uint32_t elected;
  asm volatile("{ .reg .pred p; elect.sync _|p, 0xffffffff; selp.b32 %0, 1, 0, p; }"
               : "=r"(elected));
  return elected;
}

__device__ inline uint64_t evict_first() {
  uint64_t policy;
  asm("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(policy));
  return policy;
}

__device__ inline uint64_t evict_normally() {
  uint64_t policy;
  asm("createpolicy.fractional.L2::evict_normal.b64 %0, 1.0;" : "=l"(policy));
  return policy;
}

// The box and its count of bytes arrive in `blocks` blocks: this one, or the whole cluster.
// clang-format off
#define PELTON_LOAD_BOX(rank, coordinates, first, second, multicast, mask)                        \
  asm volatile("cp.async.bulk.tensor." rank ".shared::cluster.global.mbarrier::complete_tx::bytes" \
               multicast ".L2::cache_hint [%0], [%1, " coordinates "], [%4]," mask " %5;"         \
               :: "r"(target), "l"(&map), "r"(first), "r"(second), "r"(full.address),             \
               "l"(policy), "h"(uint16_t((1 << blocks) - 1)) : "memory")
#define PELTON_LOAD_BOX_TO_BLOCKS(...)                            \
  if (blocks > 1) {                                               \
    PELTON_LOAD_BOX(__VA_ARGS__, ".multicast::cluster", " %6,");  \
  } else {                                                        \
    PELTON_LOAD_BOX(__VA_ARGS__, "", "");                         \
  }
// clang-format on

__device__ inline void load_box(uint32_t target, const CUtensorMap& map, int row, int panel,
                                Barrier full, uint64_t policy, int blocks) {
  PELTON_LOAD_BOX_TO_BLOCKS("3d", "{0, %2, %3}", row, panel);
}

__device__ inline void load_shuffled_box(uint32_t target, const CUtensorMap& map, int row,
                                         int panel, Barrier full, uint64_t policy, int blocks) {
  PELTON_LOAD_BOX_TO_BLOCKS("5d", "{%2, 0, 0, 0, %3}", panel * kPanelWidth, row / 32);
}

__device__ inline void prefetch_map(const CUtensorMap& map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map));
}

#endif

}  // namespace pelton
