// How an op's arguments cross the stable ABI, which has no tuples. library.py is the other end.
//
// Python flattens them in order. Tensors, strings and dtypes become the op's first arguments, its
// "objects". Numbers are packed into its last, 8 bytes each, which is quicker than passing each. An
// optional is a number that says whether it is there, and then its value or a blank of that size.
#pragma once

#include <cstring>
#include <optional>
#include <tuple>
#include <vector>

#include "stable.h"

namespace pelton {

template <class T>
constexpr const char* schema_type() {
  if constexpr (std::is_void_v<T>) {
    return "()";
  } else if constexpr (std::is_same_v<T, Tensor>) {
    return "Tensor";
  } else if constexpr (std::is_same_v<T, bool>) {
    return "bool";
  } else if constexpr (std::is_same_v<T, int64_t>) {
    return "int";
  } else if constexpr (std::is_same_v<T, std::vector<Tensor>>) {
    return "Tensor[]";
  } else if constexpr (std::is_same_v<T, std::vector<int64_t>>) {
    return "int[]";
  } else {
    static_assert(std::is_same_v<T, std::vector<std::string>>, "an op cannot return this type");
    return "str[]";
  }
}

// Takes a call's arguments from torch's stack, and with them their ownership.
class Reader {
 public:
  Reader(const StableIValue* stack, int objects, int numbers)
      : objects_(stack), packed_(reinterpret_cast<StringHandle>(stack[objects])) {
    STD_TORCH_CHECK(packed_.size() == 8 * size_t(numbers), "call the op through library.py");
    numbers_ = packed_.data();
  }

  template <class T>
  T object() {
    if constexpr (std::is_same_v<T, std::string>) {
      const Text text(reinterpret_cast<StringHandle>(*objects_++));
      return std::string(text.data(), text.size());
    } else {
      return torch::stable::detail::to<T>(*objects_++);
    }
  }

  template <class T>
  T number() {
    T value;
    std::memcpy(&value, numbers_, 8);
    numbers_ += 8;
    return value;
  }

  // Past a blank, which owns nothing.
  void skip(int objects, int numbers) {
    objects_ += objects;
    numbers_ += 8 * numbers;
  }

 private:
  // torch's own conversion to std::string leaks a copy.
  class Text {
   public:
    explicit Text(StringHandle handle) : handle_(handle, torch_delete_string) {
      TORCH_ERROR_CODE_CHECK(torch_string_c_str(handle, &data_));
      TORCH_ERROR_CODE_CHECK(torch_string_length(handle, &size_));
    }
    const char* data() const { return data_; }
    size_t size() const { return size_; }

   private:
    std::unique_ptr<StringOpaque, decltype(&torch_delete_string)> handle_;
    const char* data_;
    size_t size_;
  };

  const StableIValue* objects_;
  Text packed_;
  const char* numbers_;
};

// `layout` is a Python literal: a format of `struct` for a number, 'o' for an object, a tuple for
// a tuple, and a list of one for an optional.
template <class T>
struct Wire;

template <class Stored>
struct NumberWire {
  static constexpr int kObjects = 0, kNumbers = 1;
  static std::string layout() { return std::is_integral_v<Stored> ? "'q'" : "'d'"; }
  static void list_objects(std::vector<const char*>&) {}
  static Stored read(Reader& reader) { return reader.number<Stored>(); }
};

template <>
struct Wire<int64_t> : NumberWire<int64_t> {};

template <>
struct Wire<double> : NumberWire<double> {};

template <>
struct Wire<bool> : NumberWire<int64_t> {
  static std::string layout() { return "'?7x'"; }
  static bool read(Reader& reader) { return reader.number<int64_t>(); }
};

template <class T>
struct ObjectWire {
  static constexpr int kObjects = 1, kNumbers = 0;
  static std::string layout() { return "'o'"; }
  static void list_objects(std::vector<const char*>& types) { types.push_back(Wire<T>::kType); }
  static T read(Reader& reader) { return reader.object<T>(); }
};

template <>
struct Wire<std::string> : ObjectWire<std::string> {
  static constexpr const char* kType = "str";
};

template <>
struct Wire<ScalarType> : ObjectWire<ScalarType> {
  static constexpr const char* kType = "ScalarType";
};

template <>
struct Wire<std::optional<Tensor>> : ObjectWire<std::optional<Tensor>> {
  static constexpr const char* kType = "Tensor?";
};

// Any tensor may be part of a blank, so the schema lets each be None.
template <>
struct Wire<Tensor> : Wire<std::optional<Tensor>> {
  static Tensor read(Reader& reader) {
    auto tensor = reader.object<std::optional<Tensor>>();
    STD_TORCH_CHECK(tensor, "expected a tensor, not None");
    return std::move(*tensor);
  }
};

template <class T>
struct Wire<std::optional<T>> {
  static constexpr int kObjects = Wire<T>::kObjects, kNumbers = 1 + Wire<T>::kNumbers;
  static std::string layout() { return "[" + Wire<T>::layout() + "]"; }
  static void list_objects(std::vector<const char*>& types) { Wire<T>::list_objects(types); }
  static std::optional<T> read(Reader& reader) {
    if (reader.number<int64_t>()) return Wire<T>::read(reader);
    reader.skip(Wire<T>::kObjects, Wire<T>::kNumbers);
    return std::nullopt;
  }
};

template <class... Parts>
struct Wire<std::tuple<Parts...>> {
  static constexpr int kObjects = (0 + ... + Wire<Parts>::kObjects);
  static constexpr int kNumbers = (0 + ... + Wire<Parts>::kNumbers);
  static std::string layout() {
    return (std::string("(") + ... + (Wire<Parts>::layout() + ",")) + ")";
  }
  static void list_objects([[maybe_unused]] std::vector<const char*>& types) {
    (Wire<Parts>::list_objects(types), ...);
  }
  static std::tuple<Parts...> read([[maybe_unused]] Reader& reader) {
    return std::tuple<Parts...>{Wire<Parts>::read(reader)...};  // braces keep the order
  }
};

}  // namespace pelton
