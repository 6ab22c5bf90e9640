"""The library that is built from csrc/cuda. Its kernels write into tensors that they are given."""

import torch
from torch import Tensor

from pelton_kernels.library import Library

kernels = Library("pelton_cuda")

_DEVICE = torch.device("cuda")


def empty(*shape: int, dtype: torch.dtype = torch.bfloat16) -> Tensor:
    return torch.empty(shape, dtype=dtype, device=_DEVICE)
