// The three ways in which the warps of quant_gemm_sm90 multiply one tile. The sums of tokens and
// strips that the tile lacks come from whatever the stage holds, and are dropped.
#pragma once

#include "common/wgmma.cuh"
#include "gemm/quant/quant_job.cuh"

#if PELTON_HOPPER

namespace pelton::quant_sm90 {

// A warp's place in the pipeline, and in the stage that it holds. What is `uniform` here would
// otherwise be fetched again for every K tile. A lane takes kRows rows. With one, two warps share a
// strip, and row i of a warp's operand is row i of its half.
template <int kRows>
class Reader {
 public:
  __device__ Reader(const Job& job, const Pipeline& pipeline)
      : job_(job),
        pipeline_(pipeline),
        panel_step_(Operand::step_of(job.tile_tokens * kPanelRowBytes)),
        record_bytes_(uniform(job.gemm.weight.record_bytes)),
        per_group_(uniform(job.per_group)),
        last_group_(uniform(job.gemm.weight.groups - 1)) {}

  // Waits for the stage that starts with this K tile. Returns the next stage's first, or `end`.
  __device__ int enter(int k_tile, int end) {
    const uint32_t stage = pipeline_.buffers + place_.stage * job_.stage_bytes;
    const uint32_t row = pipeline_.buffers - job_.staged_bytes, strip = threadIdx.x * kRows / 64;
    const uint32_t x =
        job_.staged_bytes ? row + k_tile * job_.k_tile_panels * kPanelRowBytes : stage;
    x_ = Operand(x);
    x_lane_ = x + min(int(threadIdx.x % 8), job_.tile_tokens - 1) * kPanelRowBytes +
              threadIdx.x % 32 / 8 * 16;
    pieces_ = stage + job_.x_bytes + strip * job_.strip_piece_bytes +
              (row_pair() * 4 + threadIdx.x % 4) * 16;
    records_ = stage + job_.records_at + strip * job_.strip_record_bytes -
               group(k_tile * kTileK) * record_bytes_;
    pipeline_.weights_full[place_.stage].wait_watched(place_.lap);
    if (!job_.staged_bytes) pipeline_.x_full[place_.stage].wait_watched(place_.lap);
    return min(end, k_tile + job_.stage_k_tiles);
  }

  // Returns the stage, which is still to be released.
  __device__ int leave() {
    const int stage = place_.stage;
    place_.advance(job_.stages);
    return stage;
  }

  __device__ void release(int stage) const {
    if (threadIdx.x % 32 == 0) pipeline_.empty[stage].arrive();
  }

  __device__ Operand next_panel() {
    const Operand panel = x_;
    x_ = x_.stepped(panel_step_);
    return panel;
  }

  // For mma.sync: up to 8 tokens, as two steps in each fragment.
  __device__ void next_panel(Fragment (&x)[2]) {
    load_matrices(x[0], swizzle(x_lane_));
    load_matrices(x[1], swizzle(x_lane_) ^ 64);
    x_lane_ += panel_step_ * 16;
  }

  template <int kCount>
  __device__ void next_pieces(Pack (&pieces)[kCount]) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) pieces[i] = *shared_pointer<Pack>(pieces_ + i * kPieceBytes);
    pieces_ += kCount * kPieceBytes;
  }

  // The clamp slows the K loop, so it is only for records that may be used past the last input.
  template <Coding kCoding, bool kClamps = false>
  __device__ Record record(int input) const {
    const char* record = shared_pointer<char>(records_ + group<kClamps>(input) * record_bytes_);
    return read_record<kCoding>(record, record_bytes_, row_pair());
  }

  // Those of a K tile's records that this panel is the last to use.
  template <Coding kCoding, int kRecords>
  __device__ void next_records(Record (&records)[kRecords], int k_tile, int panel) const {
#pragma unroll
    for (int i = panel * kRecords / 2; i < (panel + 1) * kRecords / 2; ++i) {
      records[i] = record<kCoding, (kRecords > 1)>(k_tile * kTileK + i * kTileK / kRecords);
    }
  }

 private:
  __device__ static int row_pair() { return threadIdx.x * kRows / 8 % 8; }

  // Clamped, it is the last group past the last input.
  template <bool kClamps = true>
  __device__ uint32_t group(int input) const {
    const uint32_t index = __umulhi(input, per_group_);
    return kClamps ? min(index, last_group_) : index;
  }

  const Job& job_;
  const Pipeline& pipeline_;
  uint32_t panel_step_, record_bytes_, per_group_, last_group_;
  PipelineState place_;
  Operand x_{0};
  uint32_t x_lane_, pieces_, records_;
};

// The K loop of a split. A panel's weights are dequantized while those of the panel before are
// multiplied, and are read one K tile before that. A K tile has kRecords records: 1, 2 or 4.
template <Coding kCoding, int kRecords, int kRows, int kBlocks>
__device__ void multiply_dequantized(Split split, Reader<kRows>& reader,
                                     float (&sums)[kBlocks][4]) {
  constexpr int kPieces = 2 / piece_chunks(kCoding), kPieceSteps = 4 / kPieces;
  Pack pieces[2][kPieces];
  Record records[kRecords];
  Fragment panels[2][4];
#pragma unroll
  for (int i = 0; i < 16 * (2 - kRows); ++i) {
    // The unused rows. If ptxas knew that they are all alike, it would serialize the wgmmas.
    panels[i / 8][i / 2 % 4][i % 2 * 2 + 1] = uniform(threadIdx.x % 32 * (i + 1));
  }
  const auto own = [](auto both) {
    return kRows == 2 ? both : as_first_row<kCoding>(both, threadIdx.x / 4 % 2);
  };
  const auto read = [&](int k_tile, int panel) {
    reader.next_pieces(pieces[panel]);
    reader.template next_records<kCoding>(records, k_tile, panel);
  };
  const auto multiply = [&](int k_tile, int panel) {
    auto& weights = panels[panel];
#pragma unroll
    for (int step = 0; step < 4; ++step) {
      Dequantizer<kCoding>(own(records[(4 * panel + step) * kRecords / 8]))
          .template dequantize<kRows>(weights[step], own(pieces[panel][step / kPieceSteps]),
                                      step % kPieceSteps);
      pin(weights[step]);
    }
    read(k_tile + 1, panel);
    const Operand x = reader.next_panel();
    begin_mmas();
#pragma unroll
    for (int step = 0; step < 4; ++step) wgmma_bf16(sums, weights[step], x + step * 32, true);
    commit_mmas();
    wait_for_mmas<1>();
  };
  int unreleased = -1;
  pin(sums);
#pragma unroll 1
  for (int k_tile = split.first; k_tile < split.end; unreleased = reader.leave()) {
    const int end = reader.enter(k_tile, split.end);
    read(k_tile, 0);
    read(k_tile, 1);
#pragma unroll 1
    do {
      multiply(k_tile, 0);
      if (unreleased >= 0) reader.release(unreleased);
      unreleased = -1;
      multiply(k_tile, 1);
    } while (++k_tile < end);
  }
  wait_for_mmas<0>();
  pin(sums);
  reader.release(unreleased);
}

// The same sums for 4-bit weights and up to 8 tokens, each warp by itself. A wgmma that waits for
// the one before holds up its warp, and every other that shares its tensor core. mma.sync does not.
template <Coding kCoding, int kRecords>
__device__ void multiply_by_warps(Split split, Reader<2>& reader, float (&sums)[4]) {
  Pack pieces[2][1];
  Record records[kRecords];
  Fragment x[2][2], weights;
  const auto read = [&](int k_tile, int panel) {
    reader.next_pieces(pieces[panel]);
    reader.template next_records<kCoding>(records, k_tile, panel);
    reader.next_panel(x[panel]);
  };
  const auto dequantize = [&](int step) {
    Dequantizer<kCoding>(records[step * kRecords / 8])
        .dequantize(weights, pieces[step / 4][0], step % 4);
  };
#pragma unroll 1
  for (int k_tile = split.first; k_tile < split.end; reader.release(reader.leave())) {
    const int end = reader.enter(k_tile, split.end);
    read(k_tile, 0);
    read(k_tile, 1);
    dequantize(0);
#pragma unroll 1
    do {
#pragma unroll
      for (int step = 0; step < 8; ++step) {
        const uint32_t* inputs = x[step / 4][step / 2 % 2] + step % 2 * 2;
        mma(sums, weights, inputs[0], inputs[1]);
        if (step % 4 == 3) read(k_tile + 1, step / 4);
        dequantize((step + 1) % 8);  // a step ahead, which keeps ptxas from putting the loads off
      }
    } while (++k_tile < end);
    __syncwarp();
  }
}

// The tensor cores keep few bits of a running FP8 sum, so they sum one K tile at a time. Those sums
// are scaled and added in float32, in order, while the other warpgroup multiplies.
template <int kBlocks>
__device__ void multiply_in_fp8(const Job& job, Reader<2>& reader, float (&totals)[kBlocks][4]) {
  constexpr int kRunBlocks = kBlocks < 16 ? kBlocks : 16, kRuns = kBlocks / kRunBlocks;
  // Long tiles wait for the next stage while they multiply. Short ones would hold up its loads.
  constexpr bool kEntersEarly = kRunBlocks == 16;
  Pack pieces[kTileK / kChunkInputs];
  float sums[kRunBlocks][4] = {};
  const auto multiply = [&](int run, Operand x) {
    pin(sums);
    begin_mmas();
#pragma unroll
    for (int i = 0; i < kTileK / kChunkInputs; ++i) {
      wgmma_fp8(sums, pieces[i].pairs, x + (run * kRunBlocks * kSwizzleSpan + i * kChunkInputs),
                i > 0);
    }
    commit_mmas();
  };
  const auto add = [&](int run, Record scales) {
    pin(sums);
#pragma unroll
    for (int i = 0; i < 4 * kRunBlocks; ++i) {
      float& total = totals[run * kRunBlocks + i / 4][i % 4];
      total = __fmaf_rn(sums[i / 4][i % 4], __uint_as_float(scales.words[i % 4 / 2]), total);
    }
  };
  int end = reader.enter(0, job.k_tiles);
  reader.next_pieces(pieces);
#pragma unroll 1
  for (int k_tile = 0; k_tile < job.k_tiles;) {
    const Operand x = reader.next_panel();
    const Record scales = reader.record<Coding::kFp8>(k_tile * kTileK);
    multiply(0, x);
    if constexpr (kRuns == 2) {
      wait_for_mmas<0>();
      add(0, scales);
      multiply(1, x);
    }
    const bool leaves = ++k_tile == end, enters = leaves && k_tile < job.k_tiles;
    const int left = leaves ? reader.leave() : 0;
    if (kEntersEarly && enters) end = reader.enter(k_tile, job.k_tiles);
    wait_for_mmas<0>();
    if (kEntersEarly || !leaves) reader.next_pieces(pieces);
    if (leaves) reader.release(left);
    add(kRuns - 1, scales);
    if (!kEntersEarly && enters) {
      end = reader.enter(k_tile, job.k_tiles);
      reader.next_pieces(pieces);
    }
  }
}

}  // namespace pelton::quant_sm90

#endif
