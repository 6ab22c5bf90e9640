// mamba2: the convolution, the selective scan and the gated norm, in three launches.
// Shapes: a state size of 128 or 256, 4 taps; heads a multiple of 16 wide, and groups a multiple of
//         64 up to 8,192. x is [rows, x | B | C | gate | dt], and a row of `updates` is
//         [x | B | C | dt].
// Layout: a state lies as the scan has it; see recurrence.cuh.
// Sum:    see mamba_page.cuh. A step goes over the start of its first page again. The norm's
//         squares are summed by chunks of 256 columns, then the chunks in order.
// Bound:  reading the states for a decode; memory bandwidth for a prompt, or a page's latency if
//         the step has few spans.
// No launch writes what another of its blocks reads: the scan writes the states and histories
// after the convolution has read them, and the last launch writes the recent rows.
#include "common/row_values.cuh"
#include "ssm/mamba_page.cuh"

namespace pelton {
namespace {

using namespace mamba;

constexpr int kStages = 3;                       // a page takes less time than its loads
constexpr int kRowsAtOnce = 8, kManyRows = 512;  // of the convolution, in a step of so many
constexpr int kMostNormThreads = 1024;

// All that needs no state. A thread takes four columns of `updates`, in kRows rows.
template <int kRows>
__global__ void __launch_bounds__(kThreads) mamba_prepare_kernel(Mamba2 op, int rows) {
  let_next_kernel_start();
  const int first = blockIdx.x * kRows, end = min(first + kRows, rows);
  const int column = (blockIdx.y * kThreads + threadIdx.x) * 4;
  const auto x = [&](int row) { return op.x + int64_t(row) * op.x_width + column; };
  const auto target = [&](int row) { return op.updates + int64_t(row) * op.update_width + column; };
  if (column >= op.channels) {
    wait_for_inputs();
    for (int row = first; row < end && column < op.update_width; ++row) {
      *reinterpret_cast<uint2*>(target(row)) = load_four(x(row) + op.values);
    }
    return;
  }
  const Four bias =
      op.filter_bias ? reinterpret_cast<const Four*>(op.filter_bias)[column / 4] : Four{};
#pragma unroll 1
  for (int row = first; row < end && op.row_spans[row] >= 0; ++row) {
    const StateSpan span = op.spans[op.row_spans[row]];
    Convolution convolution;
    const auto write = [&](int own) {
      const auto [a, b, c, d] = convolution.silu(bias).at;
      store(target(own), Pairs<2>{{pack(a, b), pack(c, d)}});
    };
    convolution.begin(op, span, span.start + row - span.first_row, column);
    wait_for_inputs();
    convolution.take(x(row), op.x_width, row - span.first_row);
    if (row > first || first + kRows > span.first_row + span.length) {
      write(row);
      continue;
    }
    uint2 inputs[kRows];  // the rows are all of one span
#pragma unroll
    for (int i = 1; i < kRows; ++i) inputs[i] = load_four(x(first + i));
#pragma unroll
    for (int i = 0; i < kRows; ++i) {
      if (i) convolution.slide(inputs[i]);
      write(first + i);
    }
    break;
  }
  wait_for_inputs();  // also with no work
}

__device__ inline int head_of_warp(const Mamba2& op, int warp) {
  return (blockIdx.x * kBlockColumns + warp * kWarpColumns) / op.head_size;
}

// Copies a block's columns of `updates` to shared memory. A position has eight threads, which take
// its packs in turn.
template <int kKeys>
class Stager {
 public:
  __device__ explicit Stager(const Mamba2& op)
      : op_(op),
        b_(op.values + blockIdx.x / (gridDim.x / op.groups) * kKeys + 8 * piece()),
        steps_(op.channels + head_of_warp(op, piece() % kWarps) / 8 * 8) {}

  // Starts the copies for those positions of the page at `first` that are from `from` and before
  // `until`. Past the span's end there are zeros.
  __device__ void start(const StateSpan& span, int first, Staged<kKeys>* page, int from = 0,
                        int until = INT32_MAX) const {
    const int position = first + threadIdx.x / kPieces;
    if (position < from || position >= until) return;
    const bool is_recent = position < span.start, is_there = position < span.start + span.length;
    const int64_t row = is_recent ? recent_row(span, position)
                                  : span.first_row + (is_there ? position - span.start : 0);
    const bf16* update = (is_recent ? op_.recent_updates : op_.updates) + row * op_.update_width;
    const bf16 *b = update + b_, *c = b + op_.groups * kKeys;
    const uint32_t target = shared_address(page + threadIdx.x / kPieces) + 16 * piece();
    const auto copy = [&](int offset, const bf16* source) {
      copy_async(target + offset, source, is_there);
    };
#pragma unroll
    for (int key = 0; key < kKeys; key += 8 * kPieces) {
      copy(offsetof(Staged<kKeys>, b) + sizeof(bf16) * key, b + key);
      copy(offsetof(Staged<kKeys>, c) + sizeof(bf16) * key, c + key);
    }
    copy(offsetof(Staged<kKeys>, x), update + blockIdx.x * kBlockColumns + 8 * piece());
    if (piece() < kWarps) copy(offsetof(Staged<kKeys>, steps), update + steps_);
  }

 private:
  static constexpr int kPieces = kThreads / kPageTokens;
  static_assert(8 * kPieces == kBlockColumns);

  __device__ static int piece() { return threadIdx.x % kPieces; }

  const Mamba2& op_;
  int b_, steps_;  // the thread's columns
};

// Of an 8 x 8 matrix that is laid out as sums are.
__device__ inline uint32_t transposed_block(uint32_t pair) {
  asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %1;" : "=r"(pair) : "r"(pair));
  return pair;
}

__device__ inline void write_out(const Mamba2& op, const StateSpan& span, int first,
                                 const ByPosition& out) {
  const int column = blockIdx.x * kBlockColumns + threadIdx.x / 32 * kWarpColumns;
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const uint32_t pair = transposed_block(pack(out[i / 2][i % 2 * 2], out[i / 2][i % 2 * 2 + 1]));
    const int row = first + i / 2 * 8 + lane_row() - span.start;
    if (row >= 0 && row < span.length) {
      store(op.out + int64_t(span.first_row + row) * op.values + column + position_of(i % 2, 0),
            pair);
    }
  }
}

template <int kKeys>
__global__ void __launch_bounds__(kThreads, kKeys == 128 ? 4 : 2) mamba_scan_kernel(Mamba2 op) {
  extern __shared__ Pack stages[];
  const auto page = [&](int stage) {
    return reinterpret_cast<Staged<kKeys>*>(stages) + stage % kStages * kPageTokens;
  };
  let_next_kernel_start();
  const Stager<kKeys> stager(op);
  const int own = head_of_warp(op, threadIdx.x / 32);
  const Head head = {own, __fmul_rn(expf(op.decay_logs[own]), -kLog2E), op.step_bias[own],
                     op.skips[own]};
  for (int index = blockIdx.y; index < op.most_spans && op.spans[index].length;
       index += gridDim.y) {
    const StateSpan span = op.spans[index];
    const int end = span.start + span.length;
    typename PageRule<kKeys>::State state;
    load_state(op, span, state);
    stager.start(span, span.base, page(0), 0, span.start);
    Saves saves(op, span);
    wait_for_inputs();
    stager.start(span, span.base, page(0), span.start);
    commit_copies();
    const auto stage_ahead = [&](int turn) {
      const int first = span.base + turn * kPageTokens;
      if (first < end) stager.start(span, first, page(turn));
      commit_copies();
    };
    for (int turn = 1; turn < kStages - 1; ++turn) stage_ahead(turn);
    for (int first = span.base, turn = 0;; first += kPageTokens, ++turn) {
      saves.write_at(first, state);
      wait_for_copies<kStages - 2>();
      __syncthreads();
      if (first >= end) break;
      stage_ahead(turn + kStages - 1);
      const PageRule<kKeys> rule(page(turn), head);
      ByPosition out = {};
      rule.read(state, out);
      write_out(op, span, first, out);
      if (first + kPageTokens <= end) rule.advance(state);
    }
  }
  wait_for_inputs();  // also with no work, so that this launch ends after the one before it
}

// By all the blocks of a row. Loads come in fours, since a decode waits for each round of them.
__device__ inline void keep_recent(const Mamba2& op, int64_t row, int64_t recent) {
  const int stride = 8 * gridDim.y * blockDim.x;
  for (int first = 8 * (blockIdx.y * blockDim.x + threadIdx.x); first < op.update_width;
       first += 2 * stride) {
    Pack inputs[2], updates[2];
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const int column = min(first + i * stride, op.update_width - 8);
      inputs[i] = load_pack(op.x + row * op.x_width + column);
      updates[i] = load_pack(op.updates + row * op.update_width + column);
    }
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const int column = first + i * stride;
      if (column < op.channels) store(op.recent_inputs + recent * op.channels + column, inputs[i]);
      if (column < op.update_width) {
        store(op.recent_updates + recent * op.update_width + column, updates[i]);
      }
    }
  }
}

// The gate and the norm, a block to a group; and the last rows of a span become its slot's recent
// ones.
__global__ void __launch_bounds__(kMostNormThreads) mamba_finish_kernel(Mamba2 op) {
  __shared__ float of_chunks[kMostNormThreads / 32];
  let_next_kernel_start();
  const int row = blockIdx.x, index = op.row_spans[row], width = op.values / op.groups;
  const bool is_there = 8 * threadIdx.x < width;
  const int column = blockIdx.y * width + (is_there ? 8 * threadIdx.x : 0);
  const StateSpan span = op.spans[max(index, 0)];
  const Values weights = load_weights(op.norm, column);
  bf16* const out = op.out + int64_t(row) * op.values + column;
  wait_for_inputs();
  Pack scanned = {}, gates = {};
  if (is_there && index >= 0) {
    scanned = load_pack(out);
    gates = load_pack(op.x + int64_t(row) * op.x_width + op.channels + column);
  }
  if (index >= 0 && row + kRecentRows >= span.first_row + span.length) {
    keep_recent(op, row, recent_row(span, span.start + row - span.first_row));
  }
  Values values = Values::of(gates);
#pragma unroll
  for (float& gate : values.at) gate = times_sigmoid(gate, gate);
  values = values * Values::of(scanned);
  if (op.norm.exists()) {
    const float of_chunk = sum_lanes(values.squares());
    if (threadIdx.x % 32 == 0) of_chunks[threadIdx.x / 32] = of_chunk;
    __syncthreads();
    float squares = 0;
    for (int i = 0; i < blockDim.x / 32; ++i) squares = __fadd_rn(squares, of_chunks[i]);
    values = values * inverse_rms(squares, width, op.norm) * weights;
  }
  if (is_there) store(out, values.rounded());
}

template <int kRows>
void launch_prepare(const Mamba2& op, int rows) {
  const dim3 blocks(ceil_div(rows, kRows), ceil_div(op.update_width, 4 * kThreads));
  launch<mamba_prepare_kernel<kRows>>({blocks, kThreads}, op, rows);
}

template <int kKeys>
void launch_scan(const Mamba2& op) {
  const int shared_bytes = kStages * kPageTokens * sizeof(Staged<kKeys>);
  const Grid grid = {scan_blocks(op, op.values / kBlockColumns), kThreads, shared_bytes};
  launch<mamba_scan_kernel<kKeys>>(grid, op);
}

}  // namespace

void mamba2(const Mamba2& op, int rows) {
  const int width = op.values / op.groups, norm_threads = ceil_div(width, kChunkColumns) * 32;
  require((op.state_size == 128 || op.state_size == 256) && op.head_size % kWarpColumns == 0 &&
              width % kBlockColumns == 0 && norm_threads <= kMostNormThreads &&
              op.x_width % 8 == 0 && op.x_width >= op.values + op.update_width,
          "mamba2: no kernel takes these sizes");
  rows < kManyRows ? launch_prepare<1>(op, rows) : launch_prepare<kRowsAtOnce>(op, rows);
  op.state_size == 128 ? launch_scan<128>(op) : launch_scan<256>(op);
  launch<mamba_finish_kernel>({dim3(rows, op.groups), norm_threads}, op);
}

}  // namespace pelton
