// The ops that squash values one by one, other than SiLU.
// activate:   out = the activation of each gate and the up value that follows it.
// gate_ple: out = the activation of gate, with rms_norm(projected) + looked_up as its up values.
// cap_logits: logits = cap * tanh(logits / cap), in place.
// Layout: bf16, 16-byte aligned, widths a multiple of 8.
// Sum:    gate_ple's squares by lane, then a fixed tree. A row's bits never depend on its batch.
// Bound:  memory bandwidth; launch latency at few rows.
#include "common/row_values.cuh"

namespace pelton {
namespace {

constexpr int kThreads = 256;

// A thread takes 8 values of the result.
__device__ int64_t first_value() { return (int64_t(blockIdx.x) * kThreads + threadIdx.x) * 8; }

Grid grid_of(int64_t values) { return {dim3((values / 8 + kThreads - 1) / kThreads), kThreads}; }

__global__ void activate_kernel(const bf16* gate_up, const Activation activation, bf16* out,
                                int64_t outputs) {
  let_next_kernel_start();
  wait_for_inputs();
  const int64_t first = first_value();
  if (first >= outputs) return;
  const Pack halves[] = {load_pack(gate_up + 2 * first), load_pack(gate_up + 2 * first + 8)};
  Values values;
#pragma unroll
  for (int i = 0; i < 8; ++i) values.at[i] = activated(halves[i / 4].pairs[i % 4], activation);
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

void activate(const bf16* gate_up, Activation activation, bf16* out, int64_t outputs,
              cudaStream_t stream) {
  launch<activate_kernel>(grid_of(outputs), stream, gate_up, activation, out, outputs);
}

void gate_ple(const bf16* gate, const PerLayerEmbedding& input, Activation activation, bf16* out,
              int rows, int width, cudaStream_t stream) {
  launch<gate_ple_kernel>({dim3(rows), 32}, stream, gate, input, activation, out, width);
}

void cap_logits(bf16* logits, float cap, int64_t count, cudaStream_t stream) {
  launch<cap_logits_kernel>(grid_of(count), stream, logits, cap, count);
}

}  // namespace pelton
