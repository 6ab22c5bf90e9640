// Hopper's copy engine, loading boxes of a row-major bf16 matrix as panels.
#pragma once

#include <cuda.h>

#include "pipeline.cuh"

namespace pelton {

// A box is `box_panels` panels of `box_rows` rows each. Rows past the matrix read as zeros.
CUtensorMap panel_map(const bf16* matrix, int rows, int columns, int box_rows, int box_panels);

// A box is one panel of `box_rows` rows, shuffled within each 32 so that the sums a lane gets from
// wgmma belong to 8 neighbouring rows: row 8t + 2j + e of the matrix lands at 8j + 2t + e.
CUtensorMap shuffled_panel_map(const bf16* matrix, int rows, int columns, int box_rows);

#if PELTON_HOPPER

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

__device__ inline void load_box(uint32_t target, const CUtensorMap& map, int row, int panel,
                                Barrier& full, uint64_t policy) {
  asm volatile(
      "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
      " [%0], [%1, {0, %2, %3}], [%4], %5;" ::"r"(target),
      "l"(&map), "r"(row), "r"(panel), "r"(full.address()), "l"(policy)
      : "memory");
}

// With `to_both`, the box and its count of bytes arrive in both blocks of the cluster.
__device__ inline void load_shuffled_box(uint32_t target, const CUtensorMap& map, int row,
                                         int panel, Barrier& full, uint64_t policy, bool to_both) {
#define PELTON_LOAD(multicast, mask)                                                          \
  asm volatile(                                                                               \
      "cp.async.bulk.tensor.5d.shared::cluster.global.mbarrier::complete_tx::bytes" multicast \
      ".L2::cache_hint [%0], [%1, {%2, 0, 0, 0, %3}], [%4]," mask " %5;" ::"r"(target),       \
      "l"(&map), "r"(panel * kPanelWidth), "r"(row / 32), "r"(full.address()), "l"(policy),   \
      "h"(uint16_t(3))                                                                        \
      : "memory")
  if (to_both) {
    PELTON_LOAD(".multicast::cluster", " %6,");
  } else {
    PELTON_LOAD("", "");
  }
#undef PELTON_LOAD
}

__device__ inline void prefetch_box(const CUtensorMap& map, int row, int panel) {
  asm volatile("cp.async.bulk.prefetch.tensor.3d.L2.global [%0, {0, %1, %2}];" ::"l"(&map),
               "r"(row), "r"(panel));
}

__device__ inline void prefetch_map(const CUtensorMap& map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map));
}

#endif

}  // namespace pelton
