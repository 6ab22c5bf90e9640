"""The library that is built from csrc/cpu, and the threads that run its kernels."""

from typing import Any

import torch
from torch import Tensor

from pelton_kernels import build
from pelton_kernels.types import Batch, Norm
from pelton_kernels.weights import Format, Weight

# `Format` in csrc/cpu/arguments.h.
_GROUPED_FORMATS = {
    Format.INT4_GROUPS: 0,
    Format.INT8_GROUPS: 1,
    Format.FP8_GROUPS: 2,
    Format.MXFP4: 3,
}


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


def batch_tensors(batch: Batch) -> list[Tensor]:
    return [batch.positions, batch.slots, batch.cache_rows, batch.block_tables]


def norm_fields(norm: Norm | None) -> tuple[Tensor | None, float, float]:
    return (None, 0.0, 1.0) if norm is None else (norm.weight, norm.eps, norm.gain)


def weight_fields(weight: Weight) -> tuple[object, ...]:
    groups = (weight.group, _GROUPED_FORMATS.get(weight.format, 0), weight.zeros, weight.order)
    return weight.values, weight.scales, weight.bias, *groups
