// encoder_attention: attention within packed items, where each row sees all of its item's rows.
// Shapes: qkv [rows, 3, heads, head size]; the size is a multiple of 8, up to 128.
// Layout: see tile_attention.cuh. Any 16 rows of qkv serve as a page. A head is padded to 64, 96 or
//         128: its queries with zeros, and its keys and values with whatever follows them.
// Sum:    one online softmax over tiles of 64 keys, which count from the item's first row.
// Bound:  exp, and the tensor cores; latency for short items.
#include "attention/tile_attention.cuh"

namespace pelton {
namespace {

using namespace tiled;

template <int kPadded>
struct EncoderWork {
  using Element = bf16;
  static constexpr int kHeadSize = kPadded;

  __host__ __device__ static constexpr BlockShape shape(bool hopper) {
    if (!is_pipelined(kHeadSize, hopper)) return lockstep::shape(kHeadSize, hopper);
    return kHeadSize == 64 ? BlockShape{4, 16, 1, 32, 112, true}
                           : BlockShape{3, 8, 1, 32, 160, true};
  }

  EncoderAttention op;

  CUtensorMap map() const { return line_map(op.qkv); }
  __host__ __device__ int heads() const { return op.heads; }
  __device__ float scale() const { return __fmul_rn(op.scale, kLog2E); }
  __device__ int width() const { return op.heads * op.head_size; }
  __device__ KeyLayout layout() const { return {op.head_size, op.qkv.columns, 0, width()}; }
  __device__ const bf16* lines() const { return op.qkv.data; }
  __device__ bool reads_old_keys() const { return false; }
  __device__ bool has_kernel_beside() const { return false; }
  __device__ int items() const { return *op.plan; }

  __device__ Unit unit(int index, int head, int) const {
    const EncoderItem item = reinterpret_cast<const EncoderItem*>(op.plan + 1)[index];
    Unit unit = {head};
    unit.first_token = item.first_row;
    unit.first_pair = item.first_query;
    unit.end_pair = min(item.first_query + shape(PELTON_HOPPER).groups * kGroupRows, item.length);
    unit.last_key = item.length - 1;
    unit.is_split = false;
    return unit;
  }

  __device__ PagePlace find_page(const Unit& unit, int index) const {
    return {unit.first_token + min(index, unit.last_key / kPageTokens) * kPageTokens,
            width() + unit.head * op.head_size};
  }

  __device__ const bf16* query(const Unit& unit, int pair) const {
    return lines() + int64_t(unit.first_token + pair) * op.qkv.columns + unit.head * op.head_size;
  }

  __device__ bf16* output(const Unit& unit, int pair) const {
    return op.out + int64_t(unit.first_token + pair) * width() + unit.head * op.head_size;
  }

  class Rows {
   public:
    __device__ Rows(const EncoderWork& work, const Unit& unit, uint32_t)
        : work_(work), unit_(unit) {}

    __device__ void mask(Sums& scores, int tile) const {
      if (tile < (unit_.last_key + 1) / kTileKeys) return;
      mask_future(scores, 0, tile, unit_.last_key);
      mask_future(scores, 1, tile, unit_.last_key);
    }

    __device__ void end_subsplit(int, const Softmax (&softmax)[2],
                                 const Sums (&out)[head_panels(kHeadSize)]) const {
      const Softmax ended[] = {pelton::end_subsplit(softmax[0]), pelton::end_subsplit(softmax[1])};
      write_rows<kHeadSize>(work_, unit_, ended, out);
    }

    __device__ void finish(const EncoderWork&, const Unit&) const {}

   private:
    const EncoderWork& work_;
    const Unit& unit_;
  };
};

template <class Use>
void with_padded_size(int head_size, Use use) {
  require(head_size % 8 == 0 && head_size <= 128,
          "encoder_attention: a head's size is a multiple of 8, up to 128");
  if (head_size <= 64) return use(std::integral_constant<int, 64>());
  if (head_size <= 96) return use(std::integral_constant<int, 96>());
  use(std::integral_constant<int, 128>());
}

}  // namespace

int64_t encoder_block_rows(int head_size) {
  int rows;
  with_padded_size(head_size, [&](auto size) { rows = item_limits<EncoderWork<size()>>().pairs; });
  return rows;
}

void encoder_attention(const EncoderAttention& op) {
  with_padded_size(op.head_size,
                   [&](auto size) { launch_units(EncoderWork<size()>{op}, op.most_items); });
}

}  // namespace pelton
