// A block of tile_attention on Hopper. One warpgroup copies keys and values into a pipeline. The
// others take turns on the tensor cores, and work out their softmax in between.
#pragma once

#include "attention/pipelined_loads.cuh"

namespace pelton::tiled::pipelined {

// After the pipeline come the queries that have no registers, and then what the rows store.
__host__ __device__ constexpr int rows_offset(int head_size, BlockShape shape) {
  return shape.stages * stage_bytes(head_size) +
         (shape.stores_queries ? query_bytes(head_size, shape.groups) : 0);
}

__host__ __device__ constexpr int shared_bytes(int head_size, BlockShape shape) {
  return rows_offset(head_size, shape) +
         shape.groups * kGroupThreads * shape.stored_blocks * sizeof(float4);
}

#if PELTON_HOPPER

// Both kinds of queries are fetched a unit ahead, and arranged as it starts.
template <int kHeadSize>
class HeldQueries {
 public:
  __device__ explicit HeldQueries(uint32_t) {}

  template <class Work>
  __device__ void fetch(const Work& work, int round) {
    fetched_ = {};  // so that its registers are free until here
    if (has_unit(work, round)) fetched_.fetch(work, unit_of(work, round));
  }

  __device__ void arrange() { fetched_.arrange(fragments_); }

  __device__ void start_scores(Sums& scores, Operand keys) const {
    begin_mmas();
    tiled::start_scores<kHeadSize>(scores, fragments_, keys);
  }

 private:
  Queries<kHeadSize> fetched_;
  Fragment fragments_[4 * head_panels(kHeadSize)] = {};
};

template <int kHeadSize>
class PanelQueries {
 public:
  __device__ explicit PanelQueries(uint32_t memory)
      : panels_(uniform(memory + query_bytes(kHeadSize, threadIdx.x / kGroupThreads - 1))),
        operand_(Operand(panels_).settled()) {}

  // Four lanes copy each of their two rows.
  template <class Work>
  __device__ void fetch(const Work& work, int round) const {
    if (!has_unit(work, round)) return;
    const Unit unit = unit_of(work, round);
    sync_group();
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int pair = thread_pair<kHeadSize>(unit) + 8 * half;
      const bf16* source = query_of(work, unit, pair) + threadIdx.x % 4 * 8;
      const int row = (pair - unit.first_pair) % kGroupRows;
      const uint32_t place = swizzle(row * kPanelRowBytes + threadIdx.x % 4 * 16);
#pragma unroll
      for (int run = 0; run < kHeadSize / 32; ++run) {
        copy_async(panels_ + run / 2 * kKvPanelBytes + (place ^ run % 2 * 64), source + run * 32,
                   is_in_head(work, run * 32));
      }
    }
    commit_copies();
  }

  __device__ void arrange() const {
    wait_for_copies<0>();
    fence_async_proxy();
    sync_group();
  }

  __device__ void start_scores(Sums& scores, Operand keys) const {
    begin_mmas();
#pragma unroll
    for (int step = 0; step < kHeadSize / 16; ++step) {
      const int offset = step / 4 * kKvPanelBytes + step % 4 * 32;
      wgmma(scores, operand_ + offset, keys + offset, step > 0);
    }
    commit_mmas();
  }

 private:
  static_assert(kGroupRows == kTileKeys, "a panel of queries is as large as one of keys");

  __device__ static void sync_group() {
    asm volatile("bar.sync %0, %1;" ::"r"(threadIdx.x / kGroupThreads), "n"(kGroupThreads)
                 : "memory");
  }

  uint32_t panels_;
  Operand operand_;
};

// Warpgroups start their MMAs in a fixed order, so that one's softmax meets another's MMAs.
template <class Work>
class Turns {
 public:
  __device__ Turns()
      : own_(uniform(kFirst + threadIdx.x / kGroupThreads - 1)),
        next_(uniform(kFirst + threadIdx.x / kGroupThreads % kGroups)) {
    if (next_ == kFirst) pass();
  }

  __device__ void wait() const {
    if (kTakes) asm volatile("bar.sync %0, %1;" ::"r"(own_), "n"(2 * kGroupThreads) : "memory");
  }

  __device__ void pass() const {
    if (kTakes) asm volatile("bar.arrive %0, %1;" ::"r"(next_), "n"(2 * kGroupThreads) : "memory");
  }

 private:
  static constexpr int kGroups = Work::shape(true).groups, kFirst = kGroups + 1;
  static constexpr bool kTakes = kGroups > 1;

  int own_, next_;
};

// Fetches the next round's queries once it has no more use for these.
template <class Work, class GroupQueries>
__device__ void attend(const Work& work, int round, const Unit& unit, GroupQueries& queries,
                       Pipeline<Work>& pipeline, const Turns<Work>& turns, uint32_t rows_memory) {
  constexpr int kPanels = head_panels(Work::kHeadSize);
  typename Work::Rows rows(work, unit, rows_memory);
  Fragment weights[4];
  Sums scores, out[kPanels] = {};
  Softmax softmax[2];
  int adds = false;  // whether `out` has a part of this subsplit

  const auto pin_out = [&] {
#pragma unroll
    for (int i = 0; i < kPanels; ++i) pin(out[i]);
  };
  const auto start_values = [&](const Stage& values) {
    pin_out();
#pragma unroll
    for (int i = 0; i < 4; ++i) pin(weights[i]);
    begin_mmas();
    start_output(out, weights, values.panels, adds);
  };
  const auto end_scores = [&](const Stage& keys) {
    wait_for_mmas<0>();
    keys.release();
    pin(scores);
    pin_out();
  };
  // One turn multiplies the values of a tile, and the keys of the next.
  const auto take_turn = [&] {
    const Stage values = pipeline.take_full();
    turns.wait();
    start_values(values);
    const Stage keys = pipeline.take_full();
    queries.start_scores(scores, keys.panels);
    turns.pass();
    wait_for_mmas<1>();
    values.release();
    end_scores(keys);
  };

  queries.arrange();
  const Stage keys = pipeline.take_full();
  turns.wait();
  queries.start_scores(scores, keys.panels);
  turns.pass();
  end_scores(keys);
  int subsplit = unit.first_tile;
  while (true) {
    softmax[0] = softmax[1] = {};
    adds = false;
    rows.mask(scores, subsplit);
    weigh(weights, scores, work.scale(), softmax, true, [](int, float) {});
    const int end = unit.subsplit_end(subsplit);
#pragma unroll 1
    for (int tile = subsplit + unit.stride(); tile < end; tile += unit.stride()) {
      take_turn();
      adds = true;
      rows.mask(scores, tile);
      weigh(weights, scores, work.scale(), softmax, unit.follows_peak(subsplit),
            [&](int half, float factor) { rescale(out, half, factor); });
    }
    const int next = unit.next_subsplit(subsplit);
    if (next < 0) break;
    take_turn();
    rows.end_subsplit(subsplit, softmax, out);
    subsplit = next;
  }
  const Stage values = pipeline.take_full();
  start_values(values);
  queries.fetch(work, round + 1);
  wait_for_mmas<0>();
  values.release();
  pin_out();
  rows.end_subsplit(subsplit, softmax, out);
  rows.finish(work, unit_of(work, round));  // read again, since the loop has no registers to spare
}

template <class Work>
__device__ void consume(const Work& work, Pipeline<Work> pipeline, uint32_t memory) {
  constexpr int kHeadSize = Work::kHeadSize;
  constexpr BlockShape kShape = Work::shape(true);
  std::conditional_t<kShape.stores_queries, PanelQueries<kHeadSize>, HeldQueries<kHeadSize>>
      queries(memory + kShape.stages * stage_bytes(kHeadSize));
  const Turns<Work> turns;
  wait_for_inputs();
  queries.fetch(work, 0);
  for (int round = 0; has_unit(work, round); ++round) {
    const Unit unit = unit_of(work, round);
    if (unit.first_pair + uniform(threadIdx.x / kGroupThreads - 1) * kGroupRows < unit.end_pair) {
      attend(work, round, unit, queries, pipeline, turns, memory + rows_offset(kHeadSize, kShape));
    } else {
      for (int tile = unit.first_tile; tile >= 0; tile = unit.after(tile)) {
        pipeline.take_full().release();
        turns.wait();
        turns.pass();
        pipeline.take_full().release();
      }
      queries.fetch(work, round + 1);
    }
  }
}

#endif

template <class Work>
__device__ void run_block(const Work& work, const CUtensorMap& lines) {
#if PELTON_HOPPER
  constexpr BlockShape kShape = Work::shape(true);
  __shared__ uint64_t storage[2 * kShape.stages];
  const Barriers barriers(storage);
  const uint32_t memory = dynamic_shared_memory();
  if (threadIdx.x < kShape.stages) {
    barriers[threadIdx.x].init(kGroupThreads / 32);
    barriers[kShape.stages + threadIdx.x].init(kShape.groups * kGroupThreads / 32);
    fence_async_proxy();
  }
  __syncthreads();
  if (threadIdx.x < kGroupThreads) {
    shrink_registers<kShape.copying_registers>();
    produce(work, lines, {barriers, memory});
  } else {
    grow_registers<kShape.computing_registers>();
    consume(work, {barriers, memory}, memory);
  }
#endif
}

}  // namespace pelton::tiled::pipelined
