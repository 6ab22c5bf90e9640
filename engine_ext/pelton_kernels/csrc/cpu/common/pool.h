// The threads that run an op's tasks.
#pragma once

#include <atomic>
#include <condition_variable>
#include <cstddef>
#include <cstdint>
#include <mutex>
#include <thread>
#include <vector>

namespace pelton {

// Each thread starts on its own run of tasks, so that it streams through memory, and then takes
// what others have left. The caller works too, and waits only for tasks that have begun: a worker
// that is asleep, or whose core is busy with another process, delays nobody.
class Pool {
 public:
  explicit Pool(int threads);
  ~Pool();

  int threads() const { return static_cast<int>(shares_.size()); }

  // Calls body(task, thread) for every task below `tasks`. One caller at a time.
  template <class Body>
  void run(int tasks, const Body& body) {
    dispatch(tasks, &body, [](const void* erased, int task, int thread) {
      (*static_cast<const Body*>(erased))(task, thread);
    });
  }

  // The thread's own memory, aligned to a cache line. It keeps its contents unless it must grow.
  void* scratch(int thread, size_t bytes);

 private:
  using Call = void (*)(const void* body, int task, int thread);

  struct Range {
    int32_t begin, end;
  };
  struct alignas(64) Line {
    char bytes[64];
  };
  struct alignas(64) Share {
    alignas(8) std::atomic<Range> unclaimed{Range{0, 0}};
    std::vector<Line> scratch;
  };

  // A wait that spins briefly, to bridge the gap between two ops, and then sleeps.
  class alignas(64) Signal {
   public:
    template <class Ready>
    void wait(Ready ready);
    void notify();

   private:
    std::atomic<int> sleepers_{0};
    std::mutex mutex_;
    std::condition_variable changed_;
  };

  void dispatch(int tasks, const void* body, Call call);
  void serve(int thread);
  void work(int thread);

  std::vector<Share> shares_;
  std::vector<std::thread> workers_;
  const void* body_ = nullptr;
  Call call_ = nullptr;
  std::atomic<uint64_t> jobs_{0};
  std::atomic<bool> stopping_{false};
  alignas(64) std::atomic<int> unfinished_{0};
  Signal started_, finished_;
};

}  // namespace pelton
