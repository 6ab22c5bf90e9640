// fetch_masks: copies each row's grammar mask from host memory, and says whether it came too late.
// Layout: one block per row. The host writes a mask and then its stamp; a block reads the stamp and
//         then the mask, so a row that is not late has the whole of it.
// Bound:  two trips over the bus, and at most `patience_ns` of waiting for the stamp.
#include "common/common.cuh"

namespace pelton {
namespace {

constexpr int kThreads = 1024;

__device__ uint64_t nanoseconds() {
  uint64_t now;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
  return now;
}

__device__ uint64_t acquire_from_host(const uint64_t* source) {
  uint64_t value;
  asm volatile("ld.acquire.sys.u64 %0, [%1];" : "=l"(value) : "l"(source) : "memory");
  return value;
}

__global__ void __launch_bounds__(kThreads)
    fetch_masks_kernel(BitmaskBuffer bitmasks, const WantedMask* all_wanted, int patience_ns,
                       int* allowed, bool* late) {
  const WantedMask wanted = all_wanted[blockIdx.x];
  if (threadIdx.x == 0) {
    const uint64_t stamp = uint64_t(wanted.stamp_high) << 32 | wanted.stamp_low;
    const uint64_t started = nanoseconds();
    bool missing;
    do {
      missing = acquire_from_host(bitmasks.stamps + wanted.row) != stamp;
    } while (missing && nanoseconds() - started < patience_ns);
    late[blockIdx.x] = missing;
  }
  __syncthreads();
  const auto* source = reinterpret_cast<const int4*>(bitmasks.masks + wanted.row * bitmasks.words);
  auto* target = reinterpret_cast<int4*>(allowed + blockIdx.x * bitmasks.words);
  for (int i = threadIdx.x; i < bitmasks.words / 4; i += kThreads) target[i] = __ldcv(source + i);
}

template <class T>
void point_from_device(const T*& host) {
  void* mapped;
  check(cudaHostGetDevicePointer(&mapped, const_cast<T*>(host), 0));
  host = static_cast<const T*>(mapped);
}

}  // namespace

void pin(void* memory, size_t bytes) {
  check(cudaHostRegister(memory, bytes, cudaHostRegisterMapped));
}

void unpin(void* memory) { check(cudaHostUnregister(memory)); }

void fetch_masks(BitmaskBuffer bitmasks, const WantedMask* wanted, int rows, int patience_ns,
                 int* allowed, bool* late, cudaStream_t stream) {
  point_from_device(bitmasks.stamps);
  point_from_device(bitmasks.masks);
  launch<fetch_masks_kernel>({dim3(rows), kThreads, 0, 1, /*starts_early=*/false}, stream, bitmasks,
                             wanted, patience_ns, allowed, late);
}

}  // namespace pelton
