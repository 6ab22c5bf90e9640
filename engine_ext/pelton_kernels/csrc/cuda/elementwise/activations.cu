// The passes that change each value by itself.
// pointwise:  x = function(x + bias), in place.
// activate:   out = the activation of each gate and the up value that follows it.
// gate_ple:   out = the activation of gate, with rms_norm(projected) + looked_up as its up values.
// cap_logits: logits = cap * tanh(logits / cap), in place.
// Shapes: contiguous bf16 rows, a multiple of 8 wide.
// Sum:    gate_ple's squares by lane, then a fixed tree.
// Bound:  memory bandwidth; launch latency at few rows.
#include "common/pointwise.cuh"
#include "common/row_values.cuh"

namespace pelton {
namespace {

constexpr int kThreads = 256;

// A thread takes 8 values of the result.
__device__ int64_t first_value() { return (int64_t(blockIdx.x) * kThreads + threadIdx.x) * 8; }

Grid grid_of(int64_t values) { return {dim3((values / 8 + kThreads - 1) / kThreads), kThreads}; }

// Unlike torch's own kernel, it lets the next GEMM start loading its weights.
template <class Function>
__global__ void pointwise_kernel(const Matrix x, const bf16* bias, const Function function) {
  let_next_kernel_start();
  const int column = (blockIdx.y * kThreads + threadIdx.x) * 8;
  const Pack added = bias ? load_pack(bias + min(column, x.columns - 8)) : Pack{};
  wait_for_inputs();
  if (column >= x.columns) return;
  bf16* const target = x.data + int64_t(blockIdx.x) * x.columns + column;
  store(target, pointwise(load_pack(target), added, function));
}

template <bool kIsSilu>
__global__ void activate_kernel(const bf16* gate_up, const Activation activation, bf16* out,
                                int64_t outputs) {
  let_next_kernel_start();
  wait_for_inputs();
  const int64_t first = first_value();
  if (first >= outputs) return;
  const Pack halves[] = {load_pack(gate_up + 2 * first), load_pack(gate_up + 2 * first + 8)};
  Values values;
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    const uint32_t pair = halves[i / 4].pairs[i % 4];
    values.at[i] = kIsSilu ? gated(pair) : activated(pair, activation);
  }
  store(out + first, values.rounded());
}

// One warp per row.
__global__ void gate_ple_kernel(const bf16* gate, const PerLayerEmbedding input,
                                const Activation activation, bf16* out, int width) {
  let_next_kernel_start();
  wait_for_inputs();
  const int64_t row = int64_t(blockIdx.x) * width, input_row = blockIdx.x * input.stride;
  float squares = 0;
  for (int column = threadIdx.x * 8; column < width; column += kChunkColumns) {
    squares = load_values(input.projected + input_row + column).squares(squares);
  }
  const float scale = inverse_rms(sum_lanes(squares), width, input.norm);
  for (int column = threadIdx.x * 8; column < width; column += kChunkColumns) {
    const Values projected = load_values(input.projected + input_row + column);
    const Values up = projected * scale * load_weights(input.norm, column) +
                      load_values(input.looked_up + input_row + column);
    Values values = load_values(gate + row + column);
#pragma unroll
    for (int i = 0; i < 8; ++i) values.at[i] = activated(values.at[i], up.at[i], activation);
    store(out + row + column, values.rounded());
  }
}

__global__ void cap_logits_kernel(bf16* logits, float cap, int64_t count) {
  let_next_kernel_start();
  wait_for_inputs();
  const int64_t first = first_value();
  if (first >= count) return;
  Values values = load_values(logits + first) * __fdividef(1.0f, cap);
#pragma unroll
  for (float& value : values.at) value = tanhf(value);
  store(logits + first, (values * cap).rounded());
}

}  // namespace

void apply_pointwise(Matrix x, OrNull<const bf16> bias, Pointwise function) {
  require(x.columns % 8 == 0, "pointwise: no kernel takes this width");
  const dim3 blocks(x.rows, ceil_div(x.columns / 8, kThreads));
  with_function(function, [&](auto chosen) {
    launch<pointwise_kernel<decltype(chosen)>>({blocks, kThreads}, x, bias.data, chosen);
  });
}

void activate(Matrix gate_up, Activation activation, bf16* out) {
  const auto [slope, cubic, limit, up_shift] = activation;
  const int64_t outputs = int64_t(gate_up.rows) * gate_up.columns / 2;
  if (slope == 1 && cubic == 0 && limit == INFINITY && up_shift == 0) {
    launch<activate_kernel<true>>(grid_of(outputs), gate_up.data, activation, out, outputs);
  } else {
    launch<activate_kernel<false>>(grid_of(outputs), gate_up.data, activation, out, outputs);
  }
}

void gate_ple(Matrix gate, const PerLayerEmbedding& input, Activation activation, bf16* out) {
  launch<gate_ple_kernel>({dim3(gate.rows), 32}, gate.data, input, activation, out, gate.columns);
}

void cap_logits(Matrix logits, float cap) {
  const int64_t count = int64_t(logits.rows) * logits.columns;
  launch<cap_logits_kernel>(grid_of(count), logits.data, cap, count);
}

}  // namespace pelton
