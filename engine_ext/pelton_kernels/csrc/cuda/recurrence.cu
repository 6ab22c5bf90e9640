// recur: the convolution, the gated delta rule and the gated norm, in three launches.
// Shapes: heads of 128 by 128, 4 taps. x is [rows, q | k | v | gate]. A row of `updates` is
//         [k | v | a float4 for each value head | q]; the scan turns v into the correction.
// Layout: a head's matrix is [4 strips of 32 columns][8][128 threads] float4, as the scan holds it.
// Sum:    a position's arithmetic is the same in a prompt, in a decode and when it is applied
//         again: S = fma(k, correction, decay * S). S's products with k and q add a thread's 16
//         rows in order, then 8 lanes as a tree.
// Bound:  reading the states for a decode; the chain through a span's positions for a prompt.
// No launch writes what another of its blocks reads: the scan writes the states and histories
// after the convolution has read them, and the last launch writes the recent rows.
//
// sigmoid_gate: out = x * sigmoid(gate), with a gate for each value or for each row.
#include "pipeline.cuh"

namespace pelton {
namespace {

constexpr int kSize = 128, kTaps = 4;
constexpr int kThreads = 128, kWarps = kThreads / 32;
constexpr int kStrip = 32, kStrips = kSize / kStrip;
constexpr int kRowLanes = 8, kThreadRows = kSize / kRowLanes;
constexpr int kStagedPositions = 16;
constexpr int kSpansAtOnce = 32;  // a block takes every so many, so that few blocks find no work

struct Widths {
  int keys, values, channels, update;

  __device__ explicit Widths(const Recurrence& op)
      : keys(op.key_heads * kSize),
        values(op.value_heads * kSize),
        channels(2 * keys + values),
        update(keys + values + 4 * op.value_heads) {}
};

__device__ inline float times_sigmoid(float x, float gate) {
  return __fdividef(x, __fadd_rn(1.0f, exp2_fast(__fmul_rn(gate, -kLog2E))));
}

__device__ inline uint2 load_four(const bf16* source) {
  return __ldcg(reinterpret_cast<const uint2*>(source));
}

struct alignas(16) Four {
  float at[4];
};

__device__ inline Four unpack_four(uint2 bits) {
  return {{unpack(bits.x).x, unpack(bits.x).y, unpack(bits.y).x, unpack(bits.y).y}};
}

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

__device__ inline int64_t recent_row(const StateSpan& span, int position) {
  return int64_t(span.slot) * kRecentRows + position % kRecentRows;
}

// The convolution's input at a position that is not negative.
__device__ inline const bf16* input_at(const Recurrence& op, const StateSpan& span, int position) {
  const Widths widths(op);
  if (position >= span.start) {
    return op.x +
           int64_t(span.first_row + position - span.start) * (widths.channels + widths.values);
  }
  if (position >= span.base) return op.recent_inputs + recent_row(span, position) * widths.channels;
  return op.history +
         (int64_t(span.source + 1) * (kTaps - 1) + position - span.base) * widths.channels;
}

// SiLU of the convolution of four channels.
__device__ inline Four convolve(const Recurrence& op, const StateSpan& span, int position,
                                int channel) {
  Four inputs[kTaps], result;
#pragma unroll
  for (int t = 0; t < kTaps; ++t) {
    const int earlier = position + t + 1 - kTaps;
    inputs[t] =
        earlier < 0 ? Four{} : unpack_four(load_four(input_at(op, span, earlier) + channel));
  }
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const float4 taps = __ldg(reinterpret_cast<const float4*>(op.filters) + channel + i);
    float sum = __fmul_rn(inputs[0].at[i], taps.x);
    sum = __fmaf_rn(inputs[1].at[i], taps.y, sum);
    sum = __fmaf_rn(inputs[2].at[i], taps.z, sum);
    sum = __fmaf_rn(inputs[3].at[i], taps.w, sum);
    result.at[i] = times_sigmoid(sum, sum);
  }
  return result;
}

__device__ inline float rate(const Recurrence& op, int row, int column) {
  const float2 pair = unpack(load_pair(op.rates + int64_t(row) * op.rates_width + (column & ~1)));
  return column & 1 ? pair.y : pair.x;
}

// All that needs no state. A warp takes one row of a key head, or of a value head.
__global__ void __launch_bounds__(kThreads) prepare_kernel(Recurrence op) {
  let_next_kernel_start();
  const int row = blockIdx.x, unit = blockIdx.y * kWarps + threadIdx.x / 32;
  const int lane = threadIdx.x % 32, column = unit * kSize + 4 * lane;
  const int index = op.row_spans[row];
  wait_for_inputs();
  if (index < 0 || unit >= op.key_heads + op.value_heads) return;
  const StateSpan span = op.spans[index];
  const Widths widths(op);
  const int position = span.start + row - span.first_row;
  float* const update = op.updates + int64_t(row) * (widths.update + widths.keys);
  const Four own = convolve(op, span, position, widths.keys + column);
  if (unit >= op.key_heads) {
    *reinterpret_cast<Four*>(update + column) = own;
    return;
  }
  const Four k = scaled_to(1.0f, own);
  const Four q = scaled_to(0.08838834764831845f, convolve(op, span, position, column));
  *reinterpret_cast<Four*>(update + column) = k;
  *reinterpret_cast<Four*>(update + widths.update + column) = q;
  const float key_query = dot(k, q);
  const int group = op.value_heads / op.key_heads;
  for (int head = unit * group + lane; head < (unit + 1) * group; head += 32) {
    const float step = __fadd_rn(rate(op, row, op.value_heads + head), op.step_bias[head]);
    const float softplus = step > 20 ? step : log1pf(expf(step));
    const float decay = expf(-__fmul_rn(expf(op.decay_logs[head]), softplus));
    reinterpret_cast<Four*>(update + widths.keys + widths.values)[head] = {
        {decay, times_sigmoid(1.0f, rate(op, row, head)), key_query, 0}};
  }
}

// What a block reads of one position.
struct Staged {
  Four k[kSize / 4], q[kSize / 4];
  float2 values[kStrip / 2];
  Four scalars;  // the decay, the strength, and k · q
};

// A block's strip of one head's matrix. A thread has 2 columns of rows 32 * j + 4 * lane + i.
struct Strip {
  const Recurrence& op;
  int head, strip, lane = threadIdx.x % kRowLanes, pair = threadIdx.x / kRowLanes;
  float2 s[kThreadRows];

  __device__ float4* in_state(int state) const {
    const int64_t block = (int64_t(state) * op.value_heads + head) * kStrips + strip;
    return reinterpret_cast<float4*>(op.matrices + block * (kSize * kStrip)) + threadIdx.x;
  }

  __device__ void read(int state) {
#pragma unroll
    for (int i = 0; i < kThreadRows; i += 2) {
      const float4 two = state < 0 ? float4{} : __ldcs(in_state(state) + i / 2 * kThreads);
      s[i] = {two.x, two.y}, s[i + 1] = {two.z, two.w};
    }
  }

  __device__ void write(int state) const {
#pragma unroll
    for (int i = 0; i < kThreadRows; i += 2) {
      in_state(state)[i / 2 * kThreads] = {s[i].x, s[i].y, s[i + 1].x, s[i + 1].y};
    }
  }

  __device__ void load_rows(const Four* from, float (&rows)[kThreadRows]) const {
#pragma unroll
    for (int j = 0; j < kThreadRows / 4; ++j) {
      const Four four = from[j * kRowLanes + lane];
#pragma unroll
      for (int i = 0; i < 4; ++i) rows[4 * j + i] = four.at[i];
    }
  }

  __device__ float2 times(const float (&rows)[kThreadRows]) const {
    float2 sum = {};
#pragma unroll
    for (int i = 0; i < kThreadRows; ++i) {
      sum = {__fmaf_rn(s[i].x, rows[i], sum.x), __fmaf_rn(s[i].y, rows[i], sum.y)};
    }
    return {sum_lanes(sum.x, kRowLanes), sum_lanes(sum.y, kRowLanes)};
  }

  __device__ void apply(const float (&k)[kThreadRows], float2 correction, float decay) {
#pragma unroll
    for (int i = 0; i < kThreadRows; ++i) {
      s[i] = {__fmaf_rn(k[i], correction.x, __fmul_rn(s[i].x, decay)),
              __fmaf_rn(k[i], correction.y, __fmul_rn(s[i].y, decay))};
    }
  }
};

__device__ inline float* update_at(const Recurrence& op, const StateSpan& span, int position) {
  const Widths widths(op);
  if (position < span.start) return op.recent_updates + recent_row(span, position) * widths.update;
  return op.updates +
         int64_t(span.first_row + position - span.start) * (widths.update + widths.keys);
}

// Starts the copies for the positions from `first`, a warp to a position.
__device__ inline void stage(const Strip& strip, const StateSpan& span, int first, Staged* to) {
  const Recurrence& op = strip.op;
  const Widths widths(op);
  const int lane = threadIdx.x % 32,
            count = min(kStagedPositions, span.start + span.length - first);
  const int key = strip.head / (op.value_heads / op.key_heads) * kSize + 4 * lane;
  const int value = widths.keys + strip.head * kSize + strip.strip * kStrip + 4 * lane;
  for (int i = threadIdx.x / 32; i < count; i += kWarps) {
    const float* update = update_at(op, span, first + i);
    copy_async(shared_address(to[i].k + lane), update + key);
    if (first + i >= span.start) {
      copy_async(shared_address(to[i].q + lane), update + widths.update + key);
    }
    if (lane < kStrip / 4) {
      copy_async(shared_address(to[i].values + 2 * lane), update + value);
    } else if (lane == kStrip / 4) {
      copy_async(shared_address(&to[i].scalars),
                 update + widths.keys + widths.values + 4 * strip.head);
    }
  }
  commit_copies();
}

// The blocks of a span share out the channels.
__device__ inline void save_history(const Recurrence& op, const StateSpan& span, StateSave save) {
  const int channels = Widths(op).channels;
  for (int channel = (blockIdx.x * kThreads + threadIdx.x) * 8; channel < channels;
       channel += gridDim.x * kThreads * 8) {
    for (int back = 1; back < kTaps && back <= save.position; ++back) {
      store(op.history + (int64_t(save.state + 1) * (kTaps - 1) - back) * channels + channel,
            load_pack(input_at(op, span, save.position - back) + channel));
    }
  }
}

// Computes one of the span's own positions from the state before it. Returns its correction.
__device__ inline float2 compute(const Strip& strip, const StateSpan& span, int position,
                                 const Staged& staged, const float (&k)[kThreadRows]) {
  const Recurrence& op = strip.op;
  float q[kThreadRows];
  strip.load_rows(staged.q, q);
  const float2 recalled = strip.times(k), queried = strip.times(q), v = staged.values[strip.pair];
  const Four scalars = staged.scalars;
  const float decay = scalars.at[0], strength = scalars.at[1], key_query = scalars.at[2];
  const float2 correction = {__fmul_rn(__fmaf_rn(-decay, recalled.x, v.x), strength),
                             __fmul_rn(__fmaf_rn(-decay, recalled.y, v.y), strength)};
  const int column = strip.head * kSize + strip.strip * kStrip + 2 * strip.pair;
  if (strip.lane == 0) {
    store(op.out + int64_t(span.first_row + position - span.start) * Widths(op).values + column,
          pack(__fmaf_rn(correction.x, key_query, __fmul_rn(queried.x, decay)),
               __fmaf_rn(correction.y, key_query, __fmul_rn(queried.y, decay))));
    if (position + kRecentRows >= span.start + span.length) {
      *reinterpret_cast<float2*>(update_at(op, span, position) + Widths(op).keys + column) =
          correction;
    }
  }
  return correction;
}

__global__ void __launch_bounds__(kThreads, PELTON_HOPPER ? 4 : 3) scan_kernel(Recurrence op) {
  __shared__ Staged staged[2][kStagedPositions];
  let_next_kernel_start();
  Strip strip{op, int(blockIdx.x) / kStrips, int(blockIdx.x) % kStrips};
  for (int index = blockIdx.y; index < op.most_spans && op.spans[index].length;
       index += gridDim.y) {
    const StateSpan span = op.spans[index];
    const int end = span.start + span.length;
    strip.read(span.source);  // an earlier step wrote it
    wait_for_inputs();
    int save = span.first_save;
    const auto due = [&] { return save < span.end_save ? op.saves[save].position : -1; };
    int next_save = due();
    const auto save_at = [&](int position) {
      for (; next_save == position; ++save, next_save = due()) {
        strip.write(op.saves[save].state);
        save_history(op, span, op.saves[save]);
      }
    };
    stage(strip, span, span.base, staged[0]);
    for (int first = span.base, half = 0; first < end; first += kStagedPositions, half ^= 1) {
      stage(strip, span, first + kStagedPositions, staged[half ^ 1]);
      save_at(first);
      wait_for_copies<1>();
      __syncthreads();
      for (int position = first; position < min(end, first + kStagedPositions); ++position) {
        const Staged& own = staged[half][position - first];
        float k[kThreadRows];
        strip.load_rows(own.k, k);
        const float2 correction =
            position < span.start ? own.values[strip.pair] : compute(strip, span, position, own, k);
        strip.apply(k, correction, own.scalars.at[0]);
      }
      __syncthreads();
    }
    save_at(end);
  }
  wait_for_inputs();  // also with no work, so that this launch ends after the one before it
}
static_assert(kStagedPositions == kPageTokens, "saves fall between two batches of positions");

// The gated norm, a warp to a head; and the last rows of a span become its slot's recent ones.
__global__ void __launch_bounds__(kThreads) finish_kernel(Recurrence op) {
  let_next_kernel_start();
  const Widths widths(op);
  const int row = blockIdx.x, thread = blockIdx.y * kThreads + threadIdx.x;
  const int index = op.row_spans[row];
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
  if (index < 0) return;
  const StateSpan span = op.spans[index];
  if (row + kRecentRows < span.first_row + span.length) return;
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

void recur(const Recurrence& op, int rows, cudaStream_t stream) {
  const dim3 units(rows, ceil_div(op.key_heads + op.value_heads, kWarps));
  const dim3 strips(op.value_heads * kStrips,
                    op.most_spans < kSpansAtOnce ? op.most_spans : kSpansAtOnce);
  launch<prepare_kernel>({units, kThreads}, stream, op);
  launch<scan_kernel>({strips, kThreads}, stream, op);
  launch<finish_kernel>({dim3(rows, ceil_div(op.value_heads, kWarps)), kThreads}, stream, op);
}

void sigmoid_gate(const bf16* x, const bf16* gates, int gates_width, bool per_row, bf16* out,
                  int rows, int width, cudaStream_t stream) {
  launch<sigmoid_gate_kernel>({dim3(rows, ceil_div(width / 8, kThreads)), kThreads}, stream, x,
                              gates, gates_width, per_row, out, width);
}

}  // namespace pelton
