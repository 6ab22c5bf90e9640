"""What the loop and a grammar process say to each other.

A ticket names one request. A call is the requests that share one compiled grammar.
"""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from pelton_engine.core.request import Constraint


class VocabularySource(NamedTuple):
    folder: Path
    size: int
    end_ids: frozenset[int]


class Begin(NamedTuple):
    """It is answered with Compiled or Rejected."""

    ticket: int
    call: int
    constraint: Constraint | None  # only with the first request of a call
    prompt_tokens: int
    output_ids: Sequence[int]
    min_tokens: int
    end_ids: frozenset[int]
    tell_forced: bool = False


class Place(NamedTuple):
    """Post this request's masks in a row of the bitmask buffer, from its next one on."""

    ticket: int
    row: int
    placing: int  # for their stamps


class Advance(NamedTuple):
    sampled: Sequence[tuple[int, int]]  # (ticket, token) to consume, before posting the next mask


class Foresee(NamedTuple):
    """Also post the mask that would follow each drafted token. It voids the last such message."""

    drafts: Sequence[tuple[int, Sequence[int], int]]  # a ticket, its drafts, their first row
    placing: int  # for their stamps


class Release(NamedTuple):
    """With a call's last request goes all work on its grammar."""

    ticket: int


class Ping(NamedTuple):
    """A worker sends it back."""


class Compiled(NamedTuple):
    ticket: int


class Forced(NamedTuple):
    """The grammar allows nothing but these tokens from this position on."""

    ticket: int
    position: int
    tokens: list[int]


class Rejected(NamedTuple):
    """The grammar does not compile, can go no further, or has spent its budget."""

    ticket: int
    error: str
    transient: bool = False  # the grammar is not at fault: its sandbox was lost


ToWorker = Begin | Place | Advance | Foresee | Release | Ping
FromWorker = Compiled | Forced | Rejected
