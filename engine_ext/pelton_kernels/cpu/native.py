"""The library that is built from csrc/cpu, and the threads that run its kernels."""

from typing import Any

import torch
from torch import Tensor

from pelton_kernels import build


def instruction_sets() -> list[str]:
    """The vector code that this processor can run, slowest first."""
    build.load("cpu")
    return list(torch.ops.pelton_cpu.instruction_sets())


class Native:
    def __init__(self, instruction_set: str, threads: int) -> None:
        build.load("cpu")
        self._backend = torch.ops.pelton_cpu.open_backend(instruction_set, threads)

    def __call__(self, op: str, *arguments: object) -> Any:
        return getattr(torch.ops.pelton_cpu, op)(self._backend, *arguments)

    def tensor(self, op: str, *arguments: object) -> Tensor:
        result: Tensor = getattr(torch.ops.pelton_cpu, op)(self._backend, *arguments)
        return result
