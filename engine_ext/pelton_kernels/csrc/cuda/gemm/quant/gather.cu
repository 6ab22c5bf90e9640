// gather_inputs: out[row, column] = x[row, order[column]], or 0 where the order is negative; for
// matrices whose groups are not runs of inputs. With groups of rows, each has its expert's order,
// and is fetched from its source. With no order, rows are only fetched.
// Bound: launch latency at few rows; memory bandwidth.
#include "common/common.cuh"

namespace pelton {
namespace {

constexpr int kThreads = 256;

// One block per row.
__global__ void gather_inputs_kernel(const Matrix x, const int* order, int columns,
                                     const Groups groups, bf16* out) {
  wait_for_inputs();
  let_next_kernel_start();  // which may read the groups at once
  uint2 listed = {};
  if (groups.tiles) listed = __ldcg(reinterpret_cast<const uint2*>(groups.tiles + blockIdx.y));
  if (groups.tiles && blockIdx.x >= (listed.y & 0xffff)) return;
  const int64_t row = listed.x + blockIdx.x, expert = listed.y >> 16;
  const auto* inputs = reinterpret_cast<const uint16_t*>(x.data) +
                       (groups.sources ? __ldcg(groups.sources + row) : row) * x.columns;
  if (!order) {
    for (int column = 8 * threadIdx.x; column < columns; column += 8 * kThreads) {
      store(out + row * columns + column,
            load_pack(reinterpret_cast<const bf16*>(inputs) + column));
    }
    return;
  }
  const auto fetch = [&](int input) -> uint32_t { return input < 0 ? 0 : __ldcg(inputs + input); };
  for (int column = 2 * threadIdx.x; column < columns; column += 2 * kThreads) {
    const int2 taken = *reinterpret_cast<const int2*>(order + expert * columns + column);
    store(out + row * columns + column, fetch(taken.x) | fetch(taken.y) << 16);
  }
}

}  // namespace

void gather_inputs(const Matrix& x, OrNull<const int> order, const Groups& groups, int most_rows,
                   Matrix out) {
  const dim3 blocks(most_rows, groups.tiles ? groups.most_tiles : 1);
  launch<gather_inputs_kernel>({blocks, kThreads}, x, order.data, out.columns, groups, out.data);
}

}  // namespace pelton
