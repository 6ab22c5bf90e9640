// Hopper's warpgroup MMA instructions. Operands in shared memory are panels (pipeline.cuh).
#pragma once

#include "common/tensor_core.cuh"

#if PELTON_HOPPER

namespace pelton {

// A place in a panel. The swizzle depends on addresses alone, so it may start at any row.
class Operand {
 public:
  // Only wgmma_transposed reads across panels, which then lie `panel_bytes` apart.
  __device__ explicit Operand(uint32_t address, uint32_t panel_bytes = kSwizzleSpan)
      : low_((address >> 4 & 0x3fff) | panel_bytes >> 4 << 16) {}

  __device__ Operand operator+(uint32_t bytes) const {
    Operand moved = *this;
    moved.low_ += bytes >> 4;
    return moved;
  }

  // Keeps it in a register, where the compiler would work it out again inside a loop.
  __device__ Operand settled() const {
    Operand same = *this;
    same.low_ = uniform(low_);
    return same;
  }

  // `step` is what `step_of` gave.
  __device__ Operand stepped(uint32_t step) const {
    Operand moved = *this;
    moved.low_ += step;
    return moved;
  }

  __device__ static uint32_t step_of(int bytes) { return uniform(bytes >> 4); }

  __device__ uint64_t descriptor() const {
    uint64_t both;
    asm("mov.b64 %0, {%1, %2};" : "=l"(both) : "r"(low_), "n"(kGroupStride | kSwizzled));
    return both;
  }

 private:
  static constexpr uint32_t kGroupStride = kSwizzleSpan >> 4;  // from 8 rows to the next 8
  static constexpr uint32_t kSwizzled = 1 << 30;

  uint32_t low_;
};

// The sums are operands 2 and up, so that one list serves every width.
// clang-format off
#define PELTON_NAMES_16 "%2, %3, %4, %5, %6, %7, %8, %9"
#define PELTON_NAMES_32 PELTON_NAMES_16 ", %10, %11, %12, %13, %14, %15, %16, %17"
#define PELTON_NAMES_64 PELTON_NAMES_32 \
  ", %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31, %32, %33"
#define PELTON_NAMES_128 PELTON_NAMES_64 \
  ", %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47, %48, %49" \
  ", %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63, %64, %65"
#define PELTON_NAMES_256 PELTON_NAMES_128 \
  ", %66, %67, %68, %69, %70, %71, %72, %73, %74, %75, %76, %77, %78, %79, %80, %81" \
  ", %82, %83, %84, %85, %86, %87, %88, %89, %90, %91, %92, %93, %94, %95, %96, %97" \
  ", %98, %99, %100, %101, %102, %103, %104, %105, %106, %107, %108, %109, %110, %111, %112, %113" \
  ", %114, %115, %116, %117, %118, %119, %120, %121, %122, %123, %124, %125, %126, %127, %128, %129"
#define PELTON_SUMS_8(i) "+f"(sums[i][0]), "+f"(sums[i][1]), "+f"(sums[i][2]), "+f"(sums[i][3])
#define PELTON_SUMS_16(i) PELTON_SUMS_8(i), PELTON_SUMS_8(i + 1)
#define PELTON_SUMS_32(i) PELTON_SUMS_16(i), PELTON_SUMS_16(i + 2)
#define PELTON_SUMS_64(i) PELTON_SUMS_32(i), PELTON_SUMS_32(i + 4)
#define PELTON_SUMS_128(i) PELTON_SUMS_64(i), PELTON_SUMS_64(i + 8)
#define PELTON_SUMS_256(i) PELTON_SUMS_128(i), PELTON_SUMS_128(i + 16)

// sums[64 x width] (+)= x[64 x 16] * y[width x 16].T
#define PELTON_WGMMA(width, accumulate)                                            \
  asm volatile("wgmma.mma_async.sync.aligned.m64n" #width "k16.f32.bf16.bf16"      \
               " {" PELTON_NAMES_##width "}, %0, %1, " #accumulate ", 1, 1, 0, 0;" \
               : "+l"(a), "+l"(b), PELTON_SUMS_##width(0))
#define PELTON_DEFINE_WGMMA(width)                                                 \
  __device__ inline void wgmma(float (&sums)[width / 8][4], Operand x, Operand y,  \
                               bool accumulate = true) {                           \
    uint64_t a = x.descriptor(), b = y.descriptor();                               \
    if (accumulate) PELTON_WGMMA(width, 1);                                        \
    else PELTON_WGMMA(width, 0);                                                   \
  }
PELTON_DEFINE_WGMMA(16)
PELTON_DEFINE_WGMMA(32)
PELTON_DEFINE_WGMMA(64)
PELTON_DEFINE_WGMMA(128)
PELTON_DEFINE_WGMMA(256)

// sums[64 x width] (+)= a * y.T, with a in registers, over 32 bytes of inputs. For
// wgmma_transposed the rows of the panels are inputs, and it adds a * y.
#define PELTON_DEFINE_FROM_REGISTERS(name, kind, options, width, a_names)                     \
  __device__ inline void name(float (&sums)[width / 8][4], const Fragment& a, Operand y,      \
                              int accumulate) {                                               \
    uint64_t b = y.descriptor();                                                              \
    asm volatile("{ .reg .pred p; setp.ne.b32 p, %1, 0;"                                      \
                 " wgmma.mma_async.sync.aligned.m64n" #width kind                             \
                 " {" PELTON_NAMES_##width "}, {" a_names "}, %0, p, 1, 1" options "; }"      \
                 : "+l"(b), "+r"(accumulate), PELTON_SUMS_##width(0)                          \
                 : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]));                               \
  }
#define PELTON_DEFINE_BOTH(width, a_names)                                              \
  PELTON_DEFINE_FROM_REGISTERS(wgmma_bf16, "k16.f32.bf16.bf16", ", 0", width, a_names)  \
  PELTON_DEFINE_FROM_REGISTERS(wgmma_transposed, "k16.f32.bf16.bf16", ", 1", width, a_names) \
  PELTON_DEFINE_FROM_REGISTERS(wgmma_fp8, "k32.f32.e4m3.e4m3", "", width, a_names)
PELTON_DEFINE_BOTH(16, "%10, %11, %12, %13")
PELTON_DEFINE_BOTH(32, "%18, %19, %20, %21")
PELTON_DEFINE_BOTH(64, "%34, %35, %36, %37")
PELTON_DEFINE_BOTH(128, "%66, %67, %68, %69")
PELTON_DEFINE_BOTH(256, "%130, %131, %132, %133")
// clang-format on

}  // namespace pelton

#endif
