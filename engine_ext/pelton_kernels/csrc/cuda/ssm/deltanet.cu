// gated_delta_rule: the convolution, the gated delta rule and the gated norm, in three launches.
// Shapes: heads of 128 by 128, 4 taps. x is [rows, q | k | v | gate]. A row of `updates` is
//         [k | v | a float4 for each value head | q], with k, v and q in float16. A recent row has
//         the same but for q, and leaves the rest of its room unused.
// Layout: a head's matrix is [2 halves of its columns][16][128 threads] float4, as the scan has it.
// Sum:    see delta_page.cuh. A step goes over the start of its first page again.
// Bound:  reading the states for a decode; memory bandwidth for several prompts; for one, the
//         latency from page to page.
// No launch writes what another of its blocks reads: the scan writes the states and histories
// after the convolution has read them, and the last launch writes the recent rows.
//
// sigmoid_gate: out = x * sigmoid(gate), with a gate for each value or for each row.
#include "ssm/delta_page.cuh"

namespace pelton {
namespace {

using namespace delta;

constexpr int kHeadBlocks = kSize / kBlockColumns;
constexpr int kRoundPages = 3;  // staged together; two rounds leave room for three blocks
constexpr int kRoundTokens = kRoundPages * kPageTokens;
constexpr int kFewRows = 512;  // up to here each row has blocks of its own

struct Widths {
  int keys, values, channels;
  int update, recent;  // in floats: a row of updates less its q, and the room of a recent row

  __device__ explicit Widths(const DeltaNet& op)
      : keys(op.key_heads * kSize),
        values(op.value_heads * kSize),
        channels(2 * keys + values),
        update((keys + values) / 2 + 4 * op.value_heads),
        recent(keys + values + 4 * op.value_heads) {}
};

__device__ inline Four load_floats(const float* source) {
  const float4 values = __ldcg(reinterpret_cast<const float4*>(source));
  return {{values.x, values.y, values.z, values.w}};
}

// Of a head that a warp holds.
__device__ inline float dot(const Four& a, const Four& b) {
  float sum = 0;
#pragma unroll
  for (int i = 0; i < 4; ++i) sum = __fmaf_rn(a.at[i], b.at[i], sum);
  return sum_lanes(sum);
}

__device__ inline Four scaled_to(float length, Four x) {
  const float scale = __fmul_rn(length, rsqrtf(__fadd_rn(dot(x, x), 1e-6f)));
#pragma unroll
  for (float& value : x.at) value = __fmul_rn(value, scale);
  return x;
}

__device__ inline float rate(const DeltaNet& op, int row, int column) {
  const float2 pair = unpack(load_pair(op.rates + int64_t(row) * op.rates_width + (column & ~1)));
  return column & 1 ? pair.y : pair.x;
}

__device__ inline float* update_row(const DeltaNet& op, int row) {
  const Widths widths(op);
  return op.updates + int64_t(row) * (widths.update + widths.keys / 2);
}

__device__ inline float* update_at(const DeltaNet& op, const StateSpan& span, int position) {
  if (position >= span.start) return update_row(op, span.first_row + position - span.start);
  return op.recent_updates + recent_row(span, position) * Widths(op).recent;
}

// Negative for a row that only pads the step, or is past its end.
__device__ inline int span_of(const DeltaNet& op, int row, int rows) {
  return row < rows ? op.row_spans[row] : -1;
}

// All that needs no state. A warp takes some rows of a head: of q, of k, or of v with its scalars.
template <int kRows>
__global__ void __launch_bounds__(kThreads) prepare_kernel(DeltaNet op, int rows) {
  let_next_kernel_start();
  const Widths widths(op);
  const int first_row = blockIdx.x * kRows, channel = (blockIdx.y * kThreads + threadIdx.x) * 4;
  const int head = channel / kSize - 2 * op.key_heads;
  if (channel >= widths.channels) return wait_for_inputs();
  int indices[kRows], before = -1;
#pragma unroll
  for (int i = 0; i < kRows; ++i) indices[i] = span_of(op, first_row + i, rows);
  Convolution convolution;
  if (indices[0] >= 0) {
    const StateSpan span = op.spans[indices[0]];
    before = first_row - span.first_row;
    convolution.begin(op, span, span.start + before, channel);
  }
  const float step_bias = op.step_bias[max(head, 0)];
  const float steepness = __fmul_rn(expf(op.decay_logs[max(head, 0)]), -kLog2E);
  wait_for_inputs();

  const bf16* const x = op.x + int64_t(first_row) * op.x_width + channel;
  convolution.take(x, op.x_width, before);
  uint2 inputs[kRows] = {};
#pragma unroll
  for (int i = 1; i < kRows; ++i) {
    if (indices[i] >= 0) inputs[i] = load_four(x + i * op.x_width);
  }
  const int lane = threadIdx.x % 32, own_row = first_row + lane;
  const bool has_scalars = head >= 0 && lane < kRows && own_row < rows;
  const float step = has_scalars ? rate(op, own_row, op.value_heads + head) : 0;
  const float strength = has_scalars ? rate(op, own_row, head) : 0;

  const bool is_query = channel < widths.keys;
  const int column = is_query ? widths.update + channel / 2 : (channel - widths.keys) / 2;
#pragma unroll
  for (int i = 0; i < kRows; ++i) {
    if (indices[i] < 0) continue;
    if (i > 0 && indices[i] != indices[i - 1]) {
      const StateSpan span = op.spans[indices[i]];
      convolution.begin(op, span, span.start - 1, channel);
    }
    if (i > 0) convolution.slide(inputs[i]);
    Four values = convolution.silu();
    if (head < 0) values = scaled_to(is_query ? 0.08838834764831845f : 1.0f, values);
    *reinterpret_cast<uint2*>(update_row(op, first_row + i) + column) = {
        pack_halves(values.at[0], values.at[1]), pack_halves(values.at[2], values.at[3])};
  }
  if (!has_scalars) return;
  reinterpret_cast<Four*>(update_row(op, own_row) + (widths.keys + widths.values) / 2)[head] = {
      {log_decay(steepness, softplus(__fadd_rn(step, step_bias))), times_sigmoid(1.0f, strength)}};
}

using Round = Page[kRoundPages];

// Starts the copies for those positions of the round at `first` that are from `from` and before
// `until`, eight threads to a position. Past the span's end its last page has zeros.
__device__ inline void stage(const DeltaNet& op, const StateSpan& span, int first, int from,
                             int until, Round& round) {
  static_assert(kThreads == 8 * kPageTokens);
  const Widths widths(op);
  const int run = threadIdx.x % 8, head = blockIdx.x / kHeadBlocks, end = span.start + span.length;
  const int key = head / (op.value_heads / op.key_heads) * kSize / 2 + 4 * run;
  const int value = (widths.keys + blockIdx.x * kBlockColumns) / 2 + 4 * run;
#pragma unroll
  for (int page = 0; page < kRoundPages; ++page, first += kPageTokens) {
    const int position = first + threadIdx.x / 8;
    if (first >= end || position < from || position >= until) continue;
    const bool is_there = position < end, is_own = is_there && position >= span.start;
    const float* update = update_at(op, span, is_there ? position : span.start);
    Staged& own = round[page][threadIdx.x / 8];
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      copy_async(shared_address(own.k + 64 * i + 8 * run), update + key + 32 * i, is_there);
      copy_async(shared_address(own.q + 64 * i + 8 * run),
                 update + is_own * widths.update + key + 32 * i, is_own);
    }
    copy_async(shared_address(own.v + 4 * run), update + value, is_there);
    if (run == 0) {
      copy_async(shared_address(&own.log_decay),
                 update + (widths.keys + widths.values) / 2 + 4 * head, is_there);
    }
  }
}

__device__ inline void write_out(const DeltaNet& op, const StateSpan& span, int first,
                                 const ByPosition& out) {
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const int row = first + position_of(i / 2, i) - span.start;
    if (row < 0 || row >= span.length) continue;
    const int column = blockIdx.x * kBlockColumns + threadIdx.x / 4 * 2;
    store(op.out + int64_t(span.first_row + row) * Widths(op).values + column,
          pack(out[i / 2][i % 2], out[i / 2][2 + i % 2]));
  }
}

struct ScanMemory {
  Round rounds[2];
  PageFactors factors[kRoundPages];
};

__global__ void __launch_bounds__(kThreads, 3) scan_kernel(DeltaNet op) {
  extern __shared__ ScanMemory scan_memory[];
  auto& [rounds, factors] = *scan_memory;
  let_next_kernel_start();
  for (int index = blockIdx.y; index < op.most_spans && op.spans[index].length;
       index += gridDim.y) {
    const StateSpan span = op.spans[index];
    const int end = span.start + span.length, warp = uniform(threadIdx.x / 32);
    State state;
    load_state(op, span, state);
    stage(op, span, span.base, 0, span.start, rounds[0]);
    Saves saves(op, span);
    wait_for_inputs();
    stage(op, span, span.base, span.start, INT32_MAX, rounds[0]);
    saves.write_at(span.base, state);
    for (int first = span.base, half = 0; first < end; half ^= 1) {
      commit_copies();
      wait_for_copies<0>();
      __syncthreads();
      stage(op, span, first + kRoundTokens, 0, INT32_MAX, rounds[half ^ 1]);
      if (warp < kRoundPages && first + warp * kPageTokens < end) {
        factors[warp].work_out(rounds[half][warp]);
      }
      __syncthreads();
#pragma unroll 1
      for (int page = 0; page < kRoundPages && first < end; ++page) {
        ByPosition out = {};
        factors[page].apply(rounds[half][page], first + kPageTokens <= end, state, out);
        write_out(op, span, first, out);
        first += kPageTokens;
        saves.write_at(first, state);
      }
    }
    __syncthreads();
  }
  wait_for_inputs();  // also with no work, so that this launch ends after the one before it
}

// The last rows of a span become its slot's recent ones. A row's blocks share out the copying.
__device__ inline void keep_recent(const DeltaNet& op, int row, int64_t recent) {
  const Widths widths(op);
  const int thread = blockIdx.y * kThreads + threadIdx.x, threads = gridDim.y * kThreads;
  const bf16* const x = op.x + int64_t(row) * op.x_width;
  for (int i = 8 * thread; i < widths.channels; i += 8 * threads) {
    store(op.recent_inputs + recent * widths.channels + i, load_pack(x + i));
  }
  for (int i = 4 * thread; i < widths.update; i += 4 * threads) {
    *reinterpret_cast<Four*>(op.recent_updates + recent * widths.recent + i) =
        load_floats(update_row(op, row) + i);
  }
}

// The gated norm. A warp takes some rows of a head.
template <int kRows>
__global__ void __launch_bounds__(kThreads) finish_kernel(DeltaNet op, int rows) {
  let_next_kernel_start();
  const Widths widths(op);
  const int first_row = blockIdx.x * kRows, column = 4 * (blockIdx.y * kThreads + threadIdx.x);
  const Four weight = load_floats(op.norm_weight + column % kSize);
  bool is_live[kRows];
  int recents[kRows];  // or negative
#pragma unroll
  for (int i = 0; i < kRows; ++i) {
    const int row = first_row + i, index = span_of(op, row, rows);
    const StateSpan span = op.spans[max(index, 0)];
    is_live[i] = index >= 0 && column < widths.values;
    const bool is_recent = index >= 0 && row + kRecentRows >= span.first_row + span.length;
    recents[i] = is_recent ? recent_row(span, span.start + row - span.first_row) : -1;
  }
  wait_for_inputs();
  const bf16* const x = op.x + int64_t(first_row) * op.x_width + widths.channels + column;
  bf16* const out = op.out + int64_t(first_row) * widths.values + column;
  uint2 results[kRows], gates[kRows];
#pragma unroll
  for (int i = 0; i < kRows; ++i) {
    results[i] = is_live[i] ? load_four(out + i * widths.values) : uint2{};
    gates[i] = is_live[i] ? load_four(x + i * op.x_width) : uint2{};
  }
#pragma unroll
  for (int i = 0; i < kRows; ++i) {
    Four values = unpack_four(results[i]);
    const float scale = rsqrtf(__fmaf_rn(dot(values, values), 1.0f / kSize, op.norm_eps));
#pragma unroll
    for (int j = 0; j < 4; ++j) {
      const float gate = unpack_four(gates[i]).at[j];
      values.at[j] = __fmul_rn(__fmul_rn(__fmul_rn(values.at[j], scale), weight.at[j]),
                               times_sigmoid(gate, gate));
    }
    if (first_row + i < rows && column < widths.values) {
      store(out + i * widths.values,
            Pairs<2>{{pack(values.at[0], values.at[1]), pack(values.at[2], values.at[3])}});
    }
    if (recents[i] >= 0) keep_recent(op, first_row + i, recents[i]);
  }
}

// One thread per 8 values.
__global__ void sigmoid_gate_kernel(const bf16* x, const bf16* gates, int gates_width, bool per_row,
                                    bf16* out, int width) {
  let_next_kernel_start();
  wait_for_inputs();
  const int64_t row = blockIdx.x;
  const int column = (blockIdx.y * kThreads + threadIdx.x) * 8;
  if (column >= width) return;
  Pack values = load_pack(x + row * width + column);
  const Pack own = load_pack(gates + row * gates_width + (per_row ? 0 : column));
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const float first = unpack(own.pairs[0]).x;
    const float2 gate = per_row ? float2{first, first} : unpack(own.pairs[i]);
    const float2 value = unpack(values.pairs[i]);
    values.pairs[i] = pack(times_sigmoid(value.x, gate.x), times_sigmoid(value.y, gate.y));
  }
  store(out + row * width + column, values);
}

template <int kPreparedRows, int kFinishedRows>
void launch_passes(const DeltaNet& op, int rows) {
  const auto by_rows = [&](int block_rows, int heads) {
    return Grid{dim3(ceil_div(rows, block_rows), ceil_div(heads, kWarps)), kThreads};
  };
  launch<prepare_kernel<kPreparedRows>>(by_rows(kPreparedRows, 2 * op.key_heads + op.value_heads),
                                        op, rows);
  launch<scan_kernel>({scan_blocks(op, op.value_heads * kHeadBlocks), kThreads, sizeof(ScanMemory)},
                      op);
  launch<finish_kernel<kFinishedRows>>(by_rows(kFinishedRows, op.value_heads), op, rows);
}

}  // namespace

void gated_delta_rule(const DeltaNet& op, int rows) {
  rows <= kFewRows ? launch_passes<1, 1>(op, rows) : launch_passes<8, 4>(op, rows);
}

void sigmoid_gate(Matrix x, Matrix gates, bool per_row, bf16* out) {
  require(x.columns % 8 == 0 && gates.columns % 8 == 0, "sigmoid_gate: widths are multiples of 8");
  const Grid grid = {dim3(x.rows, ceil_div(x.columns / 8, kThreads)), kThreads};
  launch<sigmoid_gate_kernel>(grid, x.data, gates.data, gates.columns, per_row, out, x.columns);
}

}  // namespace pelton
