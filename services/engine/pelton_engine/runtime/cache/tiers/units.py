"""A kind's pages or snapshots on the device, each of which is a slice of many tensors."""

import math
from collections.abc import Iterator, Sequence
from itertools import groupby

import numpy as np
import torch
from torch import Tensor

from pelton_kernels.transfer import upload

_WORDS = {8: torch.int64, 4: torch.int32, 2: torch.int16}


class Units:
    """Moves whole units to and from rows of bytes.

    On a CPU numpy moves them, since torch's threads would go on spinning beside the kernels'.
    """

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        """The first dimension of each counts the units. Those of one allocation are in order."""
        rows = [tensor.flatten(1).view(torch.uint8) for tensor in tensors]
        self._word = _WORDS[math.gcd(8, *(each.shape[1] for each in rows))]
        alike = groupby(rows, lambda each: (each.untyped_storage().data_ptr(), each.shape))
        self._stacks = [_stack([*each]).view(self._word) for _, each in alike]

    def gather(self, units: Sequence[int], rows: Tensor) -> None:
        [indices] = upload([np.array(units, np.int32)], rows.device)
        for stack, part in self._parts(rows):
            if stack.is_cuda:
                torch.index_select(stack, 0, indices, out=part)
            else:
                part.numpy()[:] = stack.numpy()[indices.numpy()]

    def scatter(self, units: Sequence[int], rows: Tensor) -> None:
        [indices] = upload([np.array(units, np.int32)], rows.device)
        for stack, part in self._parts(rows):
            if stack.is_cuda:
                stack[indices] = part
            else:
                stack.numpy()[indices.numpy()] = part.numpy()

    def _parts(self, rows: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        first = 0
        for stack in self._stacks:
            _, layers, words = stack.shape
            part = rows.view(self._word)[:, first : first + layers * words]
            yield stack, part.view(len(rows), layers, words)
            first += layers * words


def _stack(layers: list[Tensor]) -> Tensor:
    """[units, layers, bytes], of tensors that lie back to back."""
    units, size = layers[0].shape
    return layers[0].as_strided((units, len(layers), size), (size, units * size, 1))
