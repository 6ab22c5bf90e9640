// Registers the launchers as torch.ops.pelton_cuda. The Python side allocates their outputs.
// Each `kFrom` says what Python passes for a struct, as bind.h explains.
#include "tensors.h"

namespace pelton {

using std::optional, std::tuple;

cudaStream_t current_stream() {
  int device;
  require(cudaGetDevice(&device) == cudaSuccess, "there is no current GPU");
  void* stream;
  TORCH_ERROR_CODE_CHECK(aoti_torch_get_current_cuda_stream(device, &stream));
  return static_cast<cudaStream_t>(stream);
}

template <>
constexpr auto kFrom<Matrix> = +[](Array values) {
  const int columns = values.size(-1);
  return Matrix{values, int(values.count() / columns), columns};
};

template <>
constexpr auto kFrom<Norm> = +[](optional<tuple<Array, float, float>> norm) -> Norm {
  if (!norm) return {};
  const auto [weight, eps, gain] = *norm;
  if (weight.holds<float>()) return {nullptr, eps, gain, weight};
  return {weight, eps, gain};
};

template <>
constexpr auto kFrom<LayerNorm> = from_fields<LayerNorm, bf16*, bf16*, float>;

template <>
constexpr auto kFrom<BlockTables> = +[](Array pages) { return BlockTables{pages, pages.size(1)}; };

template <>
constexpr auto kFrom<Batch> = from_fields<Batch, int*, int*, int*, BlockTables>;

template <>
constexpr auto kFrom<KvCache> = +[](Array kv) {
  const int head = kv.size(4);
  require(kv.size(3) == kPageTokens &&
              (head == 64 || head == 96 || head == 128 || head == 256 || head == 512),
          "no kernel takes a KV cache of this shape");
  void* pool = kv.holds<fp8>() ? static_cast<void*>(kv.as<fp8>()) : kv.as<bf16>();
  return KvCache{pool, kv.size(1), head, kv.holds<fp8>(), kv.size(0)};
};

// `Heads` in types.py.
using HeadsFields = tuple<float2*, MaybeArray, MaybeArray, Norm, Norm, Norm>;

template <>
constexpr auto kFrom<Heads> =
    +[](Array q, KvCache kv, HeadsFields heads, int* positions, int* cache_rows) {
      const auto [query_cos_sin, key_cos_sin, bias, query_norm, key_norm, value_norm] = heads;
      return Heads{q,          q.size(1),     kv,          UINT32_MAX / kv.head_size + 1,
                   bias,       query_cos_sin, key_cos_sin, positions,
                   cache_rows, query_norm,    key_norm,    value_norm};
    };

template <>
constexpr auto kFrom<PerLayerEmbedding> = +[](Array projected, Array looked_up, Norm norm) {
  require(projected.row_stride() == looked_up.row_stride(), "gate_ple: the strides differ");
  return PerLayerEmbedding{projected.strided<bf16>(), looked_up.strided<bf16>(),
                           projected.row_stride(), norm};
};

template <>
constexpr auto kFrom<QuantMatrix> =
    +[](Array pieces, Array records, int format, int group, MaybeArray row_scales) {
      const Coding coding = Coding(format);
      const int per_byte = coding == Coding::kInt8 || coding == Coding::kFp8 ? 1 : 2;
      require(row_scales.exists() == (coding == Coding::kNvfp4), "only NVFP4 has row scales");
      return QuantMatrix{pieces.as<uint8_t>(),
                         records,
                         pieces.size(0),
                         per_byte * pieces.size(1),
                         records.size(1),
                         records.size(2),
                         coding,
                         group,
                         row_scales};
    };

template <>
constexpr auto kFrom<Region> =
    +[](MaybeArray bytes) { return Region{bytes, bytes.exists() ? bytes.count() : 0}; };

template <>
constexpr auto kFrom<Embedding> = +[](MaybeArray plain, optional<QuantMatrix> quantized) {
  require(plain.exists() || quantized.value().coding == Coding::kFp8,
          "an embedding is bf16 or FP8");
  return Embedding{plain, quantized.value_or(QuantMatrix{})};
};

template <>
constexpr auto kFrom<Groups> = +[](optional<tuple<Array, bool, MaybeArray>> groups) -> Groups {
  if (!groups) return {};
  const auto [tiles, settled, sources] = *groups;
  return {tiles, tiles.size(0), settled, sources};
};

template <>
constexpr auto kFrom<DenseGemm> = +[](Matrix x, Matrix weight, int experts, Groups groups) {
  require(x.columns == weight.columns, "x does not fit the weights");
  return DenseGemm{x, weight, weight.rows / experts, groups};
};

template <>
constexpr auto kFrom<QuantGemm> = +[](Matrix x, QuantMatrix weight, int experts, Groups groups,
                                      Norm norm, bool rounds, Region next) {
  require(x.columns == weight.columns, "x does not fit the weights");
  return QuantGemm{x, nullptr, norm, rounds, weight, weight.rows / experts, groups, next};
};

template <>
constexpr auto kFrom<KvPrefetch> = from_fields<KvPrefetch, AttentionWork*, BlockTables, int>;

// `Output` in cuda/gemm/operands.py.
template <>
constexpr auto kFrom<Output> =
    +[](int kind, MaybeArray data, bool shares_x, optional<Activation> activation, MaybeArray bias,
        optional<tuple<Heads, KvPrefetch>> to_heads, Pointwise function) {
      const auto [heads, prefetch] = to_heads.value_or(tuple<Heads, KvPrefetch>());
      require(kind == Output::kHeads ? heads.fits_epilogue() : data.exists(),
              "no epilogue writes this output");
      return Output{Output::Kind(kind), data,     heads,   activation.value_or(Activation{}), bias,
                    shares_x,           prefetch, function};
    };

template <>
constexpr auto kFrom<DensePlan> = from_fields<DensePlan, int, int, int, int, int, int, int>;

template <>
constexpr auto kFrom<QuantPlan> =
    from_fields<QuantPlan, int, int, int, int, int, int, int, int, int, int>;

template <>
constexpr auto kFrom<QuantSm80Plan> = from_fields<QuantSm80Plan, int, int, int, int>;

template <>
constexpr auto kFrom<Router> =
    +[](Matrix logits, int count, bool renormalizes, MaybeArray score_bias, int* slots,
        int padding_slot, Array tallies) {
      require(tallies.count() > kMaxExperts, "route_rows: too few tallies");
      return Router{logits.data, logits.columns, count,        renormalizes,
                    score_bias,  slots,          padding_slot, tallies};
    };

template <>
constexpr auto kFrom<Routing> = +[](Array choices, int* starts) {
  return Routing{choices, choices.size(0), choices.size(1), starts};
};

template <>
constexpr auto kFrom<TileList> =
    +[](Array tiles, int tile_rows) { return TileList{tiles, tiles.size(0), tile_rows}; };

template <>
constexpr auto kFrom<Adjustments> = from_fields<Adjustments, MaybeArray, MaybeArray>;

template <>
constexpr auto kFrom<LoraWeights> = +[](Matrix product, Matrix x, Array down, Array up,
                                        int8_t* parts, int* ranks, Array slots, int* lora_slots,
                                        bf16* reduced) {
  require(slots.count() == x.rows && down.size(3) == x.columns && up.size(2) == product.columns &&
              x.columns % 32 == 0 && product.columns % 8 == 0 && up.size(1) % 16 == 0,
          "add_lora: the adapters do not fit the GEMM");
  return LoraWeights{product.data, x.data,          down,       up,           parts,
                     ranks,        slots,           lora_slots, reduced,      x.rows,
                     x.columns,    product.columns, up.size(0), down.size(1), up.size(1)};
};

template <>
constexpr auto kFrom<Attention> = +[](Array q, KvCache kv, BlockTables tables, bf16* out,
                                      optional<int> window, MaybeArray sinks) {
  require(!window || *window >= kPageTokens, "a window holds at least a page");
  return Attention{q, out, kv, tables, q.size(1) / kv.heads, window.value_or(kNoWindow), sinks};
};

template <>
constexpr auto kFrom<EncoderAttention> = +[](Array qkv, Array plan, float scale, bf16* out) {
  require(qkv.size(1) == 3 && scale > 0,
          "encoder_attention: it takes q, k, v and a positive scale");
  const int heads = qkv.size(2), head_size = qkv.size(3);
  const int most_items = std::max<int>(1, plan.count() * sizeof(int) / sizeof(EncoderItem));
  const Matrix rows = {qkv, qkv.size(0), 3 * heads * head_size};
  return EncoderAttention{rows, heads, head_size, plan, most_items, scale, out};
};

// `States` and `StateWork` in recurrence.py.
using StatesFields = tuple<Array, bf16*, Array, Array>;
using WorkFields = tuple<Array, StateSave*, int*>;

static Recurrence recurrence(Matrix x, Array filters, StatesFields states, WorkFields work,
                             bf16* out) {
  const auto [matrices, history, recent_inputs, recent_updates] = states;
  const auto [spans, saves, row_spans] = work;
  require(filters.size(2) == 4 && recent_inputs.size(1) == kRecentRows &&
              recent_inputs.size(2) == filters.size(0),
          "no kernel takes this convolution");
  return {x.data,        x.columns, filters.size(0), filters, matrices,  history,
          recent_inputs, spans,     spans.size(0),   saves,   row_spans, out};
}

// A rule is passed less its sizes.
template <>
constexpr auto kFrom<DeltaNet> =
    +[](Matrix x, Matrix rates, tuple<Array, float*, float*, Norm> rule, StatesFields states,
        WorkFields work, float* updates, bf16* out) {
      const auto [filters, decay_logs, step_bias, norm] = rule;
      const Array matrices = std::get<0>(states);
      require(matrices.size(2) == 128 && matrices.size(3) == 128 && rates.columns % 2 == 0 &&
                  norm.float_weight,
              "gated_delta_rule: no kernel takes these sizes");
      const int value_heads = matrices.size(1), key_heads = (x.columns / 128 - 2 * value_heads) / 2;
      const Recurrence common = recurrence(x, filters, states, work, out);
      return DeltaNet{common,        key_heads,           value_heads, rates.data,
                      rates.columns, decay_logs,          step_bias,   norm.float_weight,
                      norm.eps,      std::get<3>(states), updates};
    };

template <>
constexpr auto kFrom<Mamba2> =
    +[](Matrix x, tuple<Array, MaybeArray, float*, float*, float*, Norm> rule, StatesFields states,
        WorkFields work, Matrix updates, Matrix out) {
      const auto [filters, filter_bias, decay_logs, step_bias, skips, norm] = rule;
      const Array matrices = std::get<0>(states);
      const Recurrence common = recurrence(x, filters, states, work, out.data);
      const int state_size = matrices.size(2),
                groups = (common.channels - out.columns) / (2 * state_size);
      return Mamba2{
          common,      out.columns, matrices.size(3), groups, state_size, updates.columns,
          filter_bias, decay_logs,  step_bias,        skips,  norm,       std::get<3>(states),
          updates.data};
    };

template <>
constexpr auto kFrom<Logits> = +[](Array logits) {
  const bool is_float = logits.holds<float>();
  void* data = is_float ? static_cast<void*>(logits.strided<float>()) : logits.strided<bf16>();
  return Logits{data, is_float, logits.size(0), logits.size(1), logits.row_stride()};
};

template <>
constexpr auto kFrom<LogitsProcessors> =
    +[](Array histories, Array biases, Array stamps, Array masks) {
      require(masks.size(1) % 4 == 0, "a mask is a multiple of 4 words");
      const auto* stamp_pairs = reinterpret_cast<const uint64_t*>(stamps.on_host<int>());
      return LogitsProcessors{histories,         biases,         stamp_pairs,  masks.on_host<int>(),
                              histories.size(1), biases.size(1), masks.size(1)};
    };

namespace {

// For a GEMM in FP8, x is rounded first. The GEMM's own kernel does that for a single row.
void round_and_multiply(QuantGemm gemm, const Output& output, const QuantPlan& plan) {
  if (!gemm.rounds || gemm.x.rows == 1) return quant_gemm_sm90(gemm, output, plan);
  const int rows = gemm.x.rows, columns = (gemm.x.columns + 127) / 128 * 128;
  const Workspace<uint8_t> bytes(int64_t(rows) * columns);
  const Workspace<float> scales(rows + 3);
  quantize_rows(gemm.x, gemm.norm, {bytes.data(), scales.data(), columns});
  gemm.x = {reinterpret_cast<bf16*>(bytes.data()), rows, columns / 2};
  gemm.x_scales = scales.data();
  gemm.norm = {};
  quant_gemm_sm90(gemm, output, plan);
}

void pin_tensor(const Tensor& host) { pin(host.data_ptr(), host.numel() * host.element_size()); }

void unpin_tensor(const Tensor& host) { unpin(host.data_ptr()); }

std::vector<int64_t> item_limits(int head_size) {
  const KvCache kv = {nullptr, 0, head_size, false};  // FP8 has the same pairs
  const ItemLimits prefill = prefill_limits(kv), cascade = cascade_limits(kv);
  return {prefill.pairs, cascade.pairs, cascade.units_at_once, cascade.head_units};
}

void sample_with_workspaces(Logits logits, SamplingRow* settings, int* last_tokens, int* out,
                            optional<LogitsProcessors> processors) {
  const LogitsProcessors state = processors.value_or(LogitsProcessors{});
  require(!processors || state.mask_words * 32 >= logits.vocab_size,
          "a mask is narrower than the logits");
  const int64_t rows = logits.rows;
  const auto pieces = [&](int size) { return rows * ((logits.vocab_size + size - 1) / size); };
  const Workspace<int> slices(4 * pieces(kSampleSlice)), allowed(rows * state.mask_words);
  const Workspace<float> peaks(pieces(kSampleChunk)),
      adjusted(processors ? rows * logits.stride : 0);
  sample({logits, settings, state, last_tokens, out, slices.data(), peaks.data(), adjusted.data(),
          allowed.data()});
}

}  // namespace

STABLE_TORCH_LIBRARY(pelton_cuda, library) {
  define_op<begin_step>(library, "begin_step");
  define_op<add_rms_norm>(library, "add_rms_norm");
  define_op<rope_and_cache>(library, "rope_and_cache");
  define_op<apply_pointwise>(library, "pointwise");
  define_op<activate>(library, "activate");
  define_op<gate_ple>(library, "gate_ple");
  define_op<cap_logits>(library, "cap_logits");
  define_op<add_layer_norm>(library, "add_layer_norm");
  define_op<rotate_heads>(library, "rotate_heads");
  define_op<mean_rows>(library, "mean_rows");

  define_op<dense_gemm_sm80>(library, "dense_gemm_sm80");
  define_op<dense_gemm_sm90>(library, "dense_gemm_sm90");
  define_op<quant_gemm_sm80>(library, "quant_gemm_sm80");
  define_op<round_and_multiply>(library, "quant_gemm_sm90");
  define_op<dequantize>(library, "dequantize");
  define_op<gather_inputs>(library, "gather_inputs");
  define_op<add_lora>(library, "add_lora");
  define_op<has_sm90_kernels>(library, "has_sm90_kernels");

  define_op<route_rows>(library, "route_rows");
  define_op<place_rows>(library, "place_rows");
  define_op<combine_rows>(library, "combine_rows");

  define_op<decode_attention>(library, "decode_attention");
  define_op<prefill_attention>(library, "prefill_attention");
  define_op<cascade_attention>(library, "cascade_attention");
  define_op<item_limits>(library, "item_limits");
  define_op<encoder_attention>(library, "encoder_attention");
  define_op<encoder_block_rows>(library, "encoder_block_rows");

  define_op<gated_delta_rule>(library, "gated_delta_rule");
  define_op<mamba2>(library, "mamba2");
  define_op<sigmoid_gate>(library, "sigmoid_gate");

  define_op<pin_tensor>(library, "pin");
  define_op<unpin_tensor>(library, "unpin");
  define_op<sample_with_workspaces>(library, "sample");
  define_op<log_probabilities>(library, "log_probabilities");
}

}  // namespace pelton
