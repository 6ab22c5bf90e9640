// torch.ops.pelton_cpu: checks each op's tensors, then runs its kernel or records the call.
#include <ATen/ops/empty.h>
#include <ATen/ops/from_blob.h>
#include <torch/library.h>

#include <functional>
#include <numeric>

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
  void launch(Kernel<Arguments> kernel, const Arguments& arguments, int64_t rows) {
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

template <class T = Backend>
T& from_handle(const Tensor& handle) {
  TORCH_CHECK(handle.numel() == sizeof(T), "not a handle of this kind");
  return *static_cast<T*>(handle.data_ptr());
}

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

void begin_capture(const Tensor& handle) { from_handle(handle).graph = std::make_unique<Graph>(); }

Tensor end_capture(const Tensor& handle) {
  TORCH_CHECK(from_handle(handle).graph, "nothing is being captured");
  return to_handle(std::move(from_handle(handle).graph));
}

void replay(const Tensor& handle, const Tensor& captured, int64_t rows) {
  Backend& backend = from_handle(handle);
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

Norm norm(Optional weight, double eps, double gain, int64_t size) {
  return {matrix(weight, 1, size), float(eps), float(gain)};
}

using Numbers = at::ArrayRef<double>;

Activation activation(Numbers fields) {
  TORCH_CHECK(fields.size() == 4, "an activation is four numbers");
  return {float(fields[0]), float(fields[1]), float(fields[2]), float(fields[3])};
}

// positions, slots, cache_rows and block_tables.
Batch batch(at::TensorList tensors, int64_t rows) {
  TORCH_CHECK(tensors.size() == 4, "a batch is four tensors");
  return {ints(tensors[0], rows), ints(tensors[1], rows), ints(tensors[2], rows),
          ints(tensors[3], 0), tensors[3].size(1)};
}

Tensor begin_step(const Tensor& handle, const Tensor& tokens, const Tensor& last_tokens,
                  const Packed& packed, double scale, at::TensorList step, at::ScalarType type) {
  Backend& backend = from_handle(handle);
  const int64_t rows = tokens.size(0);
  const Weights table = weights(packed, type);
  TORCH_CHECK(!table.groups.size, "an embedding cannot have groups");
  Tensor out = backend.allocate(rows, table.inputs, type);
  backend.launch(backend.kernels.begin_step,
                 {ints(tokens, rows), ints(last_tokens, 0), table, float(scale), batch(step, rows),
                  matrix(out)},
                 rows);
  return out;
}

Tensor linear(const Tensor& handle, const Tensor& x, const Packed& packed,
              std::optional<Numbers> gate, Optional into) {
  Backend& backend = from_handle(handle);
  const bool gated = gate.has_value();
  const Weights by = weights(packed, x.scalar_type());
  const int64_t rows = x.size(0), columns = by.outputs / (gated ? 2 : 1);
  TORCH_CHECK(takes(by, x.size(1)), "expected rows of ", by.inputs, ", not ", x.sizes());
  Tensor out = into ? *into : backend.allocate(rows, columns, x.scalar_type());
  backend.launch(
      backend.kernels.linear,
      {matrix(x), by, gated, matrix(out, rows, columns), gated ? activation(*gate) : Activation{}},
      rows);
  return out;
}

void add_lora(const Tensor& handle, const Tensor& product, const Tensor& x, const Tensor& down,
              const Tensor& up, const Tensor& parts, const Tensor& ranks, const Tensor& slots,
              const Tensor& lora_slots) {
  Backend& backend = from_handle(handle);
  const int64_t rows = x.size(0), part_count = down.size(1), rank = up.size(1);
  for (const Tensor& factor : {down, up}) {
    TORCH_CHECK(factor.is_contiguous() && factor.scalar_type() == x.scalar_type(),
                "expected dense factors of ", x.scalar_type());
  }
  TORCH_CHECK(slots.numel() == rows && parts.numel() == up.size(2) && down.size(2) == rank,
              "factors ", down.sizes(), " and ", up.sizes(), " do not fit ", slots.numel(),
              " rows");
  Tensor reduced = backend.allocate(rows, part_count * rank, at::kFloat);
  backend.launch(
      backend.kernels.add_lora,
      {matrix(product, rows, up.size(2)), matrix(x, rows, down.size(3)), down.data_ptr(),
       up.data_ptr(), int(part_count), int(rank), parts.data_ptr<int8_t>(), ints(ranks, up.size(0)),
       ints(slots, rows), ints(lora_slots, 0), reduced.data_ptr<float>()},
      rows);
}

Tensor activate(const Tensor& handle, const Tensor& pairs, Numbers fields) {
  Backend& backend = from_handle(handle);
  TORCH_CHECK(pairs.size(1) % kPanel == 0, "expected whole panels, not ", pairs.sizes());
  Tensor out = backend.allocate(pairs.size(0), pairs.size(1) / 2, pairs.scalar_type());
  backend.launch(backend.kernels.activate_pairs, {matrix(pairs), activation(fields), matrix(out)},
                 pairs.size(0));
  return out;
}

Tensor moe(const Tensor& handle, const Tensor& x, const Packed& packed_router,
           const Packed& packed_gate_up, const Packed& packed_down, int64_t count, int64_t chosen,
           bool renormalizes, Optional extra, Numbers gate, const Tensor& routed, Optional gains) {
  Backend& backend = from_handle(handle);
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
      backend.kernels.moe,
      {matrix(x, rows, hidden), router, gate_up, down, int(count), int(chosen), renormalizes,
       matrix(extra, rows, hidden), matrix(logits), matrix(gated), matrix(results), matrix(out),
       activation(gate), matrix(routed, rows, hidden), matrix(gains, 1, count)},
      rows);
  return out;
}

// With no weight it only adds, and returns the values.
Tensor add_rms_norm(const Tensor& handle, const Tensor& values, Optional pending,
                    Optional post_norm, double post_eps, double post_gain, Optional scale,
                    Optional weight, double eps, double gain) {
  Backend& backend = from_handle(handle);
  const int64_t rows = values.size(0), columns = values.size(1);
  TORCH_CHECK(pending || !post_norm, "nothing is pending for the post_norm norm");
  Tensor out = weight ? backend.allocate(rows, columns, values.scalar_type()) : values;
  backend.launch(backend.kernels.add_rms_norm,
                 {matrix(values), matrix(pending, rows, columns),
                  norm(post_norm, post_eps, post_gain, columns), matrix(scale, 1, 1),
                  norm(weight, eps, gain, columns), weight ? matrix(out) : Matrix{}},
                 rows);
  return out;
}

Tensor gate_ple(const Tensor& handle, const Tensor& gate, const Tensor& projected,
                const Tensor& looked_up, const Tensor& weight, double eps, double gain,
                Numbers fields) {
  Backend& backend = from_handle(handle);
  const int64_t rows = gate.size(0), columns = gate.size(1);
  Tensor out = backend.allocate(rows, columns, gate.scalar_type());
  backend.launch(backend.kernels.gate_ple,
                 {matrix(gate), matrix(projected, rows, columns), matrix(looked_up, rows, columns),
                  norm(weight, eps, gain, columns), activation(fields), matrix(out)},
                 rows);
  return out;
}

void cap_logits(const Tensor& handle, const Tensor& logits, double cap) {
  Backend& backend = from_handle(handle);
  backend.launch(backend.kernels.cap_logits, {matrix(logits), float(cap)}, logits.size(0));
}

Tensor rope_and_cache(const Tensor& handle, const Tensor& qkv, const Tensor& query_cos_sin,
                      Optional key_cos_sin, Optional bias, Optional query_norm, double query_eps,
                      double query_gain, Optional key_norm, double key_eps, double key_gain,
                      Optional value_norm, double value_eps, double value_gain, const Tensor& kv,
                      at::TensorList step) {
  Backend& backend = from_handle(handle);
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
  backend.launch(
      backend.kernels.rope_and_cache,
      {matrix(qkv), matrix(bias, 1, qkv.size(1)), norm(query_norm, query_eps, query_gain, size),
       norm(key_norm, key_eps, key_gain, size), norm(value_norm, value_eps, value_gain, size),
       table(query_cos_sin), key_cos_sin ? table(*key_cos_sin) : nullptr, pool, batch(step, rows),
       matrix(q)},
      rows);
  return q.view({rows, heads, size});
}

Tensor attention(const Tensor& handle, const Tensor& q, const Tensor& kv, at::TensorList step,
                 std::optional<int64_t> window, Optional sinks) {
  Backend& backend = from_handle(handle);
  const Cache pool = cache(kv, q.scalar_type());
  TORCH_CHECK(q.dim() == 3 && q.size(1) % pool.heads == 0 && q.size(2) == pool.head_size,
              "queries ", q.sizes(), " do not fit the pool ", kv.sizes());
  const int64_t rows = q.size(0), columns = q.size(1) * q.size(2);
  const int64_t keys = std::min<int64_t>(window.value_or(INT32_MAX), INT32_MAX);
  TORCH_CHECK(keys > 0, "a window holds at least one key, not ", keys);
  Tensor out = backend.allocate(rows, columns, q.scalar_type());
  backend.launch(backend.kernels.attention,
                 {matrix(q.view({rows, columns})), pool, batch(step, rows), int(keys),
                  matrix(sinks, 1, q.size(1)), matrix(out)},
                 rows);
  return out;
}

// `rule`, `states` and `work` hold the tensors of the Python types of those names, in order.
Tensor gated_delta_rule(const Tensor& handle, const Tensor& x, const Tensor& rates,
                        at::TensorList rule, double eps, at::TensorList states,
                        at::TensorList work) {
  Backend& backend = from_handle(handle);
  TORCH_CHECK(rule.size() == 4 && states.size() == 4 && work.size() == 3);
  const int rows = x.size(0), channels = rule[0].size(0), taps = rule[0].size(2);
  const int heads = states[0].size(1), key_size = states[0].size(2), value_size = states[0].size(3);
  const int values = heads * value_size, keys = (channels - values) / 2;
  const int update = keys + values + 4 * heads;
  TORCH_CHECK(rates.size(1) >= 2 * heads && states[1].size(1) == taps - 1 &&
                  states[2].size(1) == kRecentRows && heads % (keys / key_size) == 0,
              "the rates or the states do not fit the filters ", rule[0].sizes());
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
  backend.launch(backend.kernels.gated_delta_rule,
                 {keys / key_size,
                  heads,
                  key_size,
                  value_size,
                  taps,
                  matrix(x, rows, channels + values),
                  matrix(rates, rows, rates.size(1)),
                  floats(rule[0], 0),
                  floats(rule[1], heads),
                  floats(rule[2], heads),
                  Norm{matrix(rule[3], 1, value_size), float(eps), 1},
                  floats(states[0], 0),
                  flat(states[1], channels),
                  flat(states[2], channels),
                  flat(states[3], update),
                  reinterpret_cast<const StateSpan*>(ints(work[0], 0)),
                  int(work[0].size(0)),
                  reinterpret_cast<const StateSave*>(ints(work[1], 0)),
                  ints(work[2], rows),
                  matrix(updates),
                  matrix(out)},
                 rows);
  return out;
}

Tensor sigmoid_gate(const Tensor& handle, const Tensor& x, const Tensor& gates, bool per_row) {
  Backend& backend = from_handle(handle);
  const int64_t rows = x.size(0), columns = x.size(1);
  Tensor out = backend.allocate(rows, columns, x.scalar_type());
  backend.launch(
      backend.kernels.sigmoid_gate,
      {matrix(x), matrix(gates, rows, per_row ? gates.size(1) : columns), per_row, matrix(out)},
      rows);
  return out;
}

void sample(const Tensor& handle, const Tensor& logits, const Tensor& settings,
            const Tensor& last_tokens, const Tensor& out, at::TensorList state) {
  Backend& backend = from_handle(handle);
  const int64_t rows = logits.size(0);
  LogitsProcessors processors = {};
  if (!state.empty()) {
    TORCH_CHECK(state.at(3).size(1) * 32 >= logits.size(1), "a mask is narrower than the logits");
    processors = {ints(state[0], 0),
                  reinterpret_cast<const Bias*>(ints(state[1], 0)),
                  reinterpret_cast<const uint64_t*>(ints(state[2], 0)),
                  ints(state[3], 0),
                  state[0].size(1),
                  state[1].size(1),
                  state[3].size(1)};
  }
  const int32_t* packed_settings = ints(settings, rows * sizeof(SamplingRow) / sizeof(int32_t));
  backend.launch(backend.kernels.sample,
                 {matrix(logits), reinterpret_cast<const SamplingRow*>(packed_settings), processors,
                  ints(last_tokens, 0), ints(out, rows)},
                 rows);
}

std::vector<Tensor> log_probabilities(const Tensor& handle, const Tensor& logits,
                                      const Tensor& chosen, int64_t count) {
  Backend& backend = from_handle(handle);
  const int64_t rows = logits.size(0);
  count = std::min(count, logits.size(1));
  Tensor values = backend.allocate(rows, 1, at::kFloat).view({rows});
  Tensor top_ids = backend.allocate(rows, count, at::kInt);
  Tensor top_values = backend.allocate(rows, count, at::kFloat);
  backend.launch(backend.kernels.log_probabilities,
                 {matrix(logits), ints(chosen, rows), int(count), values.data_ptr<float>(),
                  ints(top_ids, 0), top_values.data_ptr<float>()},
                 rows);
  return {values, top_ids, top_values};
}

TORCH_LIBRARY(pelton_cpu, library) {
  library.def("instruction_sets", instruction_sets);
  library.def("open_backend", open_backend);
  library.def("begin_capture", begin_capture);
  library.def("end_capture", end_capture);
  library.def("replay", replay);
  library.def("begin_step", begin_step);
  library.def("linear", linear);
  library.def("add_lora", add_lora);
  library.def("activate", activate);
  library.def("moe", moe);
  library.def("add_rms_norm", add_rms_norm);
  library.def("gate_ple", gate_ple);
  library.def("cap_logits", cap_logits);
  library.def("rope_and_cache", rope_and_cache);
  library.def("attention", attention);
  library.def("gated_delta_rule", gated_delta_rule);
  library.def("sigmoid_gate", sigmoid_gate);
  library.def("sample", sample);
  library.def("log_probabilities", log_probabilities);
}

}  // namespace
}  // namespace pelton
