// The vector type that the kernels are written in, and all that differs between instruction sets.
#pragma once

#define PELTON_INLINED __attribute__((always_inline))
#define PELTON_INLINE inline PELTON_INLINED
#define PELTON_UNROLL _Pragma("GCC unroll 16")

namespace pelton {
namespace {

constexpr int kLanes = PELTON_LANES;

using bf16 = uint16_t;
using Floats = float __attribute__((vector_size(4 * kLanes)));
using Ints = int32_t __attribute__((vector_size(4 * kLanes)));
using Words = uint32_t __attribute__((vector_size(4 * kLanes)));
using Halves = uint16_t __attribute__((vector_size(2 * kLanes)));
using Bytes = int8_t __attribute__((vector_size(kLanes)));
using Pairs = int16_t __attribute__((vector_size(4 * kLanes)));  // two in each lane

template <class T>
PELTON_INLINE T read(const void* from) {
  T value;
  std::memcpy(&value, from, sizeof value);
  return value;
}

// kSums is how many vectors of sums fit in registers beside their operands.
#if PELTON_LANES == 16
constexpr int kSums = 24;
PELTON_INLINE Floats multiply_add(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }
PELTON_INLINE Ints dequantize(const bf16* p) {
  return Ints(_mm512_cvtepu16_epi32(read<__m256i>(p)));
}
PELTON_INLINE Ints dequantize(const int8_t* p) {
  return Ints(_mm512_cvtepi8_epi32(read<__m128i>(p)));
}
PELTON_INLINE bool any(Ints mask) { return _mm512_movepi32_mask(__m512i(mask)); }
#elif PELTON_LANES == 8
constexpr int kSums = 12;
PELTON_INLINE Floats multiply_add(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }
PELTON_INLINE Ints dequantize(const bf16* p) {
  return Ints(_mm256_cvtepu16_epi32(read<__m128i>(p)));
}
PELTON_INLINE Ints dequantize(const int8_t* p) {
  return Ints(_mm256_cvtepi8_epi32(_mm_loadu_si64(p)));
}
PELTON_INLINE bool any(Ints mask) { return _mm256_movemask_ps(Floats(mask)); }
#else
#if defined(__aarch64__)
constexpr int kSums = 20;
PELTON_INLINE Floats multiply_add(Floats a, Floats b, Floats c) { return vfmaq_f32(c, a, b); }
#else
constexpr int kSums = 12;
PELTON_INLINE Floats multiply_add(Floats a, Floats b, Floats c) { return a * b + c; }
#endif
PELTON_INLINE Ints dequantize(const bf16* p) {
  return __builtin_convertvector(read<Halves>(p), Ints);
}
PELTON_INLINE Ints dequantize(const int8_t* p) {
  return __builtin_convertvector(read<Bytes>(p), Ints);
}
PELTON_INLINE bool any(Ints mask) { return mask[0] | mask[1] | mask[2] | mask[3]; }
#endif

// Operand is the type in which a GEMM takes bf16 activations.
#if defined(PELTON_BF16)
using Operand = bf16;
PELTON_INLINE Floats dot_pairs(Words a, Words b, Floats c) {
  return _mm512_dpbf16_ps(c, __m512bh(a), __m512bh(b));
}
#else
using Operand = float;
#endif

PELTON_INLINE Floats splat(float value) { return value - Floats{}; }
PELTON_INLINE Floats larger(Floats a, Floats b) { return a > b ? a : b; }

PELTON_INLINE Ints lane_numbers() {
  static constexpr int32_t kNumbers[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  return read<Ints>(kNumbers);
}

// Combines the lanes as a tree: the two halves, then the halves of the result, and so on.
template <int kCount = kLanes, class Vector, class Combine>
PELTON_INLINE float fold(Vector values, Combine combine) {
  if constexpr (kCount == 2) {
    return combine(values[0], values[1]);
  } else {
    typedef float Half __attribute__((vector_size(2 * kCount)));
    Half halves[2];
    std::memcpy(halves, &values, sizeof values);
    return fold<kCount / 2>(combine(halves[0], halves[1]), combine);
  }
}

PELTON_INLINE float sum_of(Floats values) {
  return fold(values, [](auto a, auto b) { return a + b; });
}

PELTON_INLINE float largest_of(Floats values) {
  return fold(values, [](auto a, auto b) { return a > b ? a : b; });
}

// e^x for x <= 0, to about two ulps. Exactly 1 at 0, and 0 below -87.
PELTON_INLINE Floats exponential(Floats x) {
  constexpr float kRounder = 0x1.8p23f;  // adding it leaves the nearest integer in the low bits
  const Floats shifted = multiply_add(x, splat(1.44269504f), splat(kRounder));
  const Floats twos = shifted - kRounder;
  Floats rest = multiply_add(twos, splat(-0x1.62e4p-1f), x);  // ln 2, in two parts
  rest = multiply_add(twos, splat(-0x1.7f7d1cp-20f), rest);
  Floats series = splat(1.f / 720);
  for (float term : {1.f / 120, 1.f / 24, 1.f / 6, 0.5f, 1.f, 1.f}) {
    series = multiply_add(series, rest, splat(term));
  }
  return x < -87.f ? Floats{} : series * Floats((Words(shifted) + 127) << 23);
}

PELTON_INLINE Floats load(const float* p) { return read<Floats>(p); }
PELTON_INLINE Floats load(const bf16* p) { return Floats(Words(dequantize(p)) << 16); }
PELTON_INLINE Floats load(const int8_t* p) {
  return __builtin_convertvector(dequantize(p), Floats);
}

// The first (0) or the second (1) of each of kLanes pairs.
PELTON_INLINE Floats load_alternate(const bf16* p, int which) {
  return Floats(which ? read<Words>(p) & 0xffff0000 : read<Words>(p) << 16);
}
PELTON_INLINE Floats load_alternate(const float* p, int which) {
  Floats values;
  for (int i = 0; i < kLanes; ++i) values[i] = p[2 * i + which];
  return values;
}

PELTON_INLINE void store(float* p, Floats values) { std::memcpy(p, &values, sizeof values); }
// To the nearest bf16, ties to even.
PELTON_INLINE void store(bf16* p, Floats values) {
#if defined(PELTON_BF16)
  const Halves halves = Halves(_mm512_cvtneps_pbh(values));
#else
  const Words bits = Words(values == values ? values : splat(NAN));
  const Halves halves = __builtin_convertvector((bits + 0x7fff + (bits >> 16 & 1)) >> 16, Halves);
#endif
  std::memcpy(p, &halves, sizeof halves);
}

// These touch only the first `count` values. Lanes past them load as zero.
template <class T>
PELTON_INLINE Floats load(const T* p, int count) {
  if (__builtin_expect(count >= kLanes, true)) return load(p);
  T part[kLanes] = {};
  if (count > 0) std::memcpy(part, p, count * sizeof(T));
  return load(part);
}

template <class T>
PELTON_INLINE void store(T* p, Floats values, int count) {
  if (__builtin_expect(count >= kLanes, true)) return store(p, values);
  T part[kLanes];
  store(part, values);
  if (count > 0) std::memcpy(p, part, count * sizeof(T));
}

// Part of a row of a matrix, in either float type.
class Row {
 public:
  PELTON_INLINE Row(const Matrix& matrix, int64_t row) : Row(matrix, row, 0, matrix.columns) {}
  PELTON_INLINE Row(const Matrix& matrix, int64_t row, int first, int size)
      : is_bf16_(matrix.type == Type::bfloat16),
        size_(size),
        data_(static_cast<char*>(matrix.data) +
              (row * matrix.stride + first) * (is_bf16_ ? 2 : 4)) {}

  PELTON_INLINE Floats get(int column) const {
    return is_bf16_ ? load(at<bf16>(column), size_ - column)
                    : load(at<float>(column), size_ - column);
  }
  // One value, or 0 for a column that is not there.
  PELTON_INLINE float value(int column) const {
    if (unsigned(column) >= unsigned(size_)) return 0;
    const uint32_t bits =
        is_bf16_ ? *at<bf16>(column) * 0x10000u : read<uint32_t>(at<float>(column));
    return read<float>(&bits);
  }
  PELTON_INLINE void set(int column, Floats values) const {
    is_bf16_ ? store(at<bf16>(column), values, size_ - column)
             : store(at<float>(column), values, size_ - column);
  }

  // Writes `count` values, a multiple of kLanes, from `column` on.
  template <class T>
  PELTON_INLINE void copy(int column, int count, T* to) const {
    if (is_bf16_ == std::is_same_v<T, bf16> && column + count <= size_) {
      std::memcpy(to, at<T>(column), count * sizeof(T));
    } else {
      for (int i = 0; i < count; i += kLanes) store(to + i, get(column + i));
    }
  }

 private:
  template <class T>
  PELTON_INLINE T* at(int column) const {
    return static_cast<T*>(data_) + column;
  }

  bool is_bf16_;
  int size_;
  void* data_;
};

constexpr int divide_up(int count, int unit) { return (count + unit - 1) / unit; }
constexpr int round_up(int count, int unit) { return divide_up(count, unit) * unit; }

}  // namespace
}  // namespace pelton
