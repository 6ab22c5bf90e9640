// What the torch binding calls. Torch's headers stay out of the .cu files, which keeps the build
// short. Launchers throw std::runtime_error.
#pragma once

#include <cuda_bf16.h>
#include <cuda_runtime_api.h>

#include <cstdint>
#include <stdexcept>

#include "../shared.h"

namespace pelton {

using bf16 = __nv_bfloat16;
enum class fp8 : uint8_t {};

inline void require(bool holds, const char* problem) {
  if (!holds) throw std::runtime_error(problem);
}

// Every launch goes to it. The binding defines it.
cudaStream_t current_stream();

// A launcher's parameter that may be left out.
template <class T>
struct OrNull {
  T* data;
};

// One layer's pool: [pages, heads, 2, kPageTokens, head_size], keys before values.
struct KvCache {
  void* data;
  int heads;
  int head_size;
  bool is_fp8;  // else bf16
  int pages;
};

// Row-major bf16.
struct Matrix {
  bf16* data;
  int rows, columns;
};

enum class Coding { kInt4, kInt8, kFp8, kMxfp4, kNvfp4 };

// See quant_layout.cuh.
struct QuantMatrix {
  const void* pieces;
  const char* records;
  int rows, columns;
  int groups, record_bytes;  // of a strip
  Coding coding;
  int group;                // its columns
  const float* row_scales;  // of NVFP4, which multiply the sums
};

// An RMSNorm with bf16 or float32 weights; with neither, no norm. A GEMM can fuse only bf16 ones.
struct Norm {
  const bf16* weight;
  float eps, gain;
  const float* float_weight;

  __host__ __device__ bool exists() const { return weight || float_weight; }
};

// Where a q, k, v projection goes.
struct Heads {
  bf16* q;  // [rows, query_heads, head_size]
  int query_heads;
  KvCache kv;
  uint32_t per_head_size;                     // 2^32 / head_size, rounded up
  const bf16* bias;                           // or null
  const float2 *query_cos_sin, *key_cos_sin;  // [positions, head_size / 2]; no keys if null
  const int* positions;
  const int* cache_rows;
  Norm query_norm, key_norm, value_norm;  // over each head, after the bias

  // Whether a GEMM can write these heads itself. Otherwise rope_and_cache does.
  bool fits_epilogue() const {
    const bool has_no_norms = !query_norm.exists() && !key_norm.exists();
    const bool norms_fit = has_no_norms || (query_norm.weight && key_norm.weight);
    return key_cos_sin && norms_fit && !value_norm.exists() && kv.head_size <= 128;
  }
};

struct BlockTables {
  int* pages;
  int width;
};

// elementwise/

struct Batch {
  const int *positions, *slots, *cache_rows;
  BlockTables tables;
};

struct Embedding {
  const bf16* plain;      // or null
  QuantMatrix quantized;  // in FP8, if there is no plain one
};

struct PerLayerEmbedding {
  const bf16 *projected, *looked_up;
  int64_t stride;  // of both
  Norm norm;
};

void begin_step(const int* tokens, const int* pending, const Batch& batch, const Embedding& table,
                float scale, Matrix out);
void add_rms_norm(Matrix residual, OrNull<const bf16> pending, Norm post_norm,
                  OrNull<const float> scale, Norm norm, bf16* out);
void rope_and_cache(Matrix qkv, const Heads& heads);
void apply_pointwise(Matrix x, OrNull<const bf16> bias, Pointwise function);
void activate(Matrix gate_up, Activation activation, bf16* out);
void gate_ple(Matrix gate, const PerLayerEmbedding& input, Activation activation, bf16* out);
void cap_logits(Matrix logits, float cap);

struct LayerNorm {
  const bf16 *weight, *bias;
  float eps;
};

void add_layer_norm(Matrix residual, OrNull<const bf16> pending, LayerNorm norm, bool keeps_sum,
                    bf16* out);
void rotate_heads(Matrix qkv, int heads, const float2* cos_sin, Norm query_norm, Norm key_norm,
                  Norm value_norm);
void mean_rows(Matrix x, const int* first_rows, const int* last_rows, int count, float* out);

// gemm/dense/

// Consecutive rows of x that take the same expert.
struct alignas(8) RowTile {
  int first_row;
  uint16_t rows;  // 0 in the tiles that follow the last
  uint16_t expert;
};

struct Groups {
  const RowTile* tiles;  // null: every row takes the one matrix
  int most_tiles;
  bool settled;        // whether the kernel before has itself waited for the tiles
  const int* sources;  // the row of x that each row of a tile stands for; null: itself
};

struct DenseGemm {
  Matrix x;       // [tokens, inputs]
  Matrix weight;  // [outputs, inputs] for one expert after another
  int outputs;
  Groups groups;
};

struct DensePlan {
  int tile_tokens;   // up to 128
  int tile_outputs;  // 16, 32, 64, 128 or 256
  int cluster;       // 1 or 2 blocks, with tokens of their own and the same weights
  int stage_panels;  // 64-input panels in one stage of the pipeline
  int stages;
  int stages_in_flight;  // of weights, asked for and not yet arrived
  int shared_bytes;
};

struct AttentionWork;

// See kv_prefetch.cuh.
struct KvPrefetch {
  const AttentionWork* work;
  BlockTables tables;
  int pages;  // for each block
};

struct Output {
  enum Kind { kStore, kAdd, kGate, kActivate, kHeads, kPointwise } kind;
  bf16* data;
  Heads heads;            // for kHeads
  Activation activation;  // for kActivate, as is the bias
  const bf16* bias;       // for each row of the weights, or null
  // The next kernel starts only once x is written, and so may read x without waiting for this one.
  bool shares_x;
  KvPrefetch kv_prefetch;  // for kHeads
  Pointwise function;      // for kPointwise, with the bias. Only dense_gemm_sm90 has that epilogue
};

void dense_gemm_sm80(const DenseGemm& gemm, const Output& output);
void dense_gemm_sm90(const DenseGemm& gemm, Norm norm, const Output& output, const DensePlan& plan);
bool has_sm90_kernels();

// gemm/quant/

struct QuantSm80Plan {
  int most_rows;    // of x, or of one tile in a list
  int tile_tokens;  // 8, 16, 32 or 64
  int warps;        // that multiply
  int shared_bytes;
};

void quant_gemm_sm80(const Matrix& x, const QuantMatrix& weight, int experts, const Groups& groups,
                     const Output& output, const QuantSm80Plan& plan);
void gather_inputs(const Matrix& x, OrNull<const int> order, const Groups& groups, int most_rows,
                   Matrix out);
void dequantize(const QuantMatrix& matrix, bf16* out);

struct QuantizedRows {
  uint8_t* bytes;
  float* scales;  // with room for a multiple of 4 rows
  int columns;
};

struct Region {
  const char* data;
  int64_t bytes;
};

struct QuantGemm {
  Matrix x;               // if it is rounded, each two of its bytes count as a column
  const float* x_scales;  // null unless it is
  Norm norm;
  bool rounds;  // whether x is rounded to FP8, for the FP8 tensor cores
  QuantMatrix weight;
  int outputs;  // of one expert
  Groups groups;
  Region next_weights;  // that the GEMM after this one reads, if they are known
};

struct QuantPlan {
  int tile_tokens;   // up to 256; a multiple of 8 if there are several tiles of x
  int tile_outputs;  // 64 or 128; make_job says when it may be another multiple of 16
  int residents;     // blocks on each multiprocessor
  int stage_bytes;   // about
  int shared_bytes;
  int flight_bytes;  // of weights, asked for and not yet arrived
  int splits;        // of the K loop: 1, or 2 for 4-bit weights. Only this changes a bit
  int cluster;       // 1, or 2 blocks that take a split each, for up to 128 tokens
  int ahead_bytes;   // of the next weights, to bring into L2
  int ahead_rate;    // in bytes a cycle, for the whole card
};

void quantize_rows(const Matrix& x, Norm norm, const QuantizedRows& out);
void quant_gemm_sm90(const QuantGemm& gemm, const Output& output, const QuantPlan& plan);

// moe/

constexpr int kMaxExperts = 512;
constexpr int kNoExpert = -1;  // of a row that only pads its step

struct Router {
  const bf16* logits;
  int stride;
  int count;
  bool renormalizes;
  const float* score_bias;  // null: a softmax
  const int* slots;
  int padding_slot;
  int* tallies;  // kMaxExperts + 1 zeros, which a launch leaves as zeros
};

struct Choice {
  int expert;
  int rank;  // among the rows that take it
  float weight;
};

struct Routing {
  Choice* choices;  // [rows, chosen] in order of expert
  int rows, chosen;
  int* starts;  // each expert's first pair
};

struct TileList {
  RowTile* tiles;
  int most_tiles;
  int tile_rows;  // at most
};

// Of each expert's result. Either may be null.
struct Adjustments {
  const bf16* bias;    // [experts, width]
  const float* gains;  // [experts]
};

void route_rows(const Router& router, const Routing& routing, const TileList& list);
void place_rows(const Routing& routing, int* sources);
void combine_rows(const Routing& routing, const bf16* y, Adjustments adjustments,
                  OrNull<const bf16> extra, bool adds, Matrix out);

// attention/

constexpr int kTileKeys = 64;
constexpr int kSubsplits = 4;
constexpr int kSplitKeys = 2048;
constexpr int kMaxGroup = 16;  // query heads per KV head
constexpr int kNoWindow = INT32_MAX;

struct Attention {
  const bf16* q;  // [rows, kv.heads * group, head_size]
  bf16* out;      // the same
  KvCache kv;
  BlockTables tables;
  int group;
  int window;          // the keys that a row sees: at least a page of them
  const float* sinks;  // one for each query head, or null
};

// One row against one split of its keys.
struct DecodeItem {
  int row;
  int slot;
  int position;
  int split;
  int first_partial;  // where the row's splits meet in the workspace
  int span_start;     // keys before it may be read before the previous kernel ends
  int shared_tiles;   // that cascade_attention has been through
};

// One block of a span's (token, query head of the group) pairs.
struct PrefillItem {
  int first_row;  // of the span
  int slot;
  int start;
  int length;
  int common_key;  // for an image's rows, which all see the keys up to it; otherwise 0
  int first_pair;
};

// A row that shares its first keys with others.
struct Sharer {
  int row;
  int first_partial;
  int splits;
};

// One block of the (sharer, query head) pairs of a prefix, against some subsplits of one split.
struct CascadeItem {
  int first_sharer;
  int slot;  // of any of them
  int first_pair, end_pair;
  int first_tile, stop_tile;  // the first of its own subsplits, and of the next item's
  int shared_tiles;
};

// A step's items follow this, kind by kind. Offsets are in words, from its start.
struct AttentionWork {
  int decode_items;
  int prefill_items, prefill_offset;
  int cascade_items, cascade_offset, sharer_offset;
};

void decode_attention(const Attention& attention, const AttentionWork* work, int expected_items,
                      bool is_crowded, float* partials, int* arrivals);
void prefill_attention(const Attention& attention, const AttentionWork* work, int most_items);
void cascade_attention(const Attention& attention, const AttentionWork* work, float* partials);

struct ItemLimits {
  int pairs;
  int units_at_once;  // a unit is an item for one KV head, or for one slice of it
  int head_units;
};

ItemLimits prefill_limits(const KvCache& kv);
ItemLimits cascade_limits(const KvCache& kv);

// One block of the rows of a text or an image.
struct EncoderItem {
  int first_row, length;  // of the whole
  int first_query;
};

struct EncoderAttention {
  Matrix qkv;  // [rows, 3 * heads * head_size]
  int heads, head_size;
  const int* plan;  // a count, then so many EncoderItems
  int most_items;
  float scale;
  bf16* out;
};

void encoder_attention(const EncoderAttention& op);
int64_t encoder_block_rows(int head_size);

// ssm/

// recurrence.py describes the memory and the work.
struct Recurrence {
  const bf16* x;  // a row starts with the convolution's inputs
  int x_width, channels;
  const float* filters;
  float* matrices;
  bf16 *history, *recent_inputs;
  const StateSpan* spans;
  int most_spans;
  const StateSave* saves;
  const int* row_spans;
  bf16* out;
};

struct DeltaNet : Recurrence {
  int key_heads, value_heads;
  const bf16* rates;
  int rates_width;
  const float *decay_logs, *step_bias, *norm_weight;
  float norm_eps;
  float *recent_updates, *updates;  // the second is a workspace
};

struct Mamba2 : Recurrence {
  int values, head_size, groups, state_size, update_width;
  const float *filter_bias, *decay_logs, *step_bias, *skips;  // the first may be null
  Norm norm;
  bf16 *recent_updates, *updates;  // the second is a workspace
};

void gated_delta_rule(const DeltaNet& op, int rows);
void mamba2(const Mamba2& op, int rows);
void sigmoid_gate(Matrix x, Matrix gates, bool per_row, bf16* out);

// gemm/lora.cu. `LoraWeights` and `RowAdapters` in lora.py have the layouts.

struct LoraWeights {
  bf16* product;  // [rows, outputs]
  const bf16 *x, *down, *up;
  const int8_t* part_of;
  const int *ranks, *slots, *lora_slots;
  bf16* reduced;  // [rows, parts, max_rank], for its own use
  int rows, inputs, outputs, lora_slot_count, parts, max_rank;
};

// The kernel before it must be the GEMM, with `shares_x`, or follow that.
void add_lora(const LoraWeights& op);

// sampling/

constexpr int kSampleSlice = 4096, kSampleChunk = 256;

struct Logits {
  const void* data;
  bool is_float;  // else bf16
  int rows;
  int vocab_size;
  int64_t stride;      // a multiple of 8
  const int* allowed;  // a bit per token, or null
  int64_t allowed_stride;
};

struct Sampling {
  Logits logits;
  const SamplingRow* settings;
  LogitsProcessors processors;  // the stamps and masks are in pinned host memory
  int *last_tokens, *out;
  // Workspaces, for each row.
  void* slices;        // 16 bytes for each kSampleSlice tokens
  float* chunk_peaks;  // one for each kSampleChunk tokens
  float* adjusted;     // logits.stride of them
  int* allowed;        // a mask
};

void pin(void* memory, size_t bytes);
void unpin(void* memory);
void sample(Sampling op);
void log_probabilities(const Logits& logits, const int* chosen, float* chosen_values, int count,
                       int* top_ids, float* top_values);

}  // namespace pelton
