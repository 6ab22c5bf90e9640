// The binding's view of torch's tensors.
#pragma once

#define USE_CUDA  // torch's headers then declare its streams

#include "../bind.h"
#include "launchers.h"

namespace pelton {

// The dtype of a tensor that holds values of type T. A struct travels as int32 words.
template <class T>
constexpr ScalarType dtype_of() {
  if (std::is_same_v<T, bf16>) return ScalarType::BFloat16;
  if (std::is_same_v<T, fp8>) return ScalarType::Float8_e4m3fn;
  if (std::is_same_v<T, float> || std::is_same_v<T, float2>) return ScalarType::Float;
  if (std::is_same_v<T, uint8_t> || std::is_same_v<T, char>) return ScalarType::Byte;
  if (std::is_same_v<T, int8_t>) return ScalarType::Char;
  if (std::is_same_v<T, bool>) return ScalarType::Bool;
  return ScalarType::Int;
}

// A tensor argument. It converts to a pointer, once its device, dtype and layout are checked.
class Array {
 public:
  explicit Array(const Tensor* tensor) : tensor_(tensor) {}

  int size(int dimension) const { return int(tensor_->size(dimension)); }
  int64_t count() const { return tensor_->numel(); }
  int64_t row_stride() const { return tensor_->stride(0); }

  template <class T>
  bool holds() const {
    return tensor_->scalar_type() == dtype_of<std::remove_const_t<T>>();
  }

  template <class T>
  operator T*() const {
    return tensor_ ? checked<T>(tensor_->is_cuda() && tensor_->is_contiguous()) : nullptr;
  }

  template <class T>
  T* as() const {
    return *this;
  }

  // For a kernel that takes the row stride, and reads 8 values at a time.
  template <class T>
  T* strided() const {
    return checked<T>(tensor_->is_cuda() && tensor_->stride(1) == 1 && row_stride() % 8 == 0);
  }

  template <class T>
  T* on_host() const {
    return checked<T>(tensor_->is_cpu() && tensor_->is_contiguous());
  }

 protected:
  const Tensor* tensor_;

 private:
  template <class T>
  T* checked(bool has_layout) const {
    STD_TORCH_CHECK(has_layout && holds<T>(), "expected a dense tensor of ",
                    dtype_of<std::remove_const_t<T>>(), ", not ", tensor_->scalar_type(),
                    tensor_->is_cpu() ? " on the CPU" : "", " with sizes ", shape(*tensor_),
                    " and strides ", listed(tensor_->strides()));
    return static_cast<T*>(tensor_->data_ptr());
  }
};

// A tensor or None, which converts to a null pointer.
struct MaybeArray : Array {
  using Array::Array;
  bool exists() const { return tensor_; }
};

template <>
inline constexpr auto kFrom<Array> = +[](const Tensor& tensor) { return Array(&tensor); };

template <>
inline constexpr auto kFrom<MaybeArray> =
    +[](const std::optional<Tensor>& tensor) { return MaybeArray(tensor ? &*tensor : nullptr); };

template <class T>
constexpr auto kFrom<T*> = +[](Array array) { return array.as<T>(); };

template <class T>
constexpr auto kFrom<OrNull<T>> = +[](MaybeArray array) { return OrNull<T>{array}; };

// Memory for a launch. As with any tensor, later launches on the stream may take it once it is
// freed.
template <class T>
class Workspace {
 public:
  explicit Workspace(int64_t count)
      : tensor_(empty_matrix(1, count, dtype_of<T>(), aoti_torch_device_type_cuda())) {}
  T* data() const { return static_cast<T*>(tensor_.data_ptr()); }

 private:
  Tensor tensor_;
};

}  // namespace pelton
