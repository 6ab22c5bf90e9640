// What prefill, cascade and encoder attention share: many rows against the same tiles of keys.
//
// The rows of the GEMM are (token, query head) pairs for one KV head. A warpgroup takes 64 of
// them, by wgmma on Hopper and mma.sync elsewhere. Blocks stay resident and share out the units. A
// kernel describes its work as:
//
//   Work::kHeadSize, Work::Element
//   Work::shape(hopper)
//   work.reads_old_keys()    whether no kernel of this step writes the keys
//   work.has_kernel_beside() whether the next kernel reads the same inputs without waiting for them
//   work.items(), work.heads(), work.unit(item, head, slice)
//   work.scale()             of the scores, to base 2
//   work.lines()             the matrix of keys and values, with its layout() and TMA's map()
//   work.find_page(unit, index), work.query(unit, pair)
//   Work::Rows(work, unit, shared memory)
//                            a thread's two rows, with mask(scores, tile),
//                            end_subsplit(tile, softmax, out) and finish(work, unit)
#pragma once

#include <algorithm>

#include "attention/lockstep_attention.cuh"
#include "attention/pipelined_attention.cuh"

namespace pelton::tiled {

template <class Work>
__global__ void __launch_bounds__(Work::shape(PELTON_HOPPER).threads(),
                                  Work::shape(PELTON_HOPPER).blocks)
    tile_attention_kernel(const __grid_constant__ Work work,
                          const __grid_constant__ CUtensorMap lines) {
  using Element = typename Work::Element;
  if (work.has_kernel_beside()) wait_for_inputs();
  let_next_kernel_start();
  if constexpr (is_pipelined(Work::kHeadSize, PELTON_HOPPER)) {
    pipelined::run_block(work, lines);
  } else if constexpr (PELTON_HOPPER || !std::is_same_v<Element, fp8>) {  // only Hopper stores FP8
    lockstep::run_block<Work::kHeadSize>(work);
  }
}

template <class Work>
void launch_units(const Work& work, int most_items) {
  constexpr int kHeadSize = Work::kHeadSize;
  const BlockShape shape = Work::shape(device().hopper);
  const int64_t most_units =
      int64_t(most_items) * work.heads() * head_units(kHeadSize, device().hopper);
  const int blocks = int(std::min<int64_t>(most_units, shape.blocks * device().multiprocessors));
  const int bytes =
      is_pipelined(kHeadSize, device().hopper)
          ? pipelined::shared_bytes(kHeadSize, shape)
          : shape.stages * lockstep::kStageBytes + query_bytes(kHeadSize, shape.groups);
  launch<tile_attention_kernel<Work>>({dim3(blocks), shape.threads(), kSwizzleSpan + bytes}, work,
                                      work.map());
}

template <class Work>
ItemLimits item_limits() {
  const BlockShape shape = Work::shape(device().hopper);
  return {shape.groups * kGroupRows, shape.blocks * device().multiprocessors,
          head_units(Work::kHeadSize, device().hopper)};
}

}  // namespace pelton::tiled
