#include "common/pool.h"

#include <chrono>

namespace pelton {
namespace {

// Past kSpin, a wait offers its core to others: the awaited thread may need that very core.
constexpr std::chrono::microseconds kSpin{5}, kStayAwake{200};

void relax() {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("yield");
#endif
}

}  // namespace

template <class Ready>
void Pool::Signal::wait(Ready ready) {
  const auto start = std::chrono::steady_clock::now();
  while (!ready()) {
    const auto waited = std::chrono::steady_clock::now() - start;
    if (waited < kSpin) {
      relax();
    } else if (waited < kStayAwake) {
      std::this_thread::yield();
    } else {
      std::unique_lock lock(mutex_);
      ++sleepers_;
      changed_.wait(lock, ready);
      --sleepers_;
    }
  }
}

void Pool::Signal::notify() {
  if (sleepers_ == 0) return;
  mutex_.lock();  // a sleeper holds it from its last check until it waits
  mutex_.unlock();
  changed_.notify_all();
}

Pool::Pool(int threads) : shares_(threads) {
  for (int thread = 1; thread < threads; ++thread) {
    workers_.emplace_back(&Pool::serve, this, thread);
  }
}

Pool::~Pool() {
  stopping_ = true;
  started_.notify();
  for (std::thread& worker : workers_) worker.join();
}

void* Pool::scratch(int thread, size_t bytes) {
  std::vector<Line>& lines = shares_[thread].scratch;
  if (lines.size() * sizeof(Line) < bytes) lines.resize(bytes / sizeof(Line) + 1);
  return lines.data();
}

void Pool::dispatch(int tasks, const void* body, Call call) {
  if (tasks == 1) return call(body, 0, 0);
  body_ = body;
  call_ = call;
  unfinished_ = tasks;
  const auto bound = [&](int64_t thread) { return int32_t(thread * tasks / threads()); };
  for (int thread = 0; thread < threads(); ++thread) {
    shares_[thread].unclaimed.store({bound(thread), bound(thread + 1)}, std::memory_order_release);
  }
  ++jobs_;
  started_.notify();
  work(0);
  finished_.wait([&] { return unfinished_ == 0; });
}

void Pool::serve(int thread) {
  for (uint64_t seen = 0; !stopping_;) {
    started_.wait([&] { return jobs_ != seen || stopping_; });
    seen = jobs_;
    work(thread);
  }
}

void Pool::work(int thread) {
  int done = 0;
  for (int offset = 0; offset < threads(); ++offset) {
    std::atomic<Range>& unclaimed = shares_[(thread + offset) % threads()].unclaimed;
    for (Range range = unclaimed; range.begin < range.end; range = unclaimed) {
      if (!unclaimed.compare_exchange_weak(range, {range.begin + 1, range.end})) continue;
      // Read the job only after a claim, which keeps it from ending.
      call_(body_, range.begin, thread);
      ++done;
    }
  }
  if (done && (unfinished_ -= done) == 0) finished_.notify();
}

}  // namespace pelton
