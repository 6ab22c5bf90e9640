// Memory stands idle while a q, k, v projection ends and attention starts. The projection fills
// that gap by asking L2 for some of the keys that decode_attention's first blocks will read.
#pragma once

#include "attention/attention.cuh"

#if PELTON_HOPPER

namespace pelton {

// By one warp of each block. It takes the last pages of its unit, so that the unit's first loads
// keep memory busy. A stale entry of a block table only wastes a fetch.
__device__ inline void prefetch_kv(const KvPrefetch& ahead, const KvCache& kv) {
  constexpr int kSplitPages = kSplitTiles * kTilePages;
  if (!ahead.pages || blockIdx.x >= ahead.work->decode_items * kv.heads) return;
  const DecodeItem item = decode_item(ahead.work, blockIdx.x / kv.heads);
  const int end = min(item.span_start / kPageTokens, (item.split + 1) * kSplitPages);
  const int own = max(item.split * kSplitPages, item.shared_tiles * kTilePages);
  const int* table = ahead.tables.pages + int64_t(item.slot) * ahead.tables.width;
  const int value_bytes = kv.is_fp8 ? sizeof(fp8) : sizeof(bf16);
#pragma unroll 1
  for (int i = max(own, end - ahead.pages) + threadIdx.x % 32; i < end; i += 32) {
    const int64_t offset = kv_offset(kv, __ldcg(table + i), blockIdx.x % kv.heads);
    asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;"
                 :
                 : "l"(static_cast<const char*>(kv.data) + offset * value_bytes),
                   "r"(2 * kPageTokens * kv.head_size * value_bytes)
                 : "memory");
  }
}

}  // namespace pelton

#endif
