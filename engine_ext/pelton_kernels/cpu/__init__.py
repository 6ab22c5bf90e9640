"""The ops on the CPU, as kernels from csrc/cpu."""

import torch

from pelton_kernels.cpu.attention import CpuAttention
from pelton_kernels.cpu.encoder import CpuEncoder
from pelton_kernels.cpu.graphs import CpuGraphs
from pelton_kernels.cpu.layers import CpuLayers
from pelton_kernels.cpu.native import Native, instruction_sets
from pelton_kernels.cpu.sampling import CpuSampling
from pelton_kernels.cpu.threads import default_threads

__all__ = ["CpuOps", "instruction_sets"]


class CpuOps(CpuLayers, CpuAttention, CpuSampling, CpuEncoder):
    def __init__(
        self, dtype: torch.dtype, *, threads: int | None = None, instruction_set: str | None = None
    ) -> None:
        self.instruction_set = instruction_set or instruction_sets()[-1]
        self.threads = threads or default_threads()
        self._native = Native(self.instruction_set, self.threads)
        CpuLayers.__init__(self, dtype)
        self.graphs = CpuGraphs(self._native)
