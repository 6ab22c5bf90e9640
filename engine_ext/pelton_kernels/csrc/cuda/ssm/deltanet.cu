// gated_delta_rule: the convolution, the gated delta rule and the gated norm, in three launches.
// Shapes: heads of 128 by 128, 4 taps. x is [rows, q | k | v | gate]. A row of `updates` is
//         [k | v | a float4 for each value head | q].
// Layout: a head's matrix is [2 halves of its columns][16][128 threads] float4, as the scan has it.
// Sum:    see delta_page.cuh. A step goes over the start of its first page again.
// Bound:  reading the states for a decode; memory bandwidth and the tensor cores for a prompt.
// No launch writes what another of its blocks reads: the scan writes the states and histories
// after the convolution has read them, and the last launch writes the recent rows.
//
// sigmoid_gate: out = x * sigmoid(gate), with a gate for each value or for each row.
#include "ssm/delta_page.cuh"

namespace pelton {
namespace {

using namespace delta;

constexpr int kHeadBlocks = kSize / kBlockColumns;

struct Widths {
  int keys, values, channels, update;

  __device__ explicit Widths(const DeltaNet& op)
      : keys(op.key_heads * kSize),
        values(op.value_heads * kSize),
        channels(2 * keys + values),
        update(keys + values + 4 * op.value_heads) {}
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
  for (float& value : x.at) value = to_tf32(__fmul_rn(value, scale));
  return x;
}

__device__ inline float rate(const DeltaNet& op, int row, int column) {
  const float2 pair = unpack(load_pair(op.rates + int64_t(row) * op.rates_width + (column & ~1)));
  return column & 1 ? pair.y : pair.x;
}

// All that needs no state. A warp takes one row of a head: of q, of k, or of v with its scalars.
__global__ void __launch_bounds__(kThreads) prepare_kernel(DeltaNet op) {
  let_next_kernel_start();
  const Widths widths(op);
  const int row = blockIdx.x, channel = (blockIdx.y * kThreads + threadIdx.x) * 4;
  const int index = op.row_spans[row], head = channel / kSize - 2 * op.key_heads;
  if (index < 0 || channel >= widths.channels) return wait_for_inputs();
  const StateSpan span = op.spans[index];
  Convolution convolution;
  convolution.begin(op, span, span.start + row - span.first_row, channel);
  const float step_bias = op.step_bias[max(head, 0)];
  const float steepness = __fmul_rn(expf(op.decay_logs[max(head, 0)]), -kLog2E);
  wait_for_inputs();
  const int width = widths.channels + widths.values;
  convolution.take(op.x + int64_t(row) * width + channel, width, row - span.first_row);
  float* const update = op.updates + int64_t(row) * (widths.update + widths.keys);
  Four* const target = reinterpret_cast<Four*>(
      update + channel + (channel < widths.keys ? widths.update : -widths.keys));
  if (head < 0) {
    *target = scaled_to(channel < widths.keys ? 0.08838834764831845f : 1.0f, convolution.silu());
    return;
  }
  const float step = __fadd_rn(rate(op, row, op.value_heads + head), step_bias);
  const float strength = times_sigmoid(1.0f, rate(op, row, head));
  *target = convolution.silu();
  if (threadIdx.x % 32 == 0) {
    reinterpret_cast<Four*>(update + widths.keys + widths.values)[head] = {
        {log_decay(steepness, softplus(step)), strength}};
  }
}

__device__ inline float* update_at(const DeltaNet& op, const StateSpan& span, int position) {
  const Widths widths(op);
  if (position < span.start) return op.recent_updates + recent_row(span, position) * widths.update;
  return op.updates +
         int64_t(span.first_row + position - span.start) * (widths.update + widths.keys);
}

// Starts the copies for those positions of the page at `first` that are from `from` and before
// `until`, a warp to a position. Past the span's end there are zeros.
__device__ inline void stage(const DeltaNet& op, const StateSpan& span, int first, int from,
                             int until, Page& page) {
  const Widths widths(op);
  const int lane = threadIdx.x % 32, head = blockIdx.x / kHeadBlocks;
  const int key = head / (op.value_heads / op.key_heads) * kSize + 4 * lane;
  const int other = widths.keys + (lane < kBlockColumns / 4 ? blockIdx.x * kBlockColumns + 4 * lane
                                                            : widths.values + 4 * head);
#pragma unroll
  for (int turn = 0; turn < kPageTokens / kWarps; ++turn) {
    const int i = turn * kWarps + threadIdx.x / 32, position = first + i;
    if (position < from || position >= until) continue;
    const bool is_there = position < span.start + span.length;
    const bool is_own = is_there && position >= span.start;
    const float* update = update_at(op, span, is_there ? position : span.start);
    copy_async(shared_address(page[i].k + lane), update + key, is_there);
    copy_async(shared_address(page[i].q + lane), update + is_own * widths.update + key, is_own);
    if (lane <= kBlockColumns / 4) {  // the scalars follow v
      copy_async(shared_address(page[i].v) + 16 * lane, update + other, is_there);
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

__global__ void __launch_bounds__(kThreads, 3) scan_kernel(DeltaNet op) {
  __shared__ Page pages[2];
  let_next_kernel_start();
  for (int index = blockIdx.y; index < op.most_spans && op.spans[index].length;
       index += gridDim.y) {
    const StateSpan span = op.spans[index];
    const int end = span.start + span.length;
    State state;
    load_state(op, span, state);
    stage(op, span, span.base, 0, span.start, pages[0]);
    Saves saves(op, span);
    wait_for_inputs();
    stage(op, span, span.base, span.start, INT32_MAX, pages[0]);
    for (int first = span.base, half = 0;; first += kPageTokens, half ^= 1) {
      commit_copies();
      saves.write_at(first, state);
      wait_for_copies<0>();
      __syncthreads();
      if (first >= end) break;
      if (first + kPageTokens < end)
        stage(op, span, first + kPageTokens, 0, INT32_MAX, pages[half ^ 1]);
      const PageRule rule(pages[half], state);
      write_out(op, span, first, rule.out);
      if (first + kPageTokens <= end) rule.advance(state);
    }
  }
  wait_for_inputs();  // also with no work, so that this launch ends after the one before it
}

// The gated norm, a warp to a head; and the last rows of a span become its slot's recent ones.
__global__ void __launch_bounds__(kThreads) finish_kernel(DeltaNet op) {
  let_next_kernel_start();
  const Widths widths(op);
  const int row = blockIdx.x, thread = blockIdx.y * kThreads + threadIdx.x;
  const int index = op.row_spans[row];
  const StateSpan span = op.spans[max(index, 0)];
  const Four weight = load_floats(op.norm_weight + 4 * (thread % 32));
  const bf16* const x = op.x + int64_t(row) * (widths.channels + widths.values);
  wait_for_inputs();
  if (4 * thread < widths.values) {
    bf16* const out = op.out + int64_t(row) * widths.values + 4 * thread;
    Four values = {};
    if (index >= 0) {
      values = unpack_four(load_four(out));
      const Four gates = unpack_four(load_four(x + widths.channels + 4 * thread));
      const float scale = rsqrtf(__fmaf_rn(dot(values, values), 1.0f / kSize, op.norm_eps));
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        values.at[i] = __fmul_rn(__fmul_rn(__fmul_rn(values.at[i], scale), weight.at[i]),
                                 times_sigmoid(gates.at[i], gates.at[i]));
      }
    }
    store(out, Pairs<2>{{pack(values.at[0], values.at[1]), pack(values.at[2], values.at[3])}});
  }
  if (index < 0 || row + kRecentRows < span.first_row + span.length) return;
  const int position = span.start + row - span.first_row, threads = gridDim.y * kThreads;
  const int64_t recent = recent_row(span, position);
  for (int i = 8 * thread; i < widths.channels; i += 8 * threads) {
    store(op.recent_inputs + recent * widths.channels + i, load_pack(x + i));
  }
  for (int i = 4 * thread; i < widths.update; i += 4 * threads) {
    *reinterpret_cast<Four*>(op.recent_updates + recent * widths.update + i) =
        load_floats(update_at(op, span, position) + i);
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

}  // namespace

void gated_delta_rule(const DeltaNet& op, int rows) {
  const dim3 units(rows, ceil_div(2 * op.key_heads + op.value_heads, kWarps));
  launch<prepare_kernel>({units, kThreads}, op);
  launch<scan_kernel>({scan_blocks(op, op.value_heads * kHeadBlocks), kThreads}, op);
  launch<finish_kernel>({dim3(rows, ceil_div(op.value_heads, kWarps)), kThreads}, op);
}

void sigmoid_gate(Matrix x, Matrix gates, bool per_row, bf16* out) {
  require(x.columns % 8 == 0 && gates.columns % 8 == 0, "sigmoid_gate: widths are multiples of 8");
  const Grid grid = {dim3(x.rows, ceil_div(x.columns / 8, kThreads)), kThreads};
  launch<sigmoid_gate_kernel>(grid, x.data, gates.data, gates.columns, per_row, out, x.columns);
}

}  // namespace pelton
