"""Steps as CUDA graphs."""

import gc
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import torch

from pelton_kernels.cuda.attention_plans import CASCADE, DECODE, DEEP, MOST_DEEP_ROWS, PREFILL
from pelton_kernels.types import StepShape

_DECODE_ROWS = (1, 2, 4, *range(8, 64, 8), *range(64, 257, 16), 320, 384, 448, 512)
# A launch that finds no work still takes time, so steps that share nothing have graphs without it.
_CASCADE_ROWS = (8, 16, 24, 32, 48, 64, 96, 128, 160, 192, 224, 256, 384, 512)
# Launched eagerly, a step of under 2,000 tokens would take the host longer than the device.
_PREFILL_ROWS = (16, 32, 64, 96, *range(128, 512, 64), *range(512, 2049, 128))
# Every span has drafts, and is short enough in context for the prefill kernel.
_DRAFTED_ROWS = (32, 48, 64, 96, 128, 160, 192, 224, 256)
STEP_SHAPES = (
    *(StepShape(rows, DECODE) for rows in _DECODE_ROWS),
    *(StepShape(rows, DECODE | DEEP) for rows in _DECODE_ROWS if rows <= MOST_DEEP_ROWS),
    *(StepShape(rows, DECODE | CASCADE) for rows in _CASCADE_ROWS),
    *(StepShape(rows, DECODE | DEEP | CASCADE | PREFILL, selects=True) for rows in _PREFILL_ROWS),
)


class CudaGraphs:
    shapes: Sequence[StepShape] = STEP_SHAPES
    drafted_shapes: Sequence[StepShape] = tuple(StepShape(rows, PREFILL) for rows in _DRAFTED_ROWS)

    def __init__(self, rehearses: bool) -> None:
        """cuBLAS sets itself up for each new shape, which no graph can hold."""
        self._rehearses = rehearses
        self._graph_pool = torch.cuda.graph_pool_handle()
        self._first_graph: torch.cuda.CUDAGraph | None = None  # a pool ends with its last graph
        self._capture_stream = torch.cuda.Stream()  # type: ignore[no-untyped-call]

    def capture(self, step: Callable[[], None]) -> Callable[[int], None]:
        torch.cuda.synchronize()
        if self._rehearses or not self._first_graph:
            with torch.cuda.stream(self._capture_stream):
                step()
        replay = self.record(step)
        torch.cuda.synchronize()
        replay()  # the first replay uploads the graph
        return lambda _live_rows: replay()

    def record(self, work: Callable[[], None]) -> Callable[[], None]:
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.stream(self._capture_stream), _no_collection():
            graph.capture_begin(self._graph_pool, "thread_local")  # the tiers' threads copy on
            try:
                work()
            finally:  # else a step that ran out of memory leaves the process unable to use the GPU
                graph.capture_end()
        self._first_graph = self._first_graph or graph
        return graph.replay


@contextmanager
def _no_collection() -> Iterator[None]:
    """Collecting a dropped engine frees its graphs and pinned memory, which ruins a capture."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
