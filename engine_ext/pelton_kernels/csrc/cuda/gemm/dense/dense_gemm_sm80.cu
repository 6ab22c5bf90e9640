// dense_gemm_sm80: epilogue(x @ weight.T) on cards other than Hopper, for up to 32 tokens or
// for any number of tiles of that many, each with an expert's weights.
// Shapes: x [T, K], weight [N, K], bf16; K % 64 == 0, N % 16 == 0.
// Layout: a block takes 16 rows of the weight, and streams them and x through a pipeline in shared
//         memory. Each warp multiplies 8 of the rows by 16 of the tokens.
// Sum:    each output is one K loop of mma, in order: the bits of cuBLASLt without split-K.
// Bound:  reading the weight once.
#include <algorithm>

#include "common/tensor_core.cuh"
#include "gemm/epilogues.cuh"

namespace pelton {
namespace {

constexpr int kThreads = 128;
constexpr int kRows = 16;
constexpr int kMaxTokens = 32;
constexpr int kStagePanels = 4;
constexpr int kStages = 4;

// Panels hold the weight's rows, then the tokens' rounded up to 8.
__host__ __device__ int panel_bytes(int tokens) {
  return (kRows + ceil_div(tokens, 8) * 8) * kPanelRowBytes;
}

template <class Epilogue>
__global__ void __launch_bounds__(kThreads)
    dense_gemm_sm80_kernel(const DenseGemm gemm, const Epilogue epilogue) {
  const RowTile* tiles = gemm.groups.tiles;
  const RowTile tile = tiles ? tiles[blockIdx.y] : RowTile{0, uint16_t(gemm.x.rows), 0};
  const int tokens = tile.rows, inputs = gemm.x.columns, panels = inputs / kPanelWidth;
  if (!tokens) return;
  const auto* x = gemm.x.data;
  const auto x_row = [&](int token) {
    const int* sources = gemm.groups.sources;
    return x + int64_t(sources ? sources[tile.first_row + token] : tile.first_row + token) * inputs;
  };
  const auto* weight = gemm.weight.data + int64_t(tile.expert) * gemm.outputs * inputs;
  const int warp = threadIdx.x / 32, lane = threadIdx.x % 32;
  const uint32_t pipeline = dynamic_shared_memory();
  const auto address = [&](int panel, int line, int piece) {
    return pipeline + panel % (kStages * kStagePanels) * panel_bytes(tokens) +
           swizzle(line * kPanelRowBytes + piece * 16);
  };
  const auto load_stage = [&](int first_panel) {
    const int piece = threadIdx.x % 8;
    for (int line = threadIdx.x / 8; line < kRows + tokens; line += kThreads / 8) {
      const bf16* row = line < kRows ? weight + (int64_t(blockIdx.x) * kRows + line) * inputs
                                     : x_row(line - kRows);
#pragma unroll
      for (int panel = first_panel; panel < first_panel + kStagePanels; ++panel) {
        if (panel >= panels) break;
        copy_async(address(panel, line, piece), row + panel * kPanelWidth + piece * 8);
      }
    }
    commit_copies();
  };

  const int first_token = warp / 2 * 16, first_row = warp % 2 * 8;
  // Lanes past the last token read it again, and their sums are dropped.
  const int x_line = kRows + min(first_token + lane % 16, tokens - 1);
  float sums[4] = {};
  for (int stage = 0; stage < kStages - 1; ++stage) load_stage(stage * kStagePanels);
  for (int first = 0; first < panels; first += kStagePanels) {
    wait_for_copies<kStages - 2>();
    __syncthreads();
    load_stage(first + (kStages - 1) * kStagePanels);
    if (first_token >= tokens) continue;
#pragma unroll
    for (int panel = first; panel < first + kStagePanels; ++panel) {
      if (panel >= panels) break;
      Fragment a[4], b[2];
#pragma unroll
      for (int i = 0; i < 4; ++i) load_matrices(a[i], address(panel, x_line, 2 * i + lane / 16));
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        load_matrices(b[i], address(panel, first_row + lane % 8, 4 * i + lane / 8));
      }
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        mma(sums, a[i], b[i / 2][i % 2 * 2], b[i / 2][i % 2 * 2 + 1]);
      }
    }
  }

  const int column = blockIdx.x * kRows + first_row + lane % 4 * 2;
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int token = first_token + half * 8 + lane / 4;
    if (token >= tokens) return;
    const auto row = epilogue.row(tile.first_row + token);
    typename Epilogue::template Fetched<1> fetched;
    for_expert(epilogue, tile.expert * gemm.outputs).fetch(row, column, fetched);
    epilogue.finish(row, column, fetched, Pairs<1>{pack(sums[2 * half], sums[2 * half + 1])});
  }
}

}  // namespace

void dense_gemm_sm80(const DenseGemm& gemm, const Output& output) {
  const auto& [tiles, most_tiles, settled, sources] = gemm.groups;
  require((tiles || gemm.x.rows <= kMaxTokens) && gemm.x.columns % kPanelWidth == 0 &&
              gemm.outputs % kRows == 0,
          "dense_gemm_sm80: the shapes do not fit");
  const Grid grid = {
      dim3(gemm.outputs / kRows, tiles ? most_tiles : 1), kThreads,
      kSwizzleSpan + kStages * kStagePanels * panel_bytes(std::min(gemm.x.rows, kMaxTokens)), 1,
      /*starts_early=*/false};
  with_epilogue(output, gemm.outputs, [&](auto epilogue) {
    launch<dense_gemm_sm80_kernel<decltype(epilogue)>>(grid, gemm, epilogue);
  });
}

}  // namespace pelton
