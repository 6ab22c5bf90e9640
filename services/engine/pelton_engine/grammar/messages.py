"""What the loop and a grammar process say to each other. A ticket names one request's matcher."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from pelton_engine.core.request import Constraint


class VocabularySource(NamedTuple):
    folder: Path
    size: int
    end_ids: frozenset[int]


class Compile(NamedTuple):
    ticket: int
    constraint: Constraint
    prompt_tokens: int
    output_ids: Sequence[int]
    min_tokens: int
    end_ids: frozenset[int]


class Place(NamedTuple):
    """Post this matcher's masks in a row of the board, from its next one on."""

    ticket: int
    row: int
    placing: int  # for their stamps


class Advance(NamedTuple):
    sampled: Sequence[tuple[int, int]]  # (ticket, token) to consume, before posting the next mask


class Release(NamedTuple):
    ticket: int


class Compiled(NamedTuple):
    ticket: int


class Rejected(NamedTuple):
    """The grammar does not compile, or can go no further."""

    ticket: int
    error: str
