// Registers a C++ function as a torch op, through torch's stable ABI. The op's schema follows from
// the function's signature.
//
// Tensors, numbers, strings, dtypes, and optionals and tuples of those are passed as they are. For
// any other type T, `kFrom<T>` is a function that makes a T. Python passes that function's
// parameter, or a tuple if it has several. Those parameters are converted by the same rule, so a
// struct can hold other structs.
#pragma once

#include "shared.h"
#include "wire.h"

namespace pelton {

template <class T>
constexpr auto kFrom = nullptr;

template <>
inline constexpr auto kFrom<int> = +[](int64_t value) { return int(value); };

template <>
inline constexpr auto kFrom<float> = +[](double value) { return float(value); };

// `Passed` is what Python passes for a T, and `convert` makes the T of it.
template <class T, class Maker = std::decay_t<decltype(kFrom<T>)>>
struct Argument {
  using Passed = T;
  static const T& convert(const T& passed) { return passed; }
};

template <class T>
using PassedFor = typename Argument<std::decay_t<T>>::Passed;

template <class T>
decltype(auto) convert(const PassedFor<T>& passed) {
  return Argument<std::decay_t<T>>::convert(passed);
}

template <class T, class Made, class Part>
struct Argument<T, Made (*)(Part)> {
  using Passed = PassedFor<Part>;
  static Made convert(const Passed& passed) { return kFrom<T>(pelton::convert<Part>(passed)); }
};

template <class T, class Made, class... Parts>
struct Argument<T, Made (*)(Parts...)> {
  using Passed = std::tuple<PassedFor<Parts>...>;
  static Made convert(const Passed& passed) {
    const auto make = [](const auto&... parts) {
      return kFrom<T>(pelton::convert<Parts>(parts)...);
    };
    return std::apply(make, passed);
  }
};

// Makes a T that has just these fields.
template <class T, class... Fields>
T from_fields(Fields... fields) {
  return {std::move(fields)...};
}

template <class... Fields>
constexpr auto kFrom<std::tuple<Fields...>> = from_fields<std::tuple<Fields...>, Fields...>;

template <>
inline constexpr auto kFrom<Activation> = from_fields<Activation, float, float, float, float>;

template <>
inline constexpr auto kFrom<Pointwise> = +[](int64_t number) { return Pointwise(number); };

template <class T>
struct Argument<std::optional<T>, std::nullptr_t> {
  using Passed = std::optional<PassedFor<T>>;
  static decltype(auto) convert(const Passed& passed) {
    // A tensor stays where it is, so that a view of it can outlive the conversion.
    if constexpr (std::is_same_v<PassedFor<T>, T>) {
      return passed;
    } else {
      return passed ? std::optional<T>(pelton::convert<T>(*passed)) : std::nullopt;
    }
  }
};

template <auto function, class = decltype(function)>
struct Op;

template <auto function, class Result, class... Parameters>
struct Op<function, Result (*)(Parameters...)> {
  using Arguments = Wire<std::tuple<PassedFor<Parameters>...>>;

  static Result run(const PassedFor<Parameters>&... passed) {
    return function(convert<Parameters>(passed)...);
  }

  static void call(StableIValue* stack, uint64_t, uint64_t) {
    Reader reader(stack, Arguments::kObjects, Arguments::kNumbers);
    const auto passed = Arguments::read(reader);
    if constexpr (std::is_void_v<Result>) {
      std::apply(run, passed);
    } else {
      stack[0] = torch::stable::detail::from(std::apply(run, passed));
    }
  }

  static void layout(StableIValue* stack, uint64_t, uint64_t) {
    stack[0] = torch::stable::detail::from(Arguments::layout());
  }

  static std::string schema() {
    std::vector<const char*> objects;
    Arguments::list_objects(objects);
    std::string text = "(";
    for (size_t i = 0; i < objects.size(); ++i) {
      text += objects[i] + (" object" + std::to_string(i)) + ", ";
    }
    return text + "str numbers) -> " + schema_type<Result>();
  }
};

// Also defines the overload `layout`, which tells library.py how to flatten the arguments.
template <auto function>
void define_op(torch::stable::detail::StableLibrary& library, const std::string& name) {
  library.def((name + Op<function>::schema()).c_str());
  library.impl(name.c_str(), Op<function>::call);
  library.def((name + ".layout() -> str").c_str());
  library.impl((name + ".layout").c_str(), Op<function>::layout);
}

}  // namespace pelton
