// All that the bindings use of torch. It is the stable ABI, so one build serves every later
// release.
#pragma once

#define TORCH_TARGET_VERSION 0x020B000000000000  // 2.11

#include <torch/csrc/stable/library.h>
#include <torch/csrc/stable/ops.h>
#include <torch/csrc/stable/tensor.h>

#include <string>
#include <vector>

namespace pelton {

using torch::headeronly::ScalarType;
using torch::stable::Tensor;
using Sizes = torch::headeronly::IntHeaderOnlyArrayRef;

// This and `reshaped` call the C functions, since torch::stable's look their op up by name each
// time.
inline Tensor empty_matrix(int64_t rows, int64_t columns, ScalarType type, int32_t device_type) {
  const int64_t sizes[] = {rows, columns}, strides[] = {std::max<int64_t>(columns, 1), 1};
  const auto dtype = torch::stable::detail::to<int32_t>(torch::stable::detail::from(type));
  const int32_t current_device = -1;
  AtenTensorHandle handle;
  const auto failed =
      aoti_torch_empty_strided(2, sizes, strides, dtype, device_type, current_device, &handle);
  STD_TORCH_CHECK(!failed, "out of memory for ", rows, " by ", columns, " values of ", type);
  return Tensor(handle);
}

inline int64_t storage_bytes(const Tensor& tensor) {
  int64_t bytes;
  TORCH_ERROR_CODE_CHECK(aoti_torch_get_storage_size(tensor.get(), &bytes));
  return bytes;
}

// For messages.
inline std::string listed(Sizes values) {
  std::string text;
  for (const int64_t value : values) text += (text.empty() ? "" : ", ") + std::to_string(value);
  return "[" + text + "]";
}

inline std::string shape(const Tensor& tensor) { return listed(tensor.sizes()); }

// Of a dense tensor.
inline Tensor reshaped(const Tensor& tensor, Sizes sizes) {
  std::vector<int64_t> strides(sizes.size());
  int64_t count = 1;
  for (size_t i = sizes.size(); i--; count *= sizes[i]) strides[i] = std::max<int64_t>(count, 1);
  STD_TORCH_CHECK(tensor.is_contiguous() && tensor.numel() == count, "expected a dense tensor of ",
                  listed(sizes), ", not ", shape(tensor));
  AtenTensorHandle handle;
  TORCH_ERROR_CODE_CHECK(aoti_torch__reinterpret_tensor(tensor.get(), sizes.size(), sizes.data(),
                                                        strides.data(), 0, &handle));
  return Tensor(handle);
}

}  // namespace pelton
