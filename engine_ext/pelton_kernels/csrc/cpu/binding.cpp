// torch.ops.pelton_cpu: checks each op's tensors, then runs its kernel or records the call.
// bind.h explains how the arguments arrive.
#include <ATen/ops/empty.h>
#include <ATen/ops/from_blob.h>

#include <functional>
#include <numeric>

#include "../bind.h"
#include "common/arguments.h"

namespace pelton {
namespace {

using at::Tensor;
using Optional = const std::optional<Tensor>&;

struct Graph {
  std::vector<std::function<void(int rows, Pool&)>> calls;
  std::vector<Tensor> buffers;  // what the calls pass to each other
  int64_t rows = 0;
};

struct Backend {
  Backend(const Kernels& kernels, int threads) : kernels(kernels), pool(threads) {}

  template <class Arguments>
  void launch(int64_t rows, const Arguments& arguments) {
    const auto kernel = std::get<Kernel<Arguments>>(kernels);
    if (graph) {
      TORCH_CHECK(graph->calls.empty() || rows == graph->rows,
                  "every op of a captured step must take the same rows");
      graph->rows = rows;
      graph->calls.push_back([=](int live, Pool& pool) { kernel(arguments, live, pool); });
    } else if (rows) {
      std::lock_guard lock(running);
      kernel(arguments, rows, pool);
    }
  }

  // A graph reuses a buffer once Python has dropped it, so that all layers share a few.
  Tensor allocate(int64_t rows, int64_t columns, at::ScalarType type) {
    if (!graph) return at::empty({rows, columns}, type);
    for (const Tensor& buffer : graph->buffers) {
      if (buffer.storage().use_count() == 1 && buffer.scalar_type() == type &&
          buffer.numel() == rows * columns) {
        return buffer.view({rows, columns});
      }
    }
    return graph->buffers.emplace_back(at::empty({rows * columns}, type)).view({rows, columns});
  }

  const Kernels& kernels;
  Pool pool;
  std::mutex running;
  std::unique_ptr<Graph> graph;
};

// Python holds an object as a tensor that owns it.
template <class T>
Tensor to_handle(std::unique_ptr<T> object) {
  const auto destroy = [](void* data) { delete static_cast<T*>(data); };
  return at::from_blob(object.release(), {sizeof(T)}, destroy, at::kByte);
}

template <class T>
T& from_handle(const Tensor& handle) {
  TORCH_CHECK(handle.numel() == sizeof(T), "not a handle of this kind");
  return *static_cast<T*>(handle.data_ptr());
}

}  // namespace

template <>
constexpr auto kFrom<Backend> = from_handle<Backend>;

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
  TORCH_CHECK(threads > 0, "the kernels need at least one thread, not ", threads);
  for (const auto& [name, kernels] : runnable_kernels()) {
    if (name == instruction_set) return to_handle(std::make_unique<Backend>(*kernels, threads));
  }
  TORCH_CHECK(false, "this processor cannot run the instruction set ", instruction_set);
}

void begin_capture(Backend& backend) { backend.graph = std::make_unique<Graph>(); }

Tensor end_capture(Backend& backend) {
  TORCH_CHECK(backend.graph, "nothing is being captured");
  return to_handle(std::move(backend.graph));
}

void replay(Backend& backend, const Tensor& captured, int64_t rows) {
  const Graph& graph = from_handle<Graph>(captured);
  TORCH_CHECK(rows <= graph.rows, "captured for ", graph.rows, " rows, not ", rows);
  if (rows <= 0) return;
  std::lock_guard lock(backend.running);
  for (const auto& call : graph.calls) call(rows, backend.pool);
}

Type float_type(const Tensor& tensor) {
  if (tensor.scalar_type() == at::kBFloat16) return Type::bfloat16;
  TORCH_CHECK(tensor.scalar_type() == at::kFloat, "expected bfloat16 or float32, not ",
              tensor.scalar_type());
  return Type::float32;
}

Matrix matrix(Optional tensor, int64_t rows, int64_t columns) {
  if (!tensor) return {};
  const Tensor& t = *tensor;
  const bool fits = t.dim() == 2 ? t.size(0) == rows : t.dim() == 1 && rows == 1;
  TORCH_CHECK(t.is_cpu() && fits && t.size(-1) == columns && (t.stride(-1) == 1 || columns == 1),
              "expected ", rows, " dense rows of ", columns, " on the CPU, not ", t.sizes());
  return {t.data_ptr(), float_type(t), t.stride(0), int(columns)};
}

Matrix matrix(const Tensor& tensor) { return matrix(tensor, tensor.size(0), tensor.size(1)); }

int32_t* ints(const Tensor& tensor, int64_t count) {
  TORCH_CHECK(tensor.is_cpu() && tensor.is_contiguous() && tensor.numel() >= count, "expected ",
              count, " dense integers on the CPU, not ", tensor.sizes());
  return tensor.data_ptr<int32_t>();
}

// A `Weight`: its values, scales, bias, group, `Format` if it has groups, zeros and order.
using Packed = std::tuple<Tensor, std::optional<Tensor>, std::optional<Tensor>, int64_t, int64_t,
                          std::optional<Tensor>, std::optional<Tensor>>;

template <class T = void>
const T* packed_part(Optional part, at::ScalarType type, int64_t count) {
  if (!part) return nullptr;
  TORCH_CHECK(part->is_contiguous() && part->scalar_type() == type && part->numel() == count,
              "the weights have not been packed for these activations");
  return static_cast<const T*>(part->data_ptr());
}

// For activations of this type.
Weights weights(const Packed& packed, at::ScalarType type, int64_t experts = 1) {
  const auto& [values, scales, bias, group, format_number, zeros, order] = packed;
  const Format format = Format(format_number);
  const int codes = group && (format == Format::int4 || format == Format::mxfp4) ? 2 : 1;
  const int64_t outputs = (values.size(0) + kPanel - 1) / kPanel * kPanel;
  const int64_t columns = values.size(1) * codes, inputs = (columns + kPanel - 1) / kPanel * kPanel;
  const int64_t row_bytes = inputs * values.element_size() / codes;
  TORCH_CHECK(values.stride(0) == 0 && int64_t(values.storage().nbytes()) == outputs * row_bytes,
              "the weights have not been packed");
  const bool in_bytes = values.scalar_type() == (group ? at::kByte : at::kChar);
  TORCH_CHECK(in_bytes || (!group && values.scalar_type() == type), "cannot multiply ", type,
              " by ", values.scalar_type());
  Weights found{static_cast<const char*>(values.data_ptr()),
                in_bytes ? Type::int8 : float_type(values),
                int(values.size(0)),
                int(columns),
                kPanel * row_bytes,
                group ? nullptr : packed_part<float>(scales, at::kFloat, outputs),
                packed_part<float>(bias, at::kFloat, outputs)};
  if (!group) return found;
  TORCH_CHECK(scales && group > 0 && group % kPanel == 0, "cannot take groups of ", group);
  const int64_t count = outputs * ((columns + group - 1) / group);
  if (format == Format::fp8 || format == Format::mxfp4) type = codes == 2 ? at::kByte : at::kFloat;
  found.groups = {int(group), format, packed_part(scales, type, count),
                  packed_part<uint8_t>(zeros, at::kByte, count),
                  packed_part<int32_t>(order, at::kInt, experts * inputs)};
  return found;
}

bool takes(const Weights& weights, int64_t inputs) {
  return weights.groups.order || weights.inputs == inputs;
}

Cache cache(const Tensor& kv, at::ScalarType type) {
  TORCH_CHECK(kv.is_cpu() && kv.is_contiguous() && kv.scalar_type() == type && kv.dim() == 5 &&
                  kv.size(2) == 2 && kv.size(3) == kPageTokens && kv.size(4) % 2 == 0,
              "expected a dense ", type, " pool with an even head size, not ", kv.sizes());
  return {kv.data_ptr(), int(kv.size(1)), int(kv.size(4))};
}

// The fields of the Python types with these names.
using NormFields = std::optional<std::tuple<Tensor, float, float>>;
using BatchFields = std::tuple<Tensor, Tensor, Tensor, Tensor>;
using HeadsFields = std::tuple<Tensor, std::optional<Tensor>, std::optional<Tensor>, NormFields,
                               NormFields, NormFields>;

Norm norm(const NormFields& fields, int64_t size) {
  if (!fields) return {};
  const auto& [weight, eps, gain] = *fields;
  return {matrix(weight, 1, size), eps, gain};
}

Batch batch(const BatchFields& fields, int64_t rows) {
  const auto& [positions, slots, cache_rows, tables] = fields;
  return {ints(positions, rows), ints(slots, rows), ints(cache_rows, rows), ints(tables, 0),
          tables.size(1)};
}

Tensor begin_step(Backend& backend, const Tensor& tokens, const Tensor& pending,
                  const Packed& packed, float scale, const BatchFields& step, at::ScalarType type) {
  const int64_t rows = tokens.size(0);
  const Weights table = weights(packed, type);
  TORCH_CHECK(!table.groups.size, "an embedding cannot have groups");
  Tensor out = backend.allocate(rows, table.inputs, type);
  backend.launch(rows, BeginStep{ints(tokens, rows), ints(pending, 0), table, scale,
                                 batch(step, rows), matrix(out)});
  return out;
}

Tensor linear(Backend& backend, const Tensor& x, const Packed& packed,
              std::optional<Activation> gate, Optional into) {
  const Weights by = weights(packed, x.scalar_type());
  const int64_t rows = x.size(0), columns = by.outputs / (gate ? 2 : 1);
  TORCH_CHECK(takes(by, x.size(1)), "expected rows of ", by.inputs, ", not ", x.sizes());
  Tensor out = into ? *into : backend.allocate(rows, columns, x.scalar_type());
  backend.launch(rows, Linear{matrix(x), by, gate.has_value(), matrix(out, rows, columns),
                              gate.value_or(Activation{})});
  return out;
}

void add_lora(Backend& backend, const Tensor& product, const Tensor& x, const Tensor& down,
              const Tensor& up, const Tensor& parts, const Tensor& ranks, const Tensor& slots,
              const Tensor& lora_slots) {
  const int64_t rows = x.size(0), part_count = down.size(1), rank = up.size(1);
  for (const Tensor& factor : {down, up}) {
    TORCH_CHECK(factor.is_contiguous() && factor.scalar_type() == x.scalar_type(),
                "expected dense factors of ", x.scalar_type());
  }
  TORCH_CHECK(slots.numel() == rows && parts.numel() == up.size(2) && down.size(2) == rank,
              "factors ", down.sizes(), " and ", up.sizes(), " do not fit ", slots.numel(),
              " rows");
  Tensor reduced = backend.allocate(rows, part_count * rank, at::kFloat);
  backend.launch(rows, AddLora{matrix(product, rows, up.size(2)), matrix(x, rows, down.size(3)),
                               down.data_ptr(), up.data_ptr(), int(part_count), int(rank),
                               parts.data_ptr<int8_t>(), ints(ranks, up.size(0)), ints(slots, rows),
                               ints(lora_slots, 0), reduced.data_ptr<float>()});
}

Tensor activate(Backend& backend, const Tensor& pairs, Activation activation) {
  TORCH_CHECK(pairs.size(1) % kPanel == 0, "expected whole panels, not ", pairs.sizes());
  Tensor out = backend.allocate(pairs.size(0), pairs.size(1) / 2, pairs.scalar_type());
  backend.launch(pairs.size(0), ActivatePairs{matrix(pairs), activation, matrix(out)});
  return out;
}

Tensor moe(Backend& backend, const Tensor& x, const Packed& packed_router,
           const Packed& packed_gate_up, const Packed& packed_down, int count, int chosen,
           bool renormalizes, Optional extra, Activation activation, const Tensor& routed,
           Optional gains) {
  const at::ScalarType type = x.scalar_type();
  const Weights router = weights(packed_router, type);
  TORCH_CHECK(0 < chosen && chosen <= count && count <= router.outputs, "cannot choose ", chosen,
              " of ", count, " experts with a router of ", router.outputs);
  const Weights gate_up = weights(packed_gate_up, type, count);
  const Weights down = weights(packed_down, type, count);
  const int64_t rows = x.size(0), hidden = router.inputs, width = gate_up.outputs / count / 2;
  TORCH_CHECK(2 * width % kPanel == 0 && gate_up.outputs == count * 2 * width &&
                  takes(gate_up, hidden) && takes(down, width) && down.outputs == count * hidden,
              "matrices of ", gate_up.outputs, " and ", down.outputs, " rows are not ", count,
              " experts");
  // An expert's outputs in `down` may start within a panel, at most this far in.
  const int64_t offset = kPanel - std::gcd(hidden, int64_t(kPanel));
  Tensor logits = backend.allocate(rows, count, type);
  Tensor gated = backend.allocate(rows * chosen, width, type);
  Tensor results = backend.allocate(rows * chosen, offset + hidden, type);
  Tensor out = backend.allocate(rows, hidden, type);
  backend.launch(
      rows, Moe{matrix(x, rows, hidden), router, gate_up, down, count, chosen, renormalizes,
                matrix(extra, rows, hidden), matrix(logits), matrix(gated), matrix(results),
                matrix(out), activation, matrix(routed, rows, hidden), matrix(gains, 1, count)});
  return out;
}

// With no norm it only adds, and returns the values.
Tensor add_rms_norm(Backend& backend, const Tensor& values, Optional pending,
                    const NormFields& post_norm, Optional scale, const NormFields& weight) {
  const int64_t rows = values.size(0), columns = values.size(1);
  TORCH_CHECK(pending || !post_norm, "nothing is pending for the post-norm");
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
  TORCH_CHECK(heads > 0 && qkv.size(1) % size == 0, "qkv ", qkv.sizes(), " does not fit the pool");
  const auto table = [&](const Tensor& cos_sin) {
    TORCH_CHECK(cos_sin.is_contiguous() && cos_sin.size(1) * 2 == size, "cos_sin ", cos_sin.sizes(),
                " do not fit the pool");
    return cos_sin.data_ptr<float>();
  };
  Tensor q = backend.allocate(rows, heads * size, qkv.scalar_type());
  backend.launch(rows,
                 RopeAndCache{matrix(qkv), matrix(bias, 1, qkv.size(1)), norm(query_norm, size),
                              norm(key_norm, size), norm(value_norm, size), table(query_cos_sin),
                              key_cos_sin ? table(*key_cos_sin) : nullptr, pool, batch(step, rows),
                              matrix(q)});
  return q.view({rows, heads, size});
}

Tensor attention(Backend& backend, const Tensor& q, const Tensor& kv, const BatchFields& step,
                 std::optional<int64_t> window, Optional sinks) {
  const Cache pool = cache(kv, q.scalar_type());
  TORCH_CHECK(q.dim() == 3 && q.size(1) % pool.heads == 0 && q.size(2) == pool.head_size,
              "queries ", q.sizes(), " do not fit the pool ", kv.sizes());
  const int64_t rows = q.size(0), columns = q.size(1) * q.size(2);
  const int64_t keys = std::min<int64_t>(window.value_or(INT32_MAX), INT32_MAX);
  TORCH_CHECK(keys > 0, "a window holds at least one key, not ", keys);
  Tensor out = backend.allocate(rows, columns, q.scalar_type());
  backend.launch(rows, Attention{matrix(q.view({rows, columns})), pool, batch(step, rows),
                                 int(keys), matrix(sinks, 1, q.size(1)), matrix(out)});
  return out;
}

// `rule` is a `DeltaRule` less its sizes. `states` and `work` are `States` and `StateWork`.
Tensor gated_delta_rule(Backend& backend, const Tensor& x, const Tensor& rates,
                        const std::tuple<Tensor, Tensor, Tensor, NormFields>& rule,
                        const std::tuple<Tensor, Tensor, Tensor, Tensor>& states,
                        const std::tuple<Tensor, Tensor, Tensor>& work) {
  const auto& [filters, decay_logs, step_bias, out_norm] = rule;
  const auto& [matrices, history, recent_inputs, recent_updates] = states;
  const auto& [spans, saves, row_spans] = work;
  const int rows = x.size(0), channels = filters.size(0), taps = filters.size(2);
  const int heads = matrices.size(1), key_size = matrices.size(2), value_size = matrices.size(3);
  const int values = heads * value_size, keys = (channels - values) / 2;
  const int update = keys + values + 4 * heads;
  TORCH_CHECK(out_norm && rates.size(1) >= 2 * heads && history.size(1) == taps - 1 &&
                  recent_inputs.size(1) == kRecentRows && heads % (keys / key_size) == 0,
              "the rates or the states do not fit the filters ", filters.sizes());
  const auto floats = [](const Tensor& tensor, int64_t count) {
    TORCH_CHECK(tensor.is_contiguous() && tensor.numel() >= count, "expected ", count, " floats");
    return tensor.data_ptr<float>();
  };
  const auto flat = [](const Tensor& tensor, int columns) {
    const int64_t count = tensor.size(0) * tensor.size(1);
    return matrix(tensor.view({count, columns}), count, columns);
  };
  Tensor updates = backend.allocate(rows, update + keys, at::kFloat);
  Tensor out = backend.allocate(rows, values, x.scalar_type());
  backend.launch(rows, GatedDeltaRule{keys / key_size,
                                      heads,
                                      key_size,
                                      value_size,
                                      taps,
                                      matrix(x, rows, channels + values),
                                      matrix(rates, rows, rates.size(1)),
                                      floats(filters, 0),
                                      floats(decay_logs, heads),
                                      floats(step_bias, heads),
                                      norm(out_norm, value_size),
                                      floats(matrices, 0),
                                      flat(history, channels),
                                      flat(recent_inputs, channels),
                                      flat(recent_updates, update),
                                      reinterpret_cast<const StateSpan*>(ints(spans, 0)),
                                      int(spans.size(0)),
                                      reinterpret_cast<const StateSave*>(ints(saves, 0)),
                                      ints(row_spans, rows),
                                      matrix(updates),
                                      matrix(out)});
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

void sample(Backend& backend, const Tensor& logits, const Tensor& settings,
            const Tensor& last_tokens, const Tensor& out,
            const std::optional<std::tuple<Tensor, Tensor, Tensor, Tensor>>& state) {
  const int64_t rows = logits.size(0);
  LogitsProcessors processors = {};
  if (state) {
    const auto& [histories, biases, stamps, masks] = *state;
    TORCH_CHECK(masks.size(1) * 32 >= logits.size(1), "a mask is narrower than the logits");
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
  Tensor values = backend.allocate(rows, 1, at::kFloat).view({rows});
  Tensor top_ids = backend.allocate(rows, count, at::kInt);
  Tensor top_values = backend.allocate(rows, count, at::kFloat);
  backend.launch(rows, LogProbabilities{matrix(logits), ints(chosen, rows), int(count),
                                        values.data_ptr<float>(), ints(top_ids, 0),
                                        top_values.data_ptr<float>()});
  return {values, top_ids, top_values};
}

TORCH_LIBRARY(pelton_cpu, library) {
  define_op(library, "instruction_sets", instruction_sets);
  define_op(library, "open_backend", open_backend);
  define_op(library, "begin_capture", begin_capture);
  define_op(library, "end_capture", end_capture);
  define_op(library, "replay", replay);
  define_op(library, "begin_step", begin_step);
  define_op(library, "linear", linear);
  define_op(library, "add_lora", add_lora);
  define_op(library, "activate", activate);
  define_op(library, "moe", moe);
  define_op(library, "add_rms_norm", add_rms_norm);
  define_op(library, "gate_ple", gate_ple);
  define_op(library, "copy_rows", copy_rows);
  define_op(library, "cap_logits", cap_logits);
  define_op(library, "rope_and_cache", rope_and_cache);
  define_op(library, "attention", attention);
  define_op(library, "gated_delta_rule", gated_delta_rule);
  define_op(library, "sigmoid_gate", sigmoid_gate);
  define_op(library, "sample", sample);
  define_op(library, "log_probabilities", log_probabilities);
}

}  // namespace
}  // namespace pelton
