"""Inputs that depend on how many drafts a step rejected, which the host does not know yet.

The host lays them out as if none were rejected. The device then lowers the words that would differ.
"""

import numpy as np
import torch
from torch import Tensor

from pelton_engine.runtime.cache.store import Rows
from pelton_kernels.types import Ints

_NO_FLOOR = np.iinfo(np.int32).min
_NO_TOKEN = np.iinfo(np.int32).max
_LEAST_ROOM = 64


class MovingInputs:
    """Sections of words, which go to the device in one copy."""

    def __init__(self, rows: Rows, last_rows: Ints, last_samples: Ints, drafts: Ints) -> None:
        """For each sequence: its span's last row, where that row's sample is, and its drafts."""
        self._sections: list[Ints] = []
        self._size = 0
        self._moves: list[tuple[Ints | slice, Ints, Ints | int]] = []
        self._drafts = np.append(drafts, np.int32(0))
        self._checked = self._lay_out_check(rows, last_rows, last_samples) if drafts.any() else None

    def add(self, words: Ints) -> slice:
        section = slice(self._size, self._size + words.size)
        self._sections.append(words.ravel())
        self._size = section.stop
        return section

    def add_lines(self, lines: Ints) -> list[slice]:
        """For words whose count varies. They get room to spare, so that later ones stay put."""
        count, size = lines.shape
        room = max(_LEAST_ROOM, 1 << size.bit_length())
        padded = np.zeros((count, room), np.int32)
        padded[:, :size] = lines
        section = self.add(padded)
        return [slice(first, first + size) for first in range(section.start, section.stop, room)]

    def add_moving(self, words: Ints, sequences: Ints) -> slice:
        """Each word falls by the rejected drafts of its sequence."""
        section = self.add(words)
        self.move(section, sequences)
        return section

    def move(self, indices: Ints | slice, sequences: Ints, floors: Ints | int = _NO_FLOOR) -> None:
        self._moves.append((indices, sequences, floors))

    @property
    def sizes(self) -> tuple[int, ...]:
        return tuple(map(len, self._sections))

    def arrays(self) -> list[Ints]:
        """For `settle`."""
        words = np.concatenate(self._sections, dtype=np.int32)
        if not self._checked:
            return [words]
        # Words that stay belong to one more sequence, which has no drafts.
        owners = np.full(len(words), len(self._drafts) - 1, np.int32)
        least = np.full(len(words), _NO_FLOOR, np.int32)
        for indices, sequences, floors in self._moves:
            owners[indices], least[indices] = sequences, floors
        words -= self._drafts[owners]
        return [words, owners, least, *self._checked]

    def _lay_out_check(self, rows: Rows, last_rows: Ints, last_samples: Ints) -> list[Ints]:
        """Each draft beside the sample before it: a place among the pending tokens, and a least.

        A draft that the host knows is its own least, at the place that holds zero. Every line
        ends in a draft that is no token.
        """
        drafts = self._drafts[:, None]
        back = drafts - 1 - np.arange(drafts.max() + 1)
        is_draft, back = back >= 0, np.maximum(back, 0)
        tokens = rows.tokens[np.append(last_rows, 0)[:, None] - back]
        samples = np.append(last_samples, 1)[:, None] - back - 1
        places = np.array([np.where(tokens < 0, ~tokens, -1), samples * is_draft], np.int32)
        known = np.where(is_draft, np.maximum(tokens, 0), _NO_TOKEN)
        return [places, np.array([known, np.full_like(known, _NO_FLOOR)], np.int32)]


def settle(arrays: list[Tensor], pending: Tensor) -> Tensor:
    """On the device: the words as they truly are."""
    if len(arrays) == 1:
        return arrays[0]
    words, owners, least, places, known = arrays
    drafted, sampled = pending[places].clamp_(min=known)
    accepted = (drafted != sampled).view(torch.uint8).argmax(1)
    return words.add_(accepted[owners]).clamp_(min=least)
