// What the binding hands to the kernels. A kernel takes its row count apart from its arguments, so
// that a graph can run on any number of rows.
#pragma once

#include <optional>
#include <tuple>

#include "../shared.h"
#include "common/pool.h"

namespace pelton {

constexpr int kPanel = 32;  // packed weights are padded to multiples of this, both ways

enum class Type { float32, bfloat16, int8 };

struct Matrix {
  void* data = nullptr;  // null for an argument that was left out
  Type type = Type::float32;
  int64_t stride = 0;
  int columns = 0;
};

// Those of weights.py that have groups.
enum class Format { int4, int8, fp8, mxfp4, nvfp4 };

struct Grouping {
  int size = 0;  // 0 for weights that have no groups
  Format format = {};
  const void* scales = nullptr;    // [panels][groups][kPanel]
  const uint8_t* zeros = nullptr;  // the same, or null
  const int32_t* order = nullptr;  // [experts][inputs], or null
};

// Panels of kPanel outputs, each [inputs][kPanel]. In bf16, and in groups unless they are FP8, a
// 32-bit word holds neighbouring inputs: [words][kPanel].
struct Weights {
  const char* data;
  Type type;
  int outputs, inputs;
  int64_t panel_bytes;
  const float *scales, *bias;  // per output, or null
  Grouping groups = {};
};

// [pages][heads][2][kPageTokens * head_size]. Values lie token by token. Keys lie like a panel of
// weights, with the page's tokens as its outputs.
struct Cache {
  void* data;
  int heads, head_size;
};

struct Batch {
  const int32_t *positions, *slots, *cache_rows;
  int32_t* block_tables;
  int64_t table_stride;
};

struct Norm {
  Matrix weight;
  float eps, gain;
};

struct BeginStep {
  const int32_t *tokens, *pending;
  Weights table;
  float scale;
  Batch batch;
  Matrix out;
};

struct Linear {
  Matrix x;
  Weights weights;
  bool gated;
  Matrix out;
  Activation activation = {};
  Pointwise function = {};
};

// `LoraWeights` and `RowAdapters` in lora.py have the layouts. The factors are of x's type.
struct AddLora {
  Matrix product, x;
  const void *down, *up;
  int parts, max_rank;
  const int8_t* part_of;
  const int32_t *ranks, *slots, *lora_slots;
  float* reduced;  // [rows][parts][max_rank]
};

struct ActivatePairs {
  Matrix pairs;
  Activation activation;
  Matrix out;
};

struct Moe {
  Matrix x;
  Weights router, gate_up, down;
  int count, chosen;
  bool renormalizes;
  Matrix extra;
  Matrix logits;
  Matrix gated, results;  // a row for each choice; `results` has every panel that an expert touches
  Matrix out;
  std::optional<Activation> gate;
  Pointwise function;  // if there is no gate
  Matrix routed, gains, score_bias;
};

struct AddRmsNorm {
  Matrix values, pending;
  Norm post_norm;
  Matrix scale;
  Norm norm;
  Matrix out;
};

struct GatePle {
  Matrix gate, projected, looked_up;
  Norm norm;
  Activation activation;
  Matrix out;
};

struct CopyRows {
  Matrix source, out;
  float scale;
};

struct CapLogits {
  Matrix logits;
  float cap;
};

struct RopeAndCache {
  Matrix qkv, bias;
  Norm query_norm, key_norm, value_norm;
  const float *query_cos_sin, *key_cos_sin;
  Cache cache;
  Batch batch;
  Matrix q;
};

struct Attention {
  Matrix q;
  Cache cache;
  Batch batch;
  const int32_t* last_keys;
  int window;
  Matrix sinks, out;
};

// recurrence.py describes the memory and the work.
struct Recurrence {
  int taps;
  Matrix x;  // a row starts with the convolution's inputs
  const float* filters;
  float* matrices;
  Matrix history, recent_inputs, recent_updates;
  const StateSpan* spans;
  int most_spans;
  const StateSave* saves;
  const int32_t* row_spans;
  Matrix updates, out;
};

struct GatedDeltaRule : Recurrence {
  int key_heads, value_heads, key_size, value_size;
  Matrix rates;
  const float *decay_logs, *step_bias;
  Norm norm;
};

struct Mamba2 : Recurrence {
  int heads, head_size, groups, state_size;
  const float *filter_bias, *decay_logs, *step_bias, *skips;  // the first may be null
  Norm norm;                                                  // in float32
};

struct SigmoidGate {
  Matrix x, gates;
  bool per_row;
  Matrix out;
};

struct AddLayerNorm {
  Matrix values, pending, weight, bias;
  float eps;
  bool keeps_sum;
  Matrix out;
};

struct RotateHeads {
  Matrix qkv;
  int head_size;
  const float* cos_sin;
  Norm norms[3];
};

struct EncoderAttention {
  Matrix qkv;
  int heads;
  const int32_t* ends;  // of the items; a zero ends the list
  int items;
  float scale;
  Matrix out;
};

struct ApplyPointwise {
  Matrix x;
  Pointwise function;
};

struct MeanRows {
  Matrix x;
  const int32_t *first_rows, *last_rows;
  Matrix out;
};

struct Sample {
  Matrix logits;
  const SamplingRow* settings;
  LogitsProcessors processors;
  int32_t *last_tokens, *out;
};

struct LogProbabilities {
  Matrix logits;
  const int32_t* chosen;
  int count;
  float* chosen_values;
  int32_t* top_ids;
  float* top_values;
};

template <class Arguments>
using Kernel = void (*)(const Arguments&, int rows, Pool&);

template <class... Arguments>
using KernelsFor = std::tuple<Kernel<Arguments>...>;

// A kernel is found by the type of its arguments.
using Kernels = KernelsFor<BeginStep, Linear, AddLora, ActivatePairs, Moe, AddRmsNorm, GatePle,
                           CapLogits, RopeAndCache, Attention, Sample, LogProbabilities,
                           GatedDeltaRule, Mamba2, SigmoidGate, CopyRows, AddLayerNorm, RotateHeads,
                           EncoderAttention, ApplyPointwise, MeanRows>;

extern const Kernels kPortable, kAvx2, kAvx512, kAvx512Bf16;

}  // namespace pelton
