// Checks an op's tensors, and makes the kernels' arguments of them.
#pragma once

#include "../bind.h"
#include "common/arguments.h"

namespace pelton {

using Optional = const std::optional<Tensor>&;

inline Type float_type(const Tensor& tensor) {
  if (tensor.scalar_type() == ScalarType::BFloat16) return Type::bfloat16;
  STD_TORCH_CHECK(tensor.scalar_type() == ScalarType::Float, "expected bfloat16 or float32, not ",
                  tensor.scalar_type());
  return Type::float32;
}

inline Matrix matrix(Optional tensor, int64_t rows, int64_t columns) {
  if (!tensor) return {};
  const Tensor& t = *tensor;
  const bool fits = t.dim() == 2 ? t.size(0) == rows : t.dim() == 1 && rows == 1;
  STD_TORCH_CHECK(
      t.is_cpu() && fits && t.size(-1) == columns && (t.stride(-1) == 1 || columns == 1),
      "expected ", rows, " dense rows of ", columns, " on the CPU, not ", shape(t));
  return {t.data_ptr(), float_type(t), t.stride(0), int(columns)};
}

inline Matrix matrix(const Tensor& tensor) {
  return matrix(tensor, tensor.size(0), tensor.size(1));
}

inline int32_t* ints(const Tensor& tensor, int64_t count) {
  STD_TORCH_CHECK(tensor.is_cpu() && tensor.is_contiguous() && tensor.numel() >= count, "expected ",
                  count, " dense integers on the CPU, not ", shape(tensor));
  return tensor.mutable_data_ptr<int32_t>();
}

// A `Weight`: its values, scales, bias, group, `Format` if it has groups, zeros, order and row
// scales.
using Packed = std::tuple<Tensor, std::optional<Tensor>, std::optional<Tensor>, int64_t, int64_t,
                          std::optional<Tensor>, std::optional<Tensor>, std::optional<Tensor>>;

template <class T = void>
const T* packed_part(Optional part, ScalarType type, int64_t count) {
  if (!part) return nullptr;
  STD_TORCH_CHECK(part->is_contiguous() && part->scalar_type() == type && part->numel() == count,
                  "the weights have not been packed for these activations");
  return static_cast<const T*>(part->data_ptr());
}

// For activations of this type.
inline Weights weights(const Packed& packed, ScalarType type, int64_t experts = 1) {
  const auto& [values, scales, bias, group, format_number, zeros, order, row_scales] = packed;
  const Format format = Format(format_number);
  const int codes = group && format != Format::int8 && format != Format::fp8 ? 2 : 1;
  const int64_t outputs = (values.size(0) + kPanel - 1) / kPanel * kPanel;
  const int64_t columns = values.size(1) * codes, inputs = (columns + kPanel - 1) / kPanel * kPanel;
  const int64_t row_bytes = inputs * values.element_size() / codes;
  STD_TORCH_CHECK(values.stride(0) == 0 && storage_bytes(values) == outputs * row_bytes,
                  "the weights have not been packed");
  const bool in_bytes = values.scalar_type() == (group ? ScalarType::Byte : ScalarType::Char);
  STD_TORCH_CHECK(in_bytes || (!group && values.scalar_type() == type), "cannot multiply ", type,
                  " by ", values.scalar_type());
  Weights found{static_cast<const char*>(values.data_ptr()),
                in_bytes ? Type::int8 : float_type(values),
                int(values.size(0)),
                int(columns),
                kPanel * row_bytes,
                packed_part<float>(group ? row_scales : scales, ScalarType::Float, outputs),
                packed_part<float>(bias, ScalarType::Float, outputs)};
  if (!group) return found;
  const bool is_whole = format == Format::nvfp4 ? group == kPanel / 2 : group % kPanel == 0;
  STD_TORCH_CHECK(scales && group > 0 && is_whole, "cannot take groups of ", group);
  const int64_t count = outputs * ((columns + group - 1) / group);
  if (format != Format::int4 && format != Format::int8)
    type = codes == 2 ? ScalarType::Byte : ScalarType::Float;
  found.groups = {int(group), format, packed_part(scales, type, count),
                  packed_part<uint8_t>(zeros, ScalarType::Byte, count),
                  packed_part<int32_t>(order, ScalarType::Int, experts * inputs)};
  return found;
}

inline bool takes(const Weights& weights, int64_t inputs) {
  return weights.groups.order || weights.inputs == inputs;
}

inline Cache cache(const Tensor& kv, ScalarType type) {
  STD_TORCH_CHECK(kv.is_cpu() && kv.is_contiguous() && kv.scalar_type() == type && kv.dim() == 5 &&
                      kv.size(2) == 2 && kv.size(3) == kPageTokens && kv.size(4) % 2 == 0,
                  "expected a dense ", type, " pool with an even head size, not ", shape(kv));
  return {kv.data_ptr(), int(kv.size(1)), int(kv.size(4))};
}

// The fields of the Python types with these names.
using NormFields = std::optional<std::tuple<Tensor, float, float>>;
using BatchFields = std::tuple<Tensor, Tensor, Tensor, Tensor>;
using HeadsFields = std::tuple<Tensor, std::optional<Tensor>, std::optional<Tensor>, NormFields,
                               NormFields, NormFields>;

inline Norm norm(const NormFields& fields, int64_t size) {
  if (!fields) return {};
  const auto& [weight, eps, gain] = *fields;
  return {matrix(weight, 1, size), eps, gain};
}

inline Batch batch(const BatchFields& fields, int64_t rows) {
  const auto& [positions, slots, cache_rows, tables] = fields;
  return {ints(positions, rows), ints(slots, rows), ints(cache_rows, rows), ints(tables, 0),
          tables.size(1)};
}

}  // namespace pelton
