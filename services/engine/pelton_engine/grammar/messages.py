"""What the loop and the grammar process say to each other. A ticket names one request's matcher."""

import mmap
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from pelton_engine.core.request import Constraint

Masks = NDArray[np.int32]  # [rows, words]: bit t % 32 of word t // 32 allows token t


class Compile(NamedTuple):
    ticket: int
    constraint: Constraint
    output_ids: Sequence[int]
    min_tokens: int
    end_ids: frozenset[int]


class Advance(NamedTuple):
    sampled: Sequence[tuple[int, int]]  # (ticket, token) to consume first
    rows: Sequence[tuple[int, int]]  # (ticket, row of the shared masks) to fill then


class Release(NamedTuple):
    ticket: int


class Ready(NamedTuple):
    """The vocabulary is loaded, so messages are read promptly from now on."""


class Compiled(NamedTuple):
    ticket: int
    error: str


class Advanced(NamedTuple):
    errors: dict[int, str]  # by ticket; the masks of these allow nothing


def mask_words(vocab_size: int) -> int:
    return -(-vocab_size // 32)


def map_masks(descriptor: int, vocab_size: int) -> Masks:
    return np.frombuffer(mmap.mmap(descriptor, 0), np.int32).reshape(-1, mask_words(vocab_size))
