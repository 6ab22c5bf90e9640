// Reads the codes of quantized weights, and multiplies by them: what differs between formats, and
// between instruction sets, in quantized.h.
#pragma once

#include "common/vector.h"

namespace pelton {
namespace {

// add_products: each lane's two 16-bit products, added to its sum.
// twice_e2m1: twice the value of the code in each half of a lane, plus 12 so that none is negative.
// load_e4m3: the first (0) or second (1) vector of 2 * kLanes values, each times kE4m3Shrinks.
#if PELTON_LANES >= 8
constexpr float kE4m3Shrinks = 0x1p-8f;
constexpr int8_t kTwiceE2m1[] = {12, 13, 14, 15, 16, 18, 20, 24, 12, 11, 10, 9, 8, 6, 4, 0};
constexpr uint32_t kEmptyBytes = 0x80008000;  // in a shuffle's indices

// In a float16's place a code needs no subnormal float32, which would be slow to multiply by.
PELTON_INLINE Pairs e4m3_as_halves(Pairs extended) { return extended << 7 & int16_t(0xbfff); }
#endif

#if PELTON_LANES == 16
PELTON_INLINE Ints add_products(Words a, Words b, Ints sums) {
  return sums + Ints(_mm512_madd_epi16(__m512i(a), __m512i(b)));
}
PELTON_INLINE Words twice_e2m1(Words codes) {
  const __m512i table = _mm512_broadcast_i32x4(read<__m128i>(kTwiceE2m1));
  return Words(_mm512_shuffle_epi8(table, __m512i(codes | kEmptyBytes)));
}
PELTON_INLINE Floats load_e4m3(const uint8_t* p, int which) {
  const auto both = __m512i(e4m3_as_halves(Pairs(_mm512_cvtepi8_epi16(read<__m256i>(p)))));
  return _mm512_cvtph_ps(which ? _mm512_extracti64x4_epi64(both, 1) : _mm512_castsi512_si256(both));
}
#elif PELTON_LANES == 8
PELTON_INLINE Ints add_products(Words a, Words b, Ints sums) {
  return sums + Ints(_mm256_madd_epi16(__m256i(a), __m256i(b)));
}
PELTON_INLINE Words twice_e2m1(Words codes) {
  const __m256i table = _mm256_broadcastsi128_si256(read<__m128i>(kTwiceE2m1));
  return Words(_mm256_shuffle_epi8(table, __m256i(codes | kEmptyBytes)));
}
PELTON_INLINE Floats load_e4m3(const uint8_t* p, int which) {
  const auto both = __m256i(e4m3_as_halves(Pairs(_mm256_cvtepi8_epi16(read<__m128i>(p)))));
  return _mm256_cvtph_ps(which ? _mm256_extracti128_si256(both, 1) : _mm256_castsi256_si128(both));
}
#else
constexpr float kE4m3Shrinks = 1;
PELTON_INLINE Ints add_products(Words a, Words b, Ints sums) {
#if defined(__x86_64__)
  return sums + Ints(_mm_madd_epi16(__m128i(a), __m128i(b)));
#else
  return sums + (Ints(a << 16) >> 16) * (Ints(b << 16) >> 16) + (Ints(a) >> 16) * (Ints(b) >> 16);
#endif
}
PELTON_INLINE Words twice_e2m1(Words codes) {
  const Pairs size = Pairs(codes) & 7;
  const Pairs twice = size + ((size > 4) & (size - 4)) + ((size == 7) & 2);
  return Words(Pairs(codes) > 7 ? 12 - twice : 12 + twice);
}
PELTON_INLINE Floats load_e4m3(const uint8_t* p, int which) {
  const Words extended = Words(dequantize(reinterpret_cast<const int8_t*>(p) + which * kLanes));
  return Floats(extended << 20 & 0x87f00000) * 0x1p120f;
}
#endif

// Twice the value of the code in the low four bits of each half, with its sign.
PELTON_INLINE Words signed_twice_e2m1(Words bits) {
#if PELTON_LANES == 16
  constexpr Pairs kTable = {0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12,
                            0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12};
  return Words(_mm512_permutexvar_epi16(__m512i(bits), __m512i(kTable)));
#else
  return Words(Pairs(twice_e2m1(bits & 0x000f000f)) - 12);
#endif
}

template <Format kFormat>
constexpr int kCodeBits = kFormat == Format::int8 || kFormat == Format::fp8 ? 8 : 4;

// A piece is kPanel inputs of a panel.
template <Format kFormat>
constexpr int kPieceBytes = kPanel * kPanel * kCodeBits<kFormat> / 8;

// A word holds neighbouring inputs of one output. One shift and mask take a code from each of its
// halves, so x is staged in this order.
template <Format kFormat>
constexpr int input_at(int place) {
  constexpr int kCodes = kFormat == Format::fp8 ? 2 : 32 / kCodeBits<kFormat>;
  return place / kCodes * kCodes + place % kCodes / 2 + place % 2 * (kCodes / 2);
}

// Places 2 * pair and 2 * pair + 1 of a piece, for a vector of outputs.
template <Format kFormat>
PELTON_INLINE Words load_pair(const uint8_t* piece, int pair, int output) {
  constexpr int kBits = kCodeBits<kFormat>, kPairs = 16 / kBits;
  const Words words = read<Words>(piece + 4 * (pair / kPairs * kPanel + output));
  if (kFormat == Format::nvfp4) return signed_twice_e2m1(words >> pair % kPairs * kBits);
  const Words codes = words >> pair % kPairs * kBits & ((1 << kBits) - 1) * 0x10001u;
  return kFormat == Format::mxfp4 ? twice_e2m1(codes) : codes;
}

// A step of a GEMM adds 4 bytes of x times a vector of weights to a vector of sums.
struct FloatSteps {
  using X = float;
  using Sums = Floats;
  static constexpr int kSteps = kPanel;  // of a piece

  template <Format kFormat>
  static PELTON_INLINE Words weights(const uint8_t* piece, int step, int output, int v) {
    if constexpr (kFormat == Format::fp8) {
      return Words(load_e4m3(piece + step * kPanel + output + v / 2 * 2 * kLanes, v % 2));
    } else {
      const Words pair = load_pair<kFormat>(piece, step / 2, output + v * kLanes);
      return Words(__builtin_convertvector(Ints(step % 2 ? pair : pair << 16) >> 16, Floats));
    }
  }
  static PELTON_INLINE Sums add(Words weights, Words x, Sums sums) {
    return multiply_add(Floats(weights), Floats(x), sums);
  }
};

struct IntegerSteps {
  using X = int16_t;
  using Sums = Ints;
  static constexpr int kSteps = kPanel / 2;

  template <Format kFormat>
  static PELTON_INLINE Words weights(const uint8_t* piece, int step, int output, int v) {
    return load_pair<kFormat>(piece, step, output + v * kLanes);
  }
  static PELTON_INLINE Sums add(Words weights, Words x, Sums sums) {
    return add_products(weights, x, sums);
  }
};

#if PELTON_LANES == 16
// The same sums in one instruction. As it changes no bit, it needs no instruction set of its own.
struct VnniSteps : IntegerSteps {
  static PELTON_INLINE Sums add(Words weights, Words x, Sums sums) {
    asm("vpdpwssd %2, %1, %0" : "+v"(sums) : "v"(weights), "v"(x));
    return sums;
  }
};
#endif

}  // namespace
}  // namespace pelton
