"""The library that is built from csrc/cuda. Its kernels write into tensors that they are given."""

from enum import IntEnum
from typing import Any

import torch
from torch import Tensor

from pelton_kernels.types import Norm

kernels: Any = torch.ops.pelton_cuda  # once `build.load` has run

_DEVICE = torch.device("cuda")


class Epilogue(IntEnum):
    STORE = 0
    ADD = 1
    GATE = 2
    ACTIVATE = 3


def empty(*shape: int) -> Tensor:
    return torch.empty(shape, dtype=torch.bfloat16, device=_DEVICE)


def norm_fields(norm: Norm | None) -> tuple[Tensor | None, float, float]:
    return (None, 0.0, 1.0) if norm is None else (norm.weight, norm.eps, norm.gain)
