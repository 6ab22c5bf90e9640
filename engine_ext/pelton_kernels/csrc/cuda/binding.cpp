// Registers the kernels as torch.ops.pelton_cuda. The Python side allocates their outputs.
#include <ATen/Context.h>
#include <ATen/core/Tensor.h>
#include <c10/cuda/CUDAStream.h>
#include <torch/library.h>

#include "launchers.h"

namespace pelton {
namespace {

using at::Tensor;
using MaybeTensor = std::optional<Tensor>;

cudaStream_t stream() { return c10::cuda::getCurrentCUDAStream(); }

template <class T>
T* data(const Tensor& tensor, at::ScalarType type) {
  TORCH_CHECK(tensor.is_cuda() && tensor.scalar_type() == type && tensor.is_contiguous(),
              "expected a contiguous CUDA tensor of ", type, ", not ", tensor.toString());
  return static_cast<T*>(tensor.data_ptr());
}

bf16* values(const Tensor& tensor) { return data<bf16>(tensor, at::kBFloat16); }
bf16* values(const MaybeTensor& tensor) { return tensor ? values(*tensor) : nullptr; }
int* ints(const Tensor& tensor) { return data<int>(tensor, at::kInt); }
float* floats(const Tensor& tensor) { return data<float>(tensor, at::kFloat); }
int size(const Tensor& tensor, int dimension) { return int(tensor.size(dimension)); }

bool is_fp8(const Tensor& tensor) { return tensor.scalar_type() == at::kFloat8_e4m3fn; }

Matrix matrix_of(const Tensor& matrix) {
  return {values(matrix), size(matrix, 0), size(matrix, 1)};
}

Norm norm_of(const MaybeTensor& weight, double eps, double gain = 1) {
  return {values(weight), float(eps), float(gain)};
}

AnyNorm any_norm_of(const MaybeTensor& weight, double eps, double gain) {
  const bool is_float = weight && weight->scalar_type() == at::kFloat;
  return {is_float ? static_cast<void*>(floats(*weight)) : values(weight), is_float, float(eps),
          float(gain)};
}

Activation activation_of(at::ArrayRef<double> fields) {
  return {float(fields.at(0)), float(fields.at(1)), float(fields.at(2)), float(fields.at(3))};
}

Output output_of(int64_t kind, const Tensor& out, at::ArrayRef<double> activation,
                 const MaybeTensor& bias) {
  return {Output::Kind(kind), values(out), {}, activation_of(activation), values(bias)};
}

BlockTables tables_of(const Tensor& tables) { return {ints(tables), size(tables, 1)}; }

KvCache kv_of(const Tensor& kv) {
  const int head = size(kv, 4);
  TORCH_CHECK(kv.size(3) == kPageTokens &&
              (head == 64 || head == 96 || head == 128 || head == 256 || head == 512));
  void* pool = data<void>(kv, is_fp8(kv) ? at::kFloat8_e4m3fn : at::kBFloat16);
  return {pool, size(kv, 1), head, is_fp8(kv), size(kv, 0)};
}

Heads heads_of(const Tensor& q, const Tensor& kv, const MaybeTensor& bias,
               const Tensor& query_cos_sin, const Tensor& key_cos_sin, const Tensor& positions,
               const Tensor& cache_rows, const MaybeTensor& query_norm, const MaybeTensor& key_norm,
               double eps) {
  return {values(q),
          size(q, 1),
          kv_of(kv),
          UINT32_MAX / size(kv, 4) + 1,
          values(bias),
          data<float2>(query_cos_sin, at::kFloat),
          data<float2>(key_cos_sin, at::kFloat),
          ints(positions),
          ints(cache_rows),
          norm_of(query_norm, eps),
          norm_of(key_norm, eps)};
}

// `layout` starts with the coding and the group.
QuantMatrix quant_matrix_of(const Tensor& pieces, const Tensor& records, at::IntArrayRef layout) {
  const Coding coding = Coding(layout.at(0));
  const int per_byte = coding == Coding::kInt4 || coding == Coding::kMxfp4 ? 2 : 1;
  return {data<void>(pieces, at::kByte),
          data<char>(records, at::kByte),
          size(pieces, 0),
          per_byte * size(pieces, 1),
          size(records, 1),
          size(records, 2),
          coding,
          int(layout.at(1))};
}

Groups groups_of(const MaybeTensor& tiles, bool settled, const MaybeTensor& sources) {
  if (!tiles) return {};
  return {data<RowTile>(*tiles, at::kInt), size(*tiles, 0), settled,
          sources ? ints(*sources) : nullptr};
}

// The kernel rounds one row itself.
void quant_gemm(const Tensor& x, QuantGemm product, const Output& output, const QuantPlan& plan) {
  TORCH_CHECK(x.size(1) == product.weight.columns);
  if (!product.rounds || x.size(0) == 1) return quant_gemm_sm90(product, output, plan, stream());
  const Tensor bytes = x.new_empty({x.size(0), (x.size(1) + 127) / 128 * 64});
  const Tensor scales = x.new_empty({x.size(0) + 3}, at::kFloat);
  quantize_rows(product.x, std::exchange(product.norm, {}),
                {data<uint8_t>(bytes, at::kBFloat16), floats(scales), 2 * size(bytes, 1)},
                stream());
  product.x = matrix_of(bytes), product.x_scales = floats(scales);
  quant_gemm_sm90(product, output, plan, stream());
}

// `plan` holds the fields of a DensePlan, or nothing for the portable kernel. For a matrix of bytes
// it holds their layout, and then a QuantSm80Plan, or whether x is rounded and a QuantPlan.
void gemm(const Tensor& x, const Tensor& matrix, const MaybeTensor& scales, Norm norm,
          at::IntArrayRef plan, const Output& output, Groups groups = {}, int experts = 1) {
  const auto at = [&](int i) { return int(plan.at(i)); };
  if (matrix.scalar_type() == at::kByte) {
    const QuantMatrix weight = quant_matrix_of(matrix, scales.value(), plan);
    if (has_sm90_kernels()) {
      return quant_gemm(
          x, {matrix_of(x), nullptr, norm, bool(at(2)), weight, weight.rows / experts, groups},
          output, {at(3), at(4), at(5), at(6), at(7), at(8)});
    }
    TORCH_CHECK(!norm.weight);
    return quant_gemm_sm80(matrix_of(x), weight, experts, groups, output,
                           {at(2), at(3), at(4), at(5)}, stream());
  }
  const Matrix weight = matrix_of(matrix);
  TORCH_CHECK(x.size(1) == weight.columns);
  const DenseGemm gemm = {matrix_of(x), weight, weight.rows / experts, groups};
  if (plan.empty()) {
    TORCH_CHECK(!norm.weight);
    dense_gemm_sm80(gemm, output, stream());
  } else {
    dense_gemm_sm90(gemm, norm, output, {at(0), at(1), at(2), at(3), at(4), at(5), at(6)},
                    stream());
  }
}

Routing routing_of(const Tensor& choices, const Tensor& starts) {
  return {data<Choice>(choices, at::kInt), size(choices, 1), ints(starts)};
}

Attention attention_of(const Tensor& q, const Tensor& kv, const Tensor& tables, const Tensor& out,
                       std::optional<int64_t> window = {}, const MaybeTensor& sinks = {}) {
  TORCH_CHECK(!window || *window >= kPageTokens);
  return {values(q),
          values(out),
          kv_of(kv),
          tables_of(tables),
          size(q, 1) / size(kv, 1),
          int(window.value_or(kNoWindow)),
          sinks ? floats(*sinks) : nullptr};
}

Logits logits_of(const Tensor& logits) {
  const bool is_float = logits.scalar_type() == at::kFloat;
  TORCH_CHECK(is_float || logits.scalar_type() == at::kBFloat16);
  TORCH_CHECK(logits.is_cuda() && logits.stride(1) == 1 && logits.stride(0) % 8 == 0);
  return {logits.data_ptr(), is_float, size(logits, 0), size(logits, 1), logits.stride(0)};
}

LogitsProcessors processors_of(at::TensorList tensors) {
  if (tensors.empty()) return {};
  const Tensor &stamps = tensors.at(2), &masks = tensors.at(3);
  TORCH_CHECK(stamps.is_contiguous() && masks.is_contiguous() && masks.size(1) % 4 == 0);
  return {ints(tensors[0]),
          data<Bias>(tensors[1], at::kInt),
          reinterpret_cast<const uint64_t*>(stamps.data_ptr<int>()),
          masks.data_ptr<int>(),
          tensors[0].size(1),
          tensors[1].size(1),
          masks.size(1)};
}

}  // namespace

TORCH_LIBRARY(pelton_cuda, library) {
  library.def(
      "begin_step",
      [](const Tensor& tokens, const Tensor& last_tokens, const Tensor& positions,
         const Tensor& slots, const Tensor& cache_rows, const Tensor& tables,
         const Tensor& embedding, const MaybeTensor& scales, double scale, const Tensor& out) {
        const int64_t layout[] = {int64_t(Coding::kFp8), embedding.size(1)};
        begin_step({ints(tokens), ints(last_tokens), ints(positions), ints(slots), ints(cache_rows),
                    tables_of(tables), scales ? Matrix{} : matrix_of(embedding),
                    scales ? quant_matrix_of(embedding, *scales, layout) : QuantMatrix{},
                    float(scale), values(out)},
                   size(out, 0), stream());
      });
  library.def("add_rms_norm", [](const Tensor& residual, const MaybeTensor& pending,
                                 const Tensor& weight, double eps, double gain, const Tensor& out) {
    add_rms_norm(values(residual), values(pending), norm_of(weight, eps, gain), values(out),
                 size(out, 0), size(out, 1), stream());
  });
  library.def("add_bias", [](const Tensor& product, const Tensor& bias) {
    TORCH_CHECK(bias.numel() == product.size(1) && bias.numel() % 8 == 0);
    add_bias(values(product), values(bias), size(product, 0), size(product, 1), stream());
  });
  library.def("silu_mul", [](const Tensor& gate_up, const Tensor& out) {
    silu_mul(values(gate_up), values(out), out.numel(), stream());
  });
  library.def("rope_and_cache",
              [](const Tensor& qkv, const Tensor& q, const Tensor& kv, const MaybeTensor& bias,
                 const Tensor& query_cos_sin, const Tensor& key_cos_sin, const Tensor& positions,
                 const Tensor& cache_rows, const MaybeTensor& query_norm,
                 const MaybeTensor& key_norm, double head_eps) {
                rope_and_cache(values(qkv),
                               heads_of(q, kv, bias, query_cos_sin, key_cos_sin, positions,
                                        cache_rows, query_norm, key_norm, head_eps),
                               size(qkv, 0), stream());
              });
  library.def("post_norm_add_norm",
              [](const Tensor& residual, const MaybeTensor& pending, const MaybeTensor& post_norm,
                 double post_eps, double post_gain, const MaybeTensor& scale,
                 const MaybeTensor& weight, double eps, double gain, const MaybeTensor& out) {
                post_norm_add_norm(
                    values(residual), values(pending),
                    {any_norm_of(post_norm, post_eps, post_gain), scale ? floats(*scale) : nullptr},
                    any_norm_of(weight, eps, gain), values(out), size(residual, 0),
                    size(residual, 1), stream());
              });
  library.def("norm_heads", [](const Tensor& qkv, const Tensor& q, const Tensor& kv,
                               const MaybeTensor& bias, const Tensor& query_cos_sin,
                               const Tensor& key_cos_sin, const Tensor& positions,
                               const Tensor& cache_rows, const MaybeTensor& query_norm,
                               double query_eps, double query_gain, const MaybeTensor& key_norm,
                               double key_eps, double key_gain, const MaybeTensor& value_norm,
                               double value_eps, double value_gain) {
    norm_heads(
        values(qkv),
        heads_of(q, kv, bias, query_cos_sin, key_cos_sin, positions, cache_rows, {}, {}, 0),
        {any_norm_of(query_norm, query_eps, query_gain), any_norm_of(key_norm, key_eps, key_gain),
         any_norm_of(value_norm, value_eps, value_gain)},
        size(qkv, 0), size(qkv, 1), stream());
  });
  library.def(
      "activate", [](const Tensor& gate_up, at::ArrayRef<double> activation, const Tensor& out) {
        activate(values(gate_up), activation_of(activation), values(out), out.numel(), stream());
      });
  library.def("gate_ple", [](const Tensor& gate, const Tensor& projected, const Tensor& looked_up,
                             const Tensor& weight, double eps, double gain,
                             at::ArrayRef<double> activation, const Tensor& out) {
    TORCH_CHECK(projected.strides() == looked_up.strides() && projected.stride(0) % 8 == 0);
    const PerLayerEmbedding input = {values(projected.select(0, 0)), values(looked_up.select(0, 0)),
                                     projected.stride(0), any_norm_of(weight, eps, gain)};
    gate_ple(values(gate), input, activation_of(activation), values(out), size(out, 0),
             size(out, 1), stream());
  });
  library.def("cap_logits", [](const Tensor& logits, double cap) {
    cap_logits(values(logits), float(cap), logits.numel(), stream());
  });
  library.def("gemm", [](const Tensor& x, const Tensor& weight, const MaybeTensor& scales,
                         const MaybeTensor& norm, double eps, double gain, at::IntArrayRef plan,
                         int64_t kind, const Tensor& out) {
    gemm(x, weight, scales, norm_of(norm, eps, gain), plan, {Output::Kind(kind), values(out)});
  });
  library.def("gemm_sharing_x", [](const Tensor& x, const Tensor& weight, const MaybeTensor& scales,
                                   const MaybeTensor& norm, double eps, double gain,
                                   at::IntArrayRef plan, const Tensor& out) {
    gemm(x, weight, scales, norm_of(norm, eps, gain), plan,
         {.kind = Output::kStore, .data = values(out), .shares_x = true});
  });
  library.def("gemm_activated",
              [](const Tensor& x, const Tensor& weight, const MaybeTensor& scales,
                 const MaybeTensor& norm, double eps, double gain, at::IntArrayRef plan,
                 at::ArrayRef<double> activation, const Tensor& out) {
                gemm(x, weight, scales, norm_of(norm, eps, gain), plan,
                     output_of(Output::kActivate, out, activation, {}));
              });
  library.def(
      "gemm_heads",
      [](const Tensor& x, const Tensor& weight, const MaybeTensor& scales, const MaybeTensor& norm,
         double eps, double gain, at::IntArrayRef plan, const Tensor& q, const Tensor& kv,
         const MaybeTensor& bias, const Tensor& query_cos_sin, const Tensor& key_cos_sin,
         const Tensor& positions, const Tensor& cache_rows, const MaybeTensor& query_norm,
         const MaybeTensor& key_norm, double head_eps, const Tensor& work, const Tensor& tables,
         int64_t pages_ahead) {
        gemm(x, weight, scales, norm_of(norm, eps, gain), plan,
             {.kind = Output::kHeads,
              .heads = heads_of(q, kv, bias, query_cos_sin, key_cos_sin, positions, cache_rows,
                                query_norm, key_norm, head_eps),
              .kv_prefetch = {data<AttentionWork>(work, at::kInt), tables_of(tables),
                              int(pages_ahead)}});
      });
  library.def("grouped_gemm", [](const Tensor& x, const Tensor& weight, const MaybeTensor& scales,
                                 const MaybeTensor& norm, double eps, double gain,
                                 at::IntArrayRef plan, int64_t kind, const Tensor& out,
                                 const Tensor& tiles, bool settled, const MaybeTensor& sources,
                                 int64_t experts, at::ArrayRef<double> activation,
                                 const MaybeTensor& bias) {
    gemm(x, weight, scales, norm_of(norm, eps, gain), plan, output_of(kind, out, activation, bias),
         groups_of(tiles, settled, sources), int(experts));
  });
  library.def("route_rows", [](const Tensor& choices, const Tensor& starts, const Tensor& logits,
                               bool renormalizes, const Tensor& slots, int64_t padding_slot,
                               const Tensor& tallies, const Tensor& tiles, int64_t tile_rows) {
    TORCH_CHECK(tallies.numel() > kMaxExperts);
    const Router router = {values(logits), size(logits, 1),   size(starts, 0), renormalizes,
                           ints(slots),    int(padding_slot), ints(tallies)};
    route_rows(router, routing_of(choices, starts), size(logits, 0), data<RowTile>(tiles, at::kInt),
               int(tile_rows), size(tiles, 0), stream());
  });
  library.def("place_rows", [](const Tensor& choices, const Tensor& starts, const Tensor& sources) {
    place_rows(routing_of(choices, starts), ints(sources), size(choices, 0), stream());
  });
  library.def("combine_rows", [](const Tensor& choices, const Tensor& starts, const Tensor& y,
                                 const MaybeTensor& bias, const MaybeTensor& gains,
                                 const MaybeTensor& extra, bool adds, const Tensor& out) {
    combine_rows(routing_of(choices, starts), values(y), values(extra), adds, values(out),
                 size(out, 0), size(out, 1), {values(bias), gains ? floats(*gains) : nullptr},
                 stream());
  });
  library.def("dequantize", [](const Tensor& pieces, const Tensor& records, at::IntArrayRef layout,
                               const Tensor& out) {
    dequantize(quant_matrix_of(pieces, records, layout), values(out), stream());
  });
  library.def(
      "gather_inputs", [](const Tensor& x, const MaybeTensor& order, const MaybeTensor& tiles,
                          const MaybeTensor& sources, int64_t most_rows, const Tensor& out) {
        gather_inputs(matrix_of(x), order ? ints(*order) : nullptr, size(out, 1),
                      groups_of(tiles, false, sources), int(most_rows), values(out), stream());
      });
  // As torch.backends.cuda.preferred_blas_library, less a warning that Python cannot filter.
  library.def("prefer_cublaslt", [] {
    struct Silence : c10::WarningHandler {
      void process(const c10::Warning&) override {}
    } silence;
    const c10::WarningUtils::WarningHandlerGuard guard(&silence);
    at::globalContext().setBlasPreferredBackend(at::BlasBackend::Cublaslt);
  });
  library.def("has_sm90_kernels", [] { return has_sm90_kernels(); });
  library.def(
      "decode_attention",
      [](const Tensor& q, const Tensor& kv, const Tensor& tables, const Tensor& out,
         const Tensor& work, std::optional<int64_t> window, const MaybeTensor& sinks,
         int64_t expected_items, bool is_crowded, const Tensor& partials, const Tensor& arrivals) {
        decode_attention(attention_of(q, kv, tables, out, window, sinks),
                         data<AttentionWork>(work, at::kInt), int(expected_items), is_crowded,
                         floats(partials), ints(arrivals), stream());
      });
  library.def("prefill_attention",
              [](const Tensor& q, const Tensor& kv, const Tensor& tables, const Tensor& out,
                 const Tensor& work, std::optional<int64_t> window, const MaybeTensor& sinks) {
                prefill_attention(attention_of(q, kv, tables, out, window, sinks),
                                  data<AttentionWork>(work, at::kInt), size(q, 0), stream());
              });
  library.def("cascade_attention",
              [](const Tensor& q, const Tensor& kv, const Tensor& tables, const Tensor& out,
                 const Tensor& work, const Tensor& partials) {
                cascade_attention(attention_of(q, kv, tables, out),
                                  data<AttentionWork>(work, at::kInt), floats(partials), stream());
              });
  library.def("item_limits", [](int64_t head_size) {
    const KvCache kv = {nullptr, 0, int(head_size), false};  // FP8 has the same pairs
    const ItemLimits prompt = prefill_limits(kv), prefix = cascade_limits(kv);
    return std::vector<int64_t>{prompt.pairs, prefix.pairs, prefix.units_at_once};
  });
  library.def("gated_delta_rule", [](const Tensor& x, const Tensor& rates, at::TensorList rule,
                                     double eps, at::TensorList states, at::TensorList work,
                                     const Tensor& updates, const Tensor& out) {
    const int value_heads = size(states[0], 1),
              key_heads = (size(x, 1) / 128 - 2 * value_heads) / 2;
    TORCH_CHECK(states[0].size(2) == 128 && states[0].size(3) == 128 && rule[0].size(2) == 4 &&
                states[2].size(1) == kRecentRows && rates.size(1) % 2 == 0);
    gated_delta_rule({key_heads,
                      value_heads,
                      values(x),
                      values(rates),
                      size(rates, 1),
                      floats(rule[0]),
                      floats(rule[1]),
                      floats(rule[2]),
                      floats(rule[3]),
                      float(eps),
                      floats(states[0]),
                      values(states[1]),
                      values(states[2]),
                      floats(states[3]),
                      data<StateSpan>(work[0], at::kInt),
                      size(work[0], 0),
                      data<StateSave>(work[1], at::kInt),
                      ints(work[2]),
                      floats(updates),
                      values(out)},
                     size(x, 0), stream());
  });
  library.def("sigmoid_gate",
              [](const Tensor& x, const Tensor& gates, bool per_row, const Tensor& out) {
                TORCH_CHECK(x.size(1) % 8 == 0 && gates.size(1) % 8 == 0);
                sigmoid_gate(values(x), values(gates), size(gates, 1), per_row, values(out),
                             size(x, 0), size(x, 1), stream());
              });
  library.def("add_lora", [](const Tensor& product, const Tensor& x, const Tensor& down,
                             const Tensor& up, const Tensor& parts, const Tensor& ranks,
                             const Tensor& slots, const Tensor& lora_slots, const Tensor& reduced) {
    const int rows = size(x, 0), inputs = size(down, 3), outputs = size(up, 2);
    TORCH_CHECK(slots.numel() == rows && x.size(1) == inputs && product.size(1) == outputs);
    TORCH_CHECK(inputs % 32 == 0 && outputs % 8 == 0 && size(up, 1) % 16 == 0);
    add_lora({values(product), values(x), values(down), values(up), data<int8_t>(parts, at::kChar),
              ints(ranks), ints(slots), ints(lora_slots), values(reduced), rows, inputs, outputs,
              size(up, 0), size(down, 1), size(up, 1)},
             stream());
  });
  library.def("pin", [](const Tensor& memory) { pin(memory.data_ptr(), memory.nbytes()); });
  library.def("unpin", [](const Tensor& memory) { unpin(memory.data_ptr()); });
  library.def("sample", [](const Tensor& logits, const Tensor& settings, const Tensor& last_tokens,
                           const Tensor& out, at::TensorList processors) {
    const auto for_each_row = [&](int64_t words) { return out.new_empty({logits.size(0), words}); };
    const auto pieces = [&](int size) { return (logits.size(1) + size - 1) / size; };
    const LogitsProcessors state = processors_of(processors);
    TORCH_CHECK(!state.masks || state.mask_words * 32 >= logits.size(1));
    const Tensor slices = for_each_row(4 * pieces(kSampleSlice));
    const Tensor peaks = for_each_row(pieces(kSampleChunk));
    const Tensor adjusted = for_each_row(processors.empty() ? 0 : logits.stride(0));
    const Tensor allowed = for_each_row(state.mask_words);
    sample({logits_of(logits), data<SamplingRow>(settings, at::kInt), state, ints(last_tokens),
            ints(out), ints(slices), data<float>(peaks, at::kInt), data<float>(adjusted, at::kInt),
            ints(allowed)},
           stream());
  });
  library.def("log_probabilities",
              [](const Tensor& logits, const Tensor& chosen, const Tensor& chosen_values,
                 const Tensor& top_ids, const Tensor& top_values) {
                log_probabilities(logits_of(logits), ints(chosen), floats(chosen_values),
                                  size(top_ids, 1), ints(top_ids), floats(top_values), stream());
              });
}

}  // namespace pelton
