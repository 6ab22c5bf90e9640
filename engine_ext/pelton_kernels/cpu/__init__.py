"""The ops on the CPU, as kernels from csrc/cpu."""

from collections.abc import Callable, Sequence

import torch

from pelton_kernels.cpu.attention import CpuAttention
from pelton_kernels.cpu.deltanet import CpuDeltaNet
from pelton_kernels.cpu.gemm import CpuGemm
from pelton_kernels.cpu.lora import CpuLora
from pelton_kernels.cpu.moe import CpuMoe
from pelton_kernels.cpu.native import Native, instruction_sets
from pelton_kernels.cpu.sampling import CpuSampling
from pelton_kernels.cpu.threads import default_threads
from pelton_kernels.types import StepShape

__all__ = ["CpuOps", "instruction_sets"]


class CpuOps(CpuLora, CpuMoe, CpuAttention, CpuDeltaNet, CpuSampling):
    # Few will do, since a replay skips the rows that pad it.
    step_shapes: Sequence[StepShape] = tuple(map(StepShape, (16, 64, 256, 1024)))

    def __init__(
        self, dtype: torch.dtype, *, threads: int | None = None, instruction_set: str | None = None
    ) -> None:
        self.instruction_set = instruction_set or instruction_sets()[-1]
        self.threads = threads or default_threads()
        self._native = Native(self.instruction_set, self.threads)
        CpuGemm.__init__(self, dtype)

    def capture(self, step: Callable[[], None]) -> Callable[[int], None]:
        """`step` may compute only through these ops. Recording it runs nothing."""
        self._native("begin_capture")
        try:
            step()
        finally:
            graph = self._native("end_capture")

        # The recording has only addresses: `step` keeps their tensors alive.
        def replay(live_rows: int, _owner: object = step) -> None:
            self._native("replay", graph, live_rows)

        return replay
