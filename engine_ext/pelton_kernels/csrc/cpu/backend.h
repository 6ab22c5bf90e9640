// What an op launches its kernel on: it runs the kernel at once, or records the call in a graph.
#pragma once

#include <functional>

#include "../bind.h"
#include "common/arguments.h"

namespace pelton {

// A tensor over memory that is kept alive by `owner`, which it holds until its last view is gone.
inline Tensor owning(std::shared_ptr<void> owner, void* data, int64_t rows, int64_t columns,
                     ScalarType type) {
  const torch::stable::Device cpu(torch::headeronly::DeviceType::CPU);
  return torch::stable::from_blob(data, {rows, columns}, {columns, 1}, cpu, type,
                                  [owner](void*) {});
}

struct Graph {
  std::vector<std::function<void(int rows, Pool&)>> calls;
  std::vector<std::shared_ptr<Tensor>> buffers;  // what the calls pass to each other
  int64_t rows = 0;
};

struct Backend {
  Backend(const Kernels& kernels, int threads) : kernels(kernels), pool(threads) {}

  template <class Arguments>
  void launch(int64_t rows, const Arguments& arguments) {
    const auto kernel = std::get<Kernel<Arguments>>(kernels);
    if (graph) {
      STD_TORCH_CHECK(graph->calls.empty() || rows == graph->rows,
                      "every op of a captured step must take the same rows");
      graph->rows = rows;
      graph->calls.push_back([=](int live, Pool& pool) { kernel(arguments, live, pool); });
    } else if (rows) {
      std::lock_guard lock(running);
      kernel(arguments, rows, pool);
    }
  }

  // A graph reuses a buffer once Python has dropped it, so that all layers share a few.
  Tensor allocate(int64_t rows, int64_t columns, ScalarType type) {
    const auto fresh = [&] {
      return empty_matrix(rows, columns, type, aoti_torch_device_type_cpu());
    };
    if (!graph || rows * columns == 0) return fresh();
    const auto lend = [&](const std::shared_ptr<Tensor>& buffer) {
      return owning(buffer, buffer->data_ptr(), rows, columns, type);
    };
    for (const auto& buffer : graph->buffers) {
      if (buffer.use_count() == 1 && buffer->scalar_type() == type &&
          buffer->numel() == rows * columns) {
        return lend(buffer);
      }
    }
    return lend(graph->buffers.emplace_back(std::make_shared<Tensor>(fresh())));
  }

  const Kernels& kernels;
  Pool pool;
  std::mutex running;
  std::unique_ptr<Graph> graph;
};

// Python holds an object as a tensor that owns it.
template <class T>
Tensor to_handle(std::unique_ptr<T> object) {
  T* data = object.get();
  return owning(std::move(object), data, 1, sizeof(T), ScalarType::Byte);
}

template <class T>
T& from_handle(const Tensor& handle) {
  STD_TORCH_CHECK(handle.numel() == sizeof(T), "not a handle of this kind");
  return *static_cast<T*>(handle.data_ptr());
}

template <>
inline constexpr auto kFrom<Backend> = from_handle<Backend>;

}  // namespace pelton
