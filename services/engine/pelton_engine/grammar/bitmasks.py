"""The shared memory in which the grammar processes post each running request's next mask."""

import mmap
import os
import tempfile
import weakref
from typing import NamedTuple

import numpy as np

from pelton_kernels.fence import fence

_STAMP_BYTES = 8


class Stamp(NamedTuple):
    """Says what a mask is for. It is written after the mask, and must be read before it."""

    placing: int  # new whenever a request takes a slot
    position: int  # of the token that the mask is to choose


class Bitmasks:
    """Bit t % 32 of `masks[row, t // 32]` allows token t."""

    def __init__(self, rows: int, vocab_size: int, descriptor: int | None = None) -> None:
        """With the `descriptor` of another process's board, this is the same memory."""
        self.descriptor = _open_shared_file() if descriptor is None else descriptor
        weakref.finalize(self, os.close, self.descriptor)
        self._mask_bytes = -(-vocab_size // 128) * 16  # a GPU reads 16 at a time
        self._stamps_at = rows * self._mask_bytes
        os.ftruncate(self.descriptor, self._stamps_at + rows * _STAMP_BYTES)
        self._memory = mmap.mmap(self.descriptor, 0)
        self.words = np.frombuffer(self._memory, np.int32)
        masks, stamps = np.split(self.words, [self._stamps_at // 4])
        self.masks, self.stamps = masks.reshape(rows, -1), stamps.reshape(rows, -1)

    def post(self, row: int, stamp: Stamp, mask: bytes) -> None:
        mask, start = mask[: self._mask_bytes], row * self._mask_bytes
        self._memory[start : start + len(mask)] = mask
        fence()
        self.stamps[row] = stamp

    def stamp(self, row: int) -> Stamp:
        return Stamp(*self.stamps[row].tolist())


def _open_shared_file() -> int:
    if hasattr(os, "memfd_create"):
        return os.memfd_create("masks")
    with tempfile.TemporaryFile() as file:
        return os.dup(file.fileno())
