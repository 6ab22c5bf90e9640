"""The library that is built from csrc/cpu, and the threads that run its kernels."""

from typing import Any

from torch import Tensor

from pelton_kernels import build
from pelton_kernels.library import Library

_kernels = Library("pelton_cpu")


def instruction_sets() -> list[str]:
    """The vector code that this processor can run, slowest first."""
    build.load("cpu")
    return list(_kernels.instruction_sets())


class Native:
    def __init__(self, instruction_set: str, threads: int) -> None:
        build.load("cpu")
        self._backend = _kernels.open_backend(instruction_set, threads)

    def __call__(self, op: str, *arguments: object) -> Any:
        return getattr(_kernels, op)(self._backend, *arguments)

    def tensor(self, op: str, *arguments: object) -> Tensor:
        result: Tensor = getattr(_kernels, op)(self._backend, *arguments)
        return result
