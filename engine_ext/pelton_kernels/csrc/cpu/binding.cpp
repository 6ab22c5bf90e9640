// torch.ops.pelton_cpu: checks each op's tensors, then runs its kernel or records the call.
// bind.h explains how the arguments arrive.
#include <numeric>

#include "backend.h"
#include "tensors.h"

namespace pelton {
namespace {

std::vector<std::pair<std::string, const Kernels*>> runnable_kernels() {
  std::vector<std::pair<std::string, const Kernels*>> found = {{"portable", &kPortable}};
#if defined(__x86_64__)
  if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma")) return found;
  found.emplace_back("avx2", &kAvx2);
  if (!__builtin_cpu_supports("avx512bw") || !__builtin_cpu_supports("avx512dq") ||
      !__builtin_cpu_supports("avx512vl")) {
    return found;
  }
  found.emplace_back("avx512", &kAvx512);
  if (__builtin_cpu_supports("avx512bf16")) found.emplace_back("avx512_bf16", &kAvx512Bf16);
#endif
  return found;
}

std::vector<std::string> instruction_sets() {
  std::vector<std::string> names;
  for (const auto& [name, kernels] : runnable_kernels()) names.push_back(name);
  return names;
}

Tensor open_backend(std::string instruction_set, int64_t threads) {
  STD_TORCH_CHECK(threads > 0, "the kernels need at least one thread, not ", threads);
  for (const auto& [name, kernels] : runnable_kernels()) {
    if (name == instruction_set) return to_handle(std::make_unique<Backend>(*kernels, threads));
  }
  STD_TORCH_CHECK(false, "this processor cannot run the instruction set ", instruction_set);
}

void begin_capture(Backend& backend) { backend.graph = std::make_unique<Graph>(); }

Tensor end_capture(Backend& backend) {
  STD_TORCH_CHECK(backend.graph, "nothing is being captured");
  return to_handle(std::move(backend.graph));
}

void replay(Backend& backend, const Tensor& captured, int64_t rows) {
  const Graph& graph = from_handle<Graph>(captured);
  STD_TORCH_CHECK(rows <= graph.rows, "captured for ", graph.rows, " rows, not ", rows);
  if (rows <= 0) return;
  std::lock_guard lock(backend.running);
  for (const auto& call : graph.calls) call(rows, backend.pool);
}

Tensor begin_step(Backend& backend, const Tensor& tokens, const Tensor& pending,
                  const Packed& packed, float scale, const BatchFields& step, ScalarType type) {
  const int64_t rows = tokens.size(0);
  const Weights table = weights(packed, type);
  STD_TORCH_CHECK(!table.groups.size, "an embedding cannot have groups");
  Tensor out = backend.allocate(rows, table.inputs, type);
  backend.launch(rows, BeginStep{ints(tokens, rows), ints(pending, 0), table, scale,
                                 batch(step, rows), matrix(out)});
  return out;
}

Tensor linear(Backend& backend, const Tensor& x, const Packed& packed,
              std::optional<Activation> gate, Pointwise function, Optional into) {
  const Weights by = weights(packed, x.scalar_type());
  const int64_t rows = x.size(0), columns = by.outputs / (gate ? 2 : 1);
  STD_TORCH_CHECK(takes(by, x.size(1)), "expected rows of ", by.inputs, ", not ", shape(x));
  Tensor out = into ? *into : backend.allocate(rows, columns, x.scalar_type());
  backend.launch(rows, Linear{matrix(x), by, gate.has_value(), matrix(out, rows, columns),
                              gate.value_or(Activation{}), function});
  return out;
}

void add_lora(Backend& backend, const Tensor& product, const Tensor& x, const Tensor& down,
              const Tensor& up, const Tensor& parts, const Tensor& ranks, const Tensor& slots,
              const Tensor& lora_slots) {
  const int64_t rows = x.size(0), part_count = down.size(1), rank = up.size(1);
  for (const Tensor& factor : {down, up}) {
    STD_TORCH_CHECK(factor.is_contiguous() && factor.scalar_type() == x.scalar_type(),
                    "expected dense factors of ", x.scalar_type());
  }
  STD_TORCH_CHECK(slots.numel() == rows && parts.numel() == up.size(2) && down.size(2) == rank,
                  "factors ", shape(down), " and ", shape(up), " do not fit ", slots.numel(),
                  " rows");
  Tensor reduced = backend.allocate(rows, part_count * rank, ScalarType::Float);
  backend.launch(
      rows, AddLora{matrix(product, rows, up.size(2)), matrix(x, rows, down.size(3)),
                    down.data_ptr(), up.data_ptr(), int(part_count), int(rank),
                    parts.mutable_data_ptr<int8_t>(), ints(ranks, up.size(0)), ints(slots, rows),
                    ints(lora_slots, 0), reduced.mutable_data_ptr<float>()});
}

Tensor activate(Backend& backend, const Tensor& pairs, Activation activation) {
  STD_TORCH_CHECK(pairs.size(1) % kPanel == 0, "expected whole panels, not ", shape(pairs));
  Tensor out = backend.allocate(pairs.size(0), pairs.size(1) / 2, pairs.scalar_type());
  backend.launch(pairs.size(0), ActivatePairs{matrix(pairs), activation, matrix(out)});
  return out;
}

Tensor moe(Backend& backend, const Tensor& x, const Packed& packed_router,
           const Packed& packed_gate_up, const Packed& packed_down, int count, int chosen,
           bool renormalizes, Optional extra, std::optional<Activation> gate, Pointwise function,
           const Tensor& routed, Optional gains, Optional score_bias) {
  const ScalarType type = x.scalar_type();
  const Weights router = weights(packed_router, type);
  STD_TORCH_CHECK(0 < chosen && chosen <= count && count <= router.outputs, "cannot choose ",
                  chosen, " of ", count, " experts with a router of ", router.outputs);
  const Weights gate_up = weights(packed_gate_up, type, count);
  const Weights down = weights(packed_down, type, count);
  const int64_t rows = x.size(0), hidden = x.size(1), outputs = gate_up.outputs / count;
  const int64_t width = gate ? outputs / 2 : outputs;
  STD_TORCH_CHECK(
      outputs % kPanel == 0 && gate_up.outputs == count * outputs && takes(gate_up, hidden) &&
          takes(down, width) && down.outputs == count * hidden,
      "matrices of ", gate_up.outputs, " and ", down.outputs, " rows are not ", count, " experts");
  // An expert's outputs in `down` may start within a panel, at most this far in.
  const int64_t offset = kPanel - std::gcd(hidden, int64_t(kPanel));
  Tensor logits = backend.allocate(rows, count, type);
  Tensor gated = backend.allocate(rows * chosen, width, type);
  Tensor results = backend.allocate(rows * chosen, offset + hidden, type);
  Tensor out = backend.allocate(rows, hidden, type);
  backend.launch(rows,
                 Moe{matrix(x, rows, hidden), router, gate_up, down, count, chosen, renormalizes,
                     matrix(extra, rows, hidden), matrix(logits), matrix(gated), matrix(results),
                     matrix(out), gate, function, matrix(routed, rows, router.inputs),
                     matrix(gains, 1, count), matrix(score_bias, 1, count)});
  return out;
}

// With no norm it only adds, and returns the values.
Tensor add_rms_norm(Backend& backend, const Tensor& values, Optional pending,
                    const NormFields& post_norm, Optional scale, const NormFields& weight) {
  const int64_t rows = values.size(0), columns = values.size(1);
  STD_TORCH_CHECK(pending || !post_norm, "nothing is pending for the post-norm");
  Tensor out = weight ? backend.allocate(rows, columns, values.scalar_type()) : values;
  backend.launch(rows, AddRmsNorm{matrix(values), matrix(pending, rows, columns),
                                  norm(post_norm, columns), matrix(scale, 1, 1),
                                  norm(weight, columns), weight ? matrix(out) : Matrix{}});
  return out;
}

Tensor gate_ple(Backend& backend, const Tensor& gate, const Tensor& projected,
                const Tensor& looked_up, const NormFields& weight, Activation activation) {
  const int64_t rows = gate.size(0), columns = gate.size(1);
  Tensor out = backend.allocate(rows, columns, gate.scalar_type());
  backend.launch(rows, GatePle{matrix(gate), matrix(projected, rows, columns),
                               matrix(looked_up, rows, columns), norm(weight, columns), activation,
                               matrix(out)});
  return out;
}

void copy_rows(Backend& backend, const Tensor& source, const Tensor& out, float scale) {
  const int64_t rows = source.size(0);
  backend.launch(rows, CopyRows{matrix(source), matrix(out, rows, source.size(1)), scale});
}

void cap_logits(Backend& backend, const Tensor& logits, float cap) {
  backend.launch(logits.size(0), CapLogits{matrix(logits), cap});
}

Tensor rope_and_cache(Backend& backend, const Tensor& qkv, const HeadsFields& fields,
                      const Tensor& kv, const BatchFields& step) {
  const auto& [query_cos_sin, key_cos_sin, bias, query_norm, key_norm, value_norm] = fields;
  const Cache pool = cache(kv, qkv.scalar_type());
  const int64_t rows = qkv.size(0), size = pool.head_size;
  const int64_t heads = qkv.size(1) / size - (key_cos_sin ? 2 * pool.heads : 0);
  STD_TORCH_CHECK(heads > 0 && qkv.size(1) % size == 0, "qkv ", shape(qkv),
                  " does not fit the pool");
  const auto table = [&](const Tensor& cos_sin) {
    STD_TORCH_CHECK(cos_sin.is_contiguous() && cos_sin.size(1) * 2 == size, "cos_sin ",
                    shape(cos_sin), " do not fit the pool");
    return cos_sin.mutable_data_ptr<float>();
  };
  Tensor q = backend.allocate(rows, heads * size, qkv.scalar_type());
  backend.launch(rows,
                 RopeAndCache{matrix(qkv), matrix(bias, 1, qkv.size(1)), norm(query_norm, size),
                              norm(key_norm, size), norm(value_norm, size), table(query_cos_sin),
                              key_cos_sin ? table(*key_cos_sin) : nullptr, pool, batch(step, rows),
                              matrix(q)});
  return reshaped(q, {rows, heads, size});
}

Tensor attention(Backend& backend, const Tensor& q, const Tensor& kv, const BatchFields& step,
                 const Tensor& last_keys, std::optional<int64_t> window, Optional sinks) {
  const Cache pool = cache(kv, q.scalar_type());
  STD_TORCH_CHECK(q.dim() == 3 && q.size(1) % pool.heads == 0 && q.size(2) == pool.head_size,
                  "queries ", shape(q), " do not fit the pool ", shape(kv));
  const int64_t rows = q.size(0), columns = q.size(1) * q.size(2);
  const int64_t keys = std::min<int64_t>(window.value_or(INT32_MAX), INT32_MAX);
  STD_TORCH_CHECK(keys > 0, "a window holds at least one key, not ", keys);
  Tensor out = backend.allocate(rows, columns, q.scalar_type());
  backend.launch(
      rows, Attention{matrix(reshaped(q, {rows, columns})), pool, batch(step, rows),
                      ints(last_keys, rows), int(keys), matrix(sinks, 1, q.size(1)), matrix(out)});
  return out;
}

float* floats(Optional tensor, int64_t count) {
  if (!tensor) return nullptr;
  STD_TORCH_CHECK(tensor->is_contiguous() && tensor->numel() >= count, "expected ", count,
                  " floats");
  return tensor->mutable_data_ptr<float>();
}

// `States` and `StateWork` in recurrence.py.
using StatesFields = std::tuple<Tensor, Tensor, Tensor, Tensor>;
using WorkFields = std::tuple<Tensor, Tensor, Tensor>;

Recurrence recurrence(const Tensor& x, const Tensor& filters, const StatesFields& states,
                      const WorkFields& work, const Tensor& updates, const Tensor& out) {
  const auto& [matrices, history, recent_inputs, recent_updates] = states;
  const auto& [spans, saves, row_spans] = work;
  const int channels = filters.size(0), taps = filters.size(2);
  STD_TORCH_CHECK(history.size(1) == taps - 1 && recent_inputs.size(1) == kRecentRows &&
                      recent_updates.scalar_type() == updates.scalar_type(),
                  "the states do not fit the filters ", shape(filters));
  const auto flat = [](const Tensor& tensor, int columns) {
    const int64_t count = tensor.size(0) * tensor.size(1);
    return matrix(reshaped(tensor, {count, columns}), count, columns);
  };
  return {taps,
          matrix(x),
          floats(filters, 0),
          floats(matrices, 0),
          flat(history, channels),
          flat(recent_inputs, channels),
          flat(recent_updates, recent_updates.size(2)),
          reinterpret_cast<const StateSpan*>(ints(spans, 0)),
          int(spans.size(0)),
          reinterpret_cast<const StateSave*>(ints(saves, 0)),
          ints(row_spans, x.size(0)),
          matrix(updates),
          matrix(out)};
}

// Here and below, a rule is passed less its sizes.
Tensor gated_delta_rule(Backend& backend, const Tensor& x, const Tensor& rates,
                        const std::tuple<Tensor, Tensor, Tensor, NormFields>& rule,
                        const StatesFields& states, const WorkFields& work) {
  const auto& [filters, decay_logs, step_bias, out_norm] = rule;
  const Tensor& matrices = std::get<0>(states);
  const int heads = matrices.size(1), key_size = matrices.size(2), value_size = matrices.size(3);
  const int rows = x.size(0), values = heads * value_size, keys = (filters.size(0) - values) / 2;
  const int update = keys + values + 4 * heads;
  STD_TORCH_CHECK(out_norm && x.size(1) == 2 * (keys + values) && rates.size(1) >= 2 * heads &&
                      heads % (keys / key_size) == 0 && std::get<3>(states).size(2) == update,
                  "the inputs or the states do not fit the filters ", shape(filters));
  Tensor updates = backend.allocate(rows, update + keys, ScalarType::Float);
  Tensor out = backend.allocate(rows, values, x.scalar_type());
  backend.launch(rows, GatedDeltaRule{recurrence(x, filters, states, work, updates, out),
                                      keys / key_size, heads, key_size, value_size,
                                      matrix(rates, rows, rates.size(1)), floats(decay_logs, heads),
                                      floats(step_bias, heads), norm(out_norm, value_size)});
  return out;
}

Tensor mamba2(
    Backend& backend, const Tensor& x,
    const std::tuple<Tensor, std::optional<Tensor>, Tensor, Tensor, Tensor, NormFields>& rule,
    const StatesFields& states, const WorkFields& work) {
  const auto& [filters, filter_bias, decay_logs, step_bias, skips, out_norm] = rule;
  const Tensor& matrices = std::get<0>(states);
  const int heads = matrices.size(1), state_size = matrices.size(2), head_size = matrices.size(3);
  const int rows = x.size(0), channels = filters.size(0), values = heads * head_size;
  const int groups = (channels - values) / (2 * state_size), update = std::get<3>(states).size(2);
  const Norm by_group = norm(out_norm, values);
  STD_TORCH_CHECK(groups > 0 && heads % groups == 0 && x.size(1) >= channels + values + heads &&
                      update >= channels + heads && by_group.weight.type == Type::float32,
                  "the inputs or the states do not fit the filters ", shape(filters));
  Tensor updates = backend.allocate(rows, update, x.scalar_type());
  Tensor out = backend.allocate(rows, values, x.scalar_type());
  backend.launch(
      rows, Mamba2{recurrence(x, filters, states, work, updates, out), heads, head_size, groups,
                   state_size, floats(filter_bias, channels), floats(decay_logs, heads),
                   floats(step_bias, heads), floats(skips, heads), by_group});
  return out;
}

Tensor sigmoid_gate(Backend& backend, const Tensor& x, const Tensor& gates, bool per_row) {
  const int64_t rows = x.size(0), columns = x.size(1);
  Tensor out = backend.allocate(rows, columns, x.scalar_type());
  backend.launch(
      rows, SigmoidGate{matrix(x), matrix(gates, rows, per_row ? gates.size(1) : columns), per_row,
                        matrix(out)});
  return out;
}

Tensor add_layer_norm(Backend& backend, const Tensor& values, Optional pending,
                      const Tensor& weight, const Tensor& bias, float eps, bool keeps_sum) {
  const int64_t rows = values.size(0), columns = values.size(1);
  Tensor out = backend.allocate(rows, columns, values.scalar_type());
  backend.launch(
      rows, AddLayerNorm{matrix(values), matrix(pending, rows, columns), matrix(weight, 1, columns),
                         matrix(bias, 1, columns), eps, keeps_sum, matrix(out)});
  return out;
}

void rotate_heads(Backend& backend, const Tensor& qkv, const Tensor& cos_sin,
                  const NormFields& query, const NormFields& key, const NormFields& value) {
  const int size = 2 * cos_sin.size(1);
  STD_TORCH_CHECK(
      cos_sin.is_contiguous() && cos_sin.size(0) == qkv.size(0) && qkv.size(1) % (3 * size) == 0,
      "cos_sin ", shape(cos_sin), " do not fit qkv ", shape(qkv));
  backend.launch(qkv.size(0), RotateHeads{matrix(qkv),
                                          size,
                                          cos_sin.mutable_data_ptr<float>(),
                                          {norm(query, size), norm(key, size), norm(value, size)}});
}

Tensor encoder_attention(Backend& backend, const Tensor& qkv, int heads, const Tensor& items,
                         float scale) {
  const int rows = qkv.size(0), count = items.numel();
  const int32_t* ends = ints(items, count);
  for (int i = 0; i < count && ends[i]; ++i) {
    STD_TORCH_CHECK(ends[i] > (i ? ends[i - 1] : 0) && ends[i] <= rows, "item ", i,
                    " is empty, or ends past the last of ", rows, " rows");
  }
  Tensor out = backend.allocate(rows, qkv.size(1) / 3, qkv.scalar_type());
  backend.launch(rows, EncoderAttention{matrix(qkv), heads, ends, count, scale, matrix(out)});
  return out;
}

void pointwise(Backend& backend, const Tensor& x, Pointwise function) {
  backend.launch(x.size(0), ApplyPointwise{matrix(x), function});
}

Tensor mean_rows(Backend& backend, const Tensor& x, const Tensor& firsts, const Tensor& lasts) {
  const int64_t count = firsts.numel();
  Tensor out = backend.allocate(count, x.size(1), ScalarType::Float);
  backend.launch(count, MeanRows{matrix(x), ints(firsts, count), ints(lasts, count), matrix(out)});
  return out;
}

void sample(Backend& backend, const Tensor& logits, const Tensor& settings,
            const Tensor& last_tokens, const Tensor& out,
            const std::optional<std::tuple<Tensor, Tensor, Tensor, Tensor>>& state) {
  const int64_t rows = logits.size(0);
  LogitsProcessors processors = {};
  if (state) {
    const auto& [histories, biases, stamps, masks] = *state;
    STD_TORCH_CHECK(masks.size(1) * 32 >= logits.size(1), "a mask is narrower than the logits");
    processors = {ints(histories, 0),
                  reinterpret_cast<const Bias*>(ints(biases, 0)),
                  reinterpret_cast<const uint64_t*>(ints(stamps, 0)),
                  ints(masks, 0),
                  histories.size(1),
                  biases.size(1),
                  masks.size(1)};
  }
  const int32_t* packed_settings = ints(settings, rows * sizeof(SamplingRow) / sizeof(int32_t));
  backend.launch(rows, Sample{matrix(logits), reinterpret_cast<const SamplingRow*>(packed_settings),
                              processors, ints(last_tokens, 0), ints(out, rows)});
}

std::vector<Tensor> log_probabilities(Backend& backend, const Tensor& logits, const Tensor& chosen,
                                      int64_t count) {
  const int64_t rows = logits.size(0);
  count = std::min(count, logits.size(1));
  Tensor values = reshaped(backend.allocate(rows, 1, ScalarType::Float), {rows});
  Tensor top_ids = backend.allocate(rows, count, ScalarType::Int);
  Tensor top_values = backend.allocate(rows, count, ScalarType::Float);
  backend.launch(rows, LogProbabilities{matrix(logits), ints(chosen, rows), int(count),
                                        values.mutable_data_ptr<float>(), ints(top_ids, 0),
                                        top_values.mutable_data_ptr<float>()});
  return {values, top_ids, top_values};
}

STABLE_TORCH_LIBRARY(pelton_cpu, library) {
  define_op<instruction_sets>(library, "instruction_sets");
  define_op<open_backend>(library, "open_backend");
  define_op<begin_capture>(library, "begin_capture");
  define_op<end_capture>(library, "end_capture");
  define_op<replay>(library, "replay");
  define_op<begin_step>(library, "begin_step");
  define_op<linear>(library, "linear");
  define_op<add_lora>(library, "add_lora");
  define_op<activate>(library, "activate");
  define_op<moe>(library, "moe");
  define_op<add_rms_norm>(library, "add_rms_norm");
  define_op<gate_ple>(library, "gate_ple");
  define_op<copy_rows>(library, "copy_rows");
  define_op<cap_logits>(library, "cap_logits");
  define_op<rope_and_cache>(library, "rope_and_cache");
  define_op<attention>(library, "attention");
  define_op<gated_delta_rule>(library, "gated_delta_rule");
  define_op<mamba2>(library, "mamba2");
  define_op<sigmoid_gate>(library, "sigmoid_gate");
  define_op<add_layer_norm>(library, "add_layer_norm");
  define_op<rotate_heads>(library, "rotate_heads");
  define_op<encoder_attention>(library, "encoder_attention");
  define_op<pointwise>(library, "pointwise");
  define_op<mean_rows>(library, "mean_rows");
  define_op<sample>(library, "sample");
  define_op<log_probabilities>(library, "log_probabilities");
}

}  // namespace
}  // namespace pelton
