// What the torch binding calls. Torch's headers stay out of the .cu files, which keeps the build
// short. Launchers throw std::runtime_error.
#pragma once

#include <cuda_bf16.h>
#include <cuda_runtime_api.h>

#include <cstdint>

namespace pelton {

using bf16 = __nv_bfloat16;
enum class fp8 : uint8_t {};

constexpr int kPageTokens = 16;

// One layer's pool: [pages, heads, 2, kPageTokens, head_size], keys before values.
struct KvCache {
  void* data;
  int heads;
  int head_size;
  bool is_fp8;  // else bf16
};

// Row-major: bf16, or FP8 with a power of two per row.
struct Matrix {
  const void* data;
  const bf16* scales;  // null for bf16
  int rows;
  int columns;
};

struct Norm {
  const bf16* weight;  // null: no norm
  float eps, gain;
};

// Where a q, k, v projection goes.
struct Heads {
  bf16* q;  // [rows, query_heads, head_size]
  int query_heads;
  KvCache kv;
  uint32_t per_head_size;                 // 2^32 / head_size, rounded up
  const bf16* bias;                       // or null
  const float2 *query_turns, *key_turns;  // [positions, head_size / 2] cosine and sine
  const int* positions;
  const int* cache_rows;
};

struct BlockTables {
  int* pages;
  int width;
};

// elementwise.cu

struct StepStart {
  const int* tokens;
  const int* last_tokens;
  const int* positions;
  const int* slots;
  const int* cache_rows;
  BlockTables tables;
  Matrix embedding;
  float scale;
  bf16* out;
};

void begin_step(const StepStart& step, int rows, cudaStream_t stream);
void add_rms_norm(bf16* residual, const bf16* pending, Norm norm, bf16* out, int rows, int width,
                  cudaStream_t stream);
void silu_mul(const bf16* gate_up, bf16* out, int64_t outputs, cudaStream_t stream);
void rope_and_cache(const bf16* qkv, const Heads& heads, Norm query_norm, Norm key_norm, int rows,
                    cudaStream_t stream);

// widen.cu

void widen(const Matrix& matrix, bf16* out, cudaStream_t stream);

// stream_projection.cu and tile_projection.cu

struct Projection {
  Matrix x;       // [tokens, inputs]
  Matrix weight;  // [outputs, inputs]
};

struct TilePlan {
  int blocks;
  int tile_tokens;   // up to 128
  int tile_outputs;  // 16, 32, 64, 128 or 256
  int cluster;       // blocks that share their loads
  int stage_panels;  // 64-input panels in one stage of the ring
  int stages;
  int stages_in_flight;  // of weights, asked for and not yet arrived
  int shared_bytes;
  int fp8_stages;  // of the ring that FP8 weights arrive in; else 0
};

struct Output {
  enum Kind { kStore, kAdd, kGate, kHeads } kind;
  bf16* data;
  Heads heads;  // for kHeads
};

void stream_projection(const Projection& projection, const Output& output, cudaStream_t stream);
void tile_projection(const Projection& projection, Norm norm, const Output& output,
                     const TilePlan& plan, cudaStream_t stream);
bool has_tile_projection();

// decode_attention.cu and prompt_attention.cu

constexpr int kTileKeys = 64;
constexpr int kStrands = 4;
constexpr int kSegmentKeys = 2048;
constexpr int kMaxGroup = 16;  // query heads per KV head

struct Attention {
  const bf16* q;  // [rows, kv.heads * group, head_size]
  bf16* out;      // the same
  KvCache kv;
  BlockTables tables;
  int group;
};

// One row against one segment of its keys.
struct DecodeItem {
  int row;
  int slot;
  int position;
  int segment;
  int first_partial;  // where the row's segments meet in the workspace, if it has several
  int span_start;     // keys before it may be read before the previous kernel ends
};

// One block of a span's (token, query head of the group) pairs.
struct PromptItem {
  int first_row;  // of the span
  int slot;
  int start;
  int length;
  int first_pair;
};

// A step's items follow this, kind by kind. Offsets are in words, from its start.
struct AttentionWork {
  int decode_items;
  int prompt_items, prompt_offset;
};

void decode_attention(const Attention& attention, const AttentionWork* work, int expected_items,
                      float* partials, int* arrivals, cudaStream_t stream);
void prompt_attention(const Attention& attention, const AttentionWork* work, int most_items,
                      cudaStream_t stream);
int prompt_item_pairs(int head_size);

// fetch_masks.cu

struct WantedMask {
  int row;  // of the board
  uint32_t stamp_low, stamp_high;
};

// Host memory, which must be pinned.
struct MaskBoard {
  const uint64_t* stamps;
  const int* masks;
  int words;  // of a mask; a multiple of 4
};

void pin(void* memory, size_t bytes);
void unpin(void* memory);
void fetch_masks(MaskBoard board, const WantedMask* wanted, int rows, int patience_ns, int* allowed,
                 bool* late, cudaStream_t stream);

// sample.cu and log_probabilities.cu

constexpr int kSampleSlice = 4096;

struct Logits {
  const void* data;
  bool is_float;  // else bf16
  int rows;
  int vocab_size;
  int64_t stride;      // a multiple of 8
  const int* allowed;  // a bit per token, or null
  int64_t allowed_stride;
};

struct SamplingRow {
  uint32_t seed_low, seed_high;
  float temperature, top_p, min_p;
  int top_k, position, slot;
};

// `workspace` has 16 bytes for each slice of each row.
void sample(const Logits& logits, const SamplingRow* settings, void* workspace, int* last_tokens,
            int* out, cudaStream_t stream);
void log_probabilities(const Logits& logits, const int* chosen, float* chosen_values, int count,
                       int* top_ids, float* top_values, cudaStream_t stream);

}  // namespace pelton
