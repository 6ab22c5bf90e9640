"""A drafter's passes as graphs.

They have too many shapes to capture at start: any count of rows, of sequences and of drafts. So a
shape runs eagerly at first, and is recorded when it comes again.
"""

from collections import OrderedDict
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from pelton_kernels.ops import GraphCapturer
from pelton_kernels.transfer import overwrite, upload, views_like
from pelton_kernels.types import Ints

Work = Callable[[list[Tensor]], None]

_MOST_SHAPES = 256  # those that were used last


class _Recording(NamedTuple):
    words: Tensor
    replay: Callable[[], None]


class Recordings:
    def __init__(self, capturer: GraphCapturer | None, device: torch.device) -> None:
        self._capturer, self._device = capturer, device
        self._seen: OrderedDict[Hashable, _Recording | None] = OrderedDict()

    def run(self, work: Work, arrays: Sequence[Ints], shape: Hashable | None) -> None:
        """Gives the work these arrays on the device. Work of one `shape` differs only in them."""
        if shape is None or not self._capturer:
            return work(upload(arrays, self._device))
        key = shape, *(array.shape for array in arrays)
        if key not in self._seen:
            self._seen[key] = None
            if len(self._seen) > _MOST_SHAPES:
                self._seen.popitem(last=False)
            return work(upload(arrays, self._device))
        self._seen.move_to_end(key)
        if (recording := self._seen[key]) is None:
            size = sum(array.size for array in arrays)
            words = torch.empty(size, dtype=torch.int32, device=self._device)
            replay = self._capturer.record(partial(work, views_like(words, arrays)))
            recording = self._seen[key] = _Recording(words, replay)
        overwrite(recording.words, arrays)
        recording.replay()

    def clear(self) -> None:
        self._seen.clear()
