"""The CPU's like of a CUDA graph: a list of kernel calls, replayed with no Python between them."""

from collections.abc import Callable, Sequence

from pelton_kernels.cpu.native import Native
from pelton_kernels.types import StepShape


class CpuGraphs:
    # Few will do, since a replay skips the rows that pad it.
    shapes: Sequence[StepShape] = tuple(map(StepShape, (16, 64, 256, 1024)))
    drafted_shapes: Sequence[StepShape] = ()

    def __init__(self, native: Native) -> None:
        self._native = native

    def capture(self, step: Callable[[], None]) -> Callable[[int], None]:
        """`step` may compute only through the ops of this back end. Capturing it runs nothing."""
        self._native("begin_capture")
        try:
            step()
        finally:
            graph = self._native("end_capture")

        # The graph has only addresses: `step` keeps their tensors alive.
        def replay(live_rows: int, _owner: object = step) -> None:
            self._native("replay", graph, live_rows)

        return replay

    def record(self, work: Callable[[], None]) -> Callable[[], None]:
        """A graph here could not hold its calls to torch."""
        return work
