"""The library that is built from csrc/cuda. Its kernels write into tensors that they are given."""

from typing import Any

import torch
from torch import Tensor

kernels: Any = torch.ops.pelton_cuda  # once `build.load` has run

_DEVICE = torch.device("cuda")


def empty(*shape: int, dtype: torch.dtype = torch.bfloat16) -> Tensor:
    return torch.empty(shape, dtype=dtype, device=_DEVICE)
