// Weights with a scale for each group of inputs, and how a lane dequantizes its share in registers.
//
// A matrix is kept as strips of 16 rows. A strip is a run of pieces: 16 bytes for each lane, which
// hold its values of the first operand of mma, step after step. Row i of that operand is row 2i of
// the strip, and row i + 8 is row 2i + 1, so that a lane's sums are neighbouring outputs. Beside
// the pieces is a record for each strip and group: 16 scales, then 16 zero points if there are any.
//
// NVFP4 has a scale for each step, so its record covers a piece: 8 bytes for each pair of rows. A
// byte is bits 4 to 11 of a bf16 whose top four are 0111, and is worth 2^119 times the stored
// scale. That makes a weight 2^-7 of its code times its scale, exactly. `row_scales` have the rest.
#pragma once

#include "common/fp8.cuh"
#include "common/tensor_core.cuh"

namespace pelton::quant {

constexpr int kStripRows = 16;
constexpr int kChunkInputs = 32;  // two steps of mma, which are always in one group
constexpr int kPieceBytes = 32 * sizeof(uint4);
constexpr int kMostRecordBytes = 64;

__host__ __device__ constexpr int piece_chunks(Coding coding) {
  return coding == Coding::kInt8 || coding == Coding::kFp8 ? 1 : 2;
}

__device__ inline uint32_t permute(uint32_t low, uint32_t high, uint32_t selector) {
  uint32_t bytes;
  asm("prmt.b32 %0, %1, %2, %3;" : "=r"(bytes) : "r"(low), "r"(high), "r"(selector));
  return bytes;
}

// (bits & mask) | others, which the compiler would make two instructions of.
__device__ inline uint32_t masked_into(uint32_t bits, uint32_t mask, uint32_t others) {
  uint32_t result;
  asm("lop3.b32 %0, %1, %2, %3, 0xea;" : "=r"(result) : "r"(bits), "r"(mask), "r"(others));
  return result;
}

__device__ inline uint32_t fma_pairs(uint32_t a, uint32_t b, uint32_t c = 0x80008000) {
  uint32_t result;
  asm("fma.rn.bf16x2 %0, %1, %2, %3;" : "=r"(result) : "r"(a), "r"(b), "r"(c));
  return result;
}

__device__ inline uint32_t max_pairs(uint32_t a, uint32_t b) {
  uint32_t result;
  asm("max.bf16x2 %0, %1, %2;" : "=r"(result) : "r"(a), "r"(b));
  return result;
}

// What a lane needs of a record: for its two rows, their scales and then any zero points.
struct Record {
  uint32_t words[2];
};

template <Coding kCoding>
__device__ Record read_record(const char* record, int record_bytes,
                              int row = threadIdx.x % 32 / 4) {
  if constexpr (kCoding == Coding::kFp8 || kCoding == Coding::kNvfp4) {
    const uint2 scales = reinterpret_cast<const uint2*>(record)[row];
    return {{scales.x, scales.y}};
  } else if constexpr (kCoding == Coding::kMxfp4) {
    return {{reinterpret_cast<const uint16_t*>(record)[row]}};
  } else {
    constexpr int kScaleBytes = kStripRows * sizeof(bf16);
    uint32_t zeros = kCoding == Coding::kInt4 ? 0x0808 : 0x8080;
    if (record_bytes > kScaleBytes) {
      zeros = reinterpret_cast<const uint16_t*>(record + kScaleBytes)[row];
    }
    return {{reinterpret_cast<const uint32_t*>(record)[row], zeros}};
  }
}

// For a lane that takes only one of its two rows of bytes. These put that row in the first one's
// place.
template <Coding kCoding>
__device__ Record as_first_row(Record record, int row) {
  const auto [low, high] = record.words;
  if (kCoding == Coding::kFp8) return {{row ? high : low}};
  return {{low >> row * 16, high >> row * 8}};
}

template <Coding kCoding>
__device__ Pack as_first_row(Pack piece, int row) {
#pragma unroll
  for (int i = 0; i < 4; ++i) piece.pairs[i] = row ? piece.pairs[i | 1] : piece.pairs[i];
  return piece;
}

// Pair i of a word of 4-bit floats, as bf16s with 2^-126 of their worth. The word's bits are laid
// out so that a rotation puts three of the pairs in place, and a multiplication the fourth.
__device__ inline uint32_t tiny_e2m1_pair(uint32_t word, int i) {
  const uint32_t moved = i < 3 ? __funnelshift_r(word, word, 3 * i) : (word & 0x001b001b) * 0x4108;
  return moved & 0x81c081c0;
}

__device__ inline uint32_t both_halves(uint32_t pair, int which) {
  const auto values = reinterpret_cast<const __nv_bfloat162&>(pair);
  const __nv_bfloat162 both = which ? __high2bfloat162(values) : __low2bfloat162(values);
  return reinterpret_cast<const uint32_t&>(both);
}

// Each weight is its exact value, rounded once to bf16.
template <Coding kCoding>
class Dequantizer {
 public:
  __device__ explicit Dequantizer(Record record) {
    const auto [scales, zeros] = record.words;
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      if constexpr (kCoding == Coding::kFp8 || kCoding == Coding::kNvfp4) {
        scales_[i] = record.words[i];
      } else if constexpr (kCoding == Coding::kMxfp4) {
        scales_[i] =
            max_pairs(permute(scales, 0, i ? 0x4141 : 0x4040) << 7, 0x00400040);  // 0 is subnormal
      } else {
        scales_[i] = permute(scales, 0, i ? 0x3232 : 0x1010);
        offsets_[i] = kCoding == Coding::kInt4 ? permute(zeros, 0xc3, i ? 0x4141 : 0x4040)
                                               : as_large_float(zeros, i);
      }
    }
  }

  __device__ Dequantizer(const char* record, int record_bytes)
      : Dequantizer(read_record<kCoding>(record, record_bytes)) {}

  // `step` counts through the piece.
  template <int kRows = 2>
  __device__ void dequantize(Fragment& out, const Pack& piece, int step) const {
#pragma unroll
    for (int i = 0; i < 4; i += 2 / kRows) {
      out[i] = piece_chunks(kCoding) == 2
                   ? dequantize_nibbles(piece.pairs[step], step, i)
                   : dequantize_bytes(piece.pairs[step * 2 + i % 2], i % 2, i / 2);
    }
  }

 private:
  // 2^23 plus one of the bytes.
  __device__ static uint32_t as_large_float(uint32_t bytes, int index) {
    return permute(bytes, 0x4b000000, 0x7650 + index);
  }

  // Pair i of a step's word. Integers have it in nibbles i and i + 4.
  __device__ uint32_t dequantize_nibbles(uint32_t word, int step, int i) const {
    if constexpr (kCoding == Coding::kInt4) {
      const uint32_t shifted = masked_into(word >> 4 * i, 0x000f000f, 0x43004300);  // 128 + code
      return fma_pairs(fma_pairs(shifted, 0x3f803f80, offsets_[i % 2]), scales_[i % 2]);
    } else if constexpr (kCoding == Coding::kMxfp4) {
      return fma_pairs(fma_pairs(tiny_e2m1_pair(word, i), 0x7e807e80), scales_[i % 2]);
    } else {
      const uint32_t bytes = scales_[step / 2];
      const uint32_t rows = masked_into(step % 2 ? bytes >> 4 : bytes << 4, 0x0ff00ff0, 0x70007000);
      return fma_pairs(tiny_e2m1_pair(word, i), both_halves(rows, i % 2));
    }
  }

  // A word holds two pairs of one row.
  __device__ uint32_t dequantize_bytes(uint32_t word, int row, int pair) const {
    if constexpr (kCoding == Coding::kInt8) {
      const auto difference = [&](int index) {
        return __fsub_rn(__uint_as_float(as_large_float(word, index)),
                         __uint_as_float(offsets_[row]));
      };
      return fma_pairs(pack(difference(2 * pair), difference(2 * pair + 1)), scales_[row]);
    } else {
      const float2 values = to_floats(word >> 16 * pair);
      const float scale = __uint_as_float(scales_[row]);
      return pack(__fmul_rn(values.x, scale), __fmul_rn(values.y, scale));
    }
  }

  uint32_t scales_[2], offsets_[2];  // of the lane's two rows; NVFP4's, of two steps each
};

__host__ __device__ inline int strip_pieces(const QuantMatrix& matrix) {
  return matrix.columns / kChunkInputs / piece_chunks(matrix.coding);
}

__device__ inline const Pack* piece_of(const QuantMatrix& matrix, int strip, int piece) {
  const int64_t index = int64_t(strip) * strip_pieces(matrix) + piece;
  return static_cast<const Pack*>(matrix.pieces) + index * 32;
}

__device__ inline int group_of(const QuantMatrix& matrix, int chunk) {
  return unsigned(chunk) * kChunkInputs / unsigned(matrix.group);
}

__device__ inline const char* record_of(const QuantMatrix& matrix, int strip, int group) {
  return matrix.records + (int64_t(strip) * matrix.groups + group) * matrix.record_bytes;
}

// Of the two rows that a lane has of a strip. Strips past the last read as the last.
__device__ inline float2 row_scales_of(const QuantMatrix& matrix, int strip) {
  const int64_t first = int64_t(min(strip, matrix.rows / kStripRows - 1)) * kStripRows;
  return __ldg(reinterpret_cast<const float2*>(matrix.row_scales + first) + threadIdx.x % 32 / 4);
}

// Eight neighbouring weights of one row of an FP8 matrix. Four lanes of a piece hold a pair each.
__device__ inline Pack load_fp8_weights(const QuantMatrix& matrix, int row, int column) {
  const int strip = row / kStripRows, line = row % kStripRows, chunk = column / kChunkInputs;
  const int step = column % kChunkInputs / 16, half = column % 16 / 8;
  const Pack* lanes = piece_of(matrix, strip, chunk) + line / 2 * 4;
  const char* record = record_of(matrix, strip, group_of(matrix, chunk));
  const float scale = reinterpret_cast<const float*>(record)[line];
  Pack weights;
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const float2 values = to_floats(lanes[i].pairs[step * 2 + line % 2] >> 16 * half);
    weights.pairs[i] = pack(__fmul_rn(values.x, scale), __fmul_rn(values.y, scale));
  }
  return weights;
}

// Calls use(the coding as a constant).
template <class Use>
void with_coding(Coding coding, Use use) {
  switch (coding) {
    case Coding::kInt4:
      return use(std::integral_constant<Coding, Coding::kInt4>());
    case Coding::kInt8:
      return use(std::integral_constant<Coding, Coding::kInt8>());
    case Coding::kFp8:
      return use(std::integral_constant<Coding, Coding::kFp8>());
    case Coding::kMxfp4:
      return use(std::integral_constant<Coding, Coding::kMxfp4>());
    case Coding::kNvfp4:
      return use(std::integral_constant<Coding, Coding::kNvfp4>());
  }
}

}  // namespace pelton::quant
