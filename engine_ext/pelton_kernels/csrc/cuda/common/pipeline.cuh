// Asynchronous copies into shared memory, and the barriers that hand the buffers over.
//
// Shared memory holds matrices as panels: rows of 64 bf16 values, with the 16-byte pieces of each
// row permuted so that a column of them spreads over all banks. TMA and wgmma call this the
// 128-byte swizzle. Addresses are 32-bit offsets into shared memory.
#pragma once

#include "common/common.cuh"

namespace pelton {

constexpr int kPanelWidth = 64;
constexpr int kPanelRowBytes = 128;
constexpr int kSwizzleSpan = 1024;  // the pattern repeats; buffers start at multiples of this

__device__ inline uint32_t swizzle(uint32_t address) { return address ^ ((address >> 3) & 0x70); }

__device__ inline uint32_t shared_address(const void* pointer) {
  return uint32_t(__cvta_generic_to_shared(pointer));
}

template <class T>
__device__ inline T* shared_pointer(uint32_t address) {
  return static_cast<T*>(__cvta_shared_to_generic(address));
}

// Tells the compiler that a whole warp has this value, and keeps it from computing it again inside
// loops, which for a shared address means reading a slow special register.
__device__ inline uint32_t uniform(uint32_t value) { return __shfl_sync(kAllLanes, value, 0); }

// A launch asks for kSwizzleSpan more bytes than it uses.
__device__ inline uint32_t dynamic_shared_memory() {
  extern __shared__ char memory[];
  return uniform((shared_address(memory) + kSwizzleSpan - 1) / kSwizzleSpan * kSwizzleSpan);
}

// Copies 16 bytes, or writes zeros without reading if not `valid`.
__device__ inline void copy_async(uint32_t target, const void* source, bool valid = true) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(target), "l"(source),
               "r"(valid ? 16 : 0)
               : "memory");
}

// For what a step streams past once, which would push all that it does use again out of L2. But any
// hint, even the default one, keeps several multiprocessors' requests for a line from being merged.
__device__ inline uint64_t evict_first() {
  uint64_t policy;
  asm("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(policy));
  return policy;
}

__device__ inline void copy_evicting_first(uint32_t target, const void* source, bool valid) {
  asm volatile("cp.async.cg.shared.global.L2::cache_hint [%0], [%1], 16, %2, %3;" ::"r"(target),
               "l"(source), "r"(valid ? 16 : 0), "l"(evict_first())
               : "memory");
}

__device__ inline void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

template <int kStillPending>
__device__ inline void wait_for_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kStillPending) : "memory");
}

struct Barrier {
  uint32_t address;

  __device__ void init(int arrivals) const {
    asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(address), "r"(arrivals) : "memory");
  }

  __device__ void arrive() const {
    asm volatile("{ .reg .b64 state; mbarrier.arrive.shared.b64 state, [%0]; }" ::"r"(address)
                 : "memory");
  }

  // Arrives once this thread's copy_async calls have landed.
  __device__ void arrive_after_copies() const {
    asm volatile("cp.async.mbarrier.arrive.noinc.shared.b64 [%0];" ::"r"(address) : "memory");
  }

#if PELTON_HOPPER
  // Arrives, and holds the phase open until TMA has delivered this much.
  __device__ void arrive_expecting(int bytes) const {
    asm volatile("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;" ::"r"(address), "r"(bytes)
                 : "memory");
  }

  __device__ bool has_passed(int parity) const {
    uint32_t done;
    asm volatile(
        "{ .reg .pred p; mbarrier.test_wait.parity.shared.b64 p, [%1], %2; selp.b32 %0, 1, 0, p; }"
        : "=r"(done)
        : "r"(address), "r"(parity)
        : "memory");
    return done;
  }

  // Arrives at this barrier's twin in a block of the cluster.
  __device__ void arrive_in(int block) const {
    asm volatile(
        "{ .reg .b32 twin; mapa.shared::cluster.u32 twin, %0, %1;"
        " mbarrier.arrive.shared::cluster.b64 _, [twin]; }" ::"r"(address),
        "r"(block)
        : "memory");
  }
#endif

  // Fails the kernel after about ten seconds, so that a fault cannot hang the card.
  __device__ void wait(int parity) const {
    if (__builtin_expect(passed(parity), true)) return;
    const uint32_t started = coarse_clock();
    while (!passed(parity)) {
      if (coarse_clock() - started > 4) asm volatile("trap;");
    }
  }

  // For a thread that another is sure to `wait` on. A trap of its own would make ptxas spill the
  // registers that it has been lent.
  __device__ void wait_watched(int parity) const {
    while (!passed(parity)) {
    }
  }

  // Where both have passed, this takes no longer than one.
  __device__ void wait_with(Barrier other, int parity) const {
    if (__builtin_expect(passed(parity) & other.passed(parity), true)) return;
    wait(parity);
    other.wait(parity);
  }

 private:
  __device__ static uint32_t coarse_clock() { return uint32_t(clock64() >> 32); }

  __device__ bool passed(int parity) const {
    uint32_t done;
    asm volatile(
#if PELTON_HOPPER
        "{ .reg .pred p; mbarrier.try_wait.parity.shared.b64 p, [%1], %2; selp.b32 %0, 1, 0, p; }"
#else
        "{ .reg .pred p; mbarrier.test_wait.parity.shared.b64 p, [%1], %2; selp.b32 %0, 1, 0, p; }"
#endif
        : "=r"(done)
        : "r"(address), "r"(parity)
        : "memory");
    return done;
  }
};

// One barrier per stage of a pipeline.
class Barriers {
 public:
  __device__ explicit Barriers(uint64_t* storage) : first_(uniform(shared_address(storage))) {}

  __device__ Barrier operator[](int stage) const { return {first_ + 8 * stage}; }

 private:
  uint32_t first_;
};

// A place in a pipeline of buffers. A reader waits on `full[stage]` for `lap`; a writer waits on
// `empty[stage]` for `lap ^ 1`, which passes at once on the first lap.
struct PipelineState {
  int stage = 0;
  int lap = 0;

  __device__ void advance(int stages) {
    if (++stage == stages) {
      stage = 0;
      lap ^= 1;
    }
  }
};

// For a writer that has filled its last stage, and stands at `place`.
__device__ inline void wait_until_empty(Barriers empty, int stages, PipelineState place) {
#pragma unroll 1
  for (int i = 0; i < stages; ++i, place.advance(stages)) empty[place.stage].wait(place.lap ^ 1);
}

// Orders this thread's view of shared memory before later accesses by TMA or wgmma.
__device__ inline void fence_async_proxy() {
#if PELTON_HOPPER
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
#endif
}

}  // namespace pelton
