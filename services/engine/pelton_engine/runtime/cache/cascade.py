"""Finds the running sequences whose first pages are the same, so that attention reads them once."""

from collections.abc import Iterator

import numpy as np

from pelton_engine.core.plan import PAGE_TOKENS
from pelton_kernels.types import Ints, Prefixes

_RUN_PAGES = 4  # prefixes are compared, and shared, in runs of this many pages
_RUN_TOKENS = _RUN_PAGES * PAGE_TOKENS
SHORTEST_SHARED = 4 * _RUN_TOKENS  # less saves no more than it costs to hand over

_Group = tuple[Ints, int]  # rows, and the runs that they share


def group_by_prefix(pages: Ints, slots: Ints, written: Ints) -> Prefixes | None:
    """`pages` has every slot's block table. `written` positions of each of `slots` are computed.

    A sequence joins one group: that with which the fewest keys are read in all.
    """
    runs = written // _RUN_TOKENS
    # A page is only ever held together with a prefix of the same content.
    last_pages = pages[slots, _RUN_PAGES - 1 : int(runs.max()) * _RUN_PAGES : _RUN_PAGES]
    marks = np.where(
        np.arange(last_pages.shape[1]) < runs[:, None], last_pages, -1 - slots[:, None]
    )
    marks = np.column_stack([marks, -1 - slots])  # where any two part at the latest
    prefixes = Prefixes(np.arange(len(pages), dtype=np.int32), np.zeros(len(pages), np.int32))
    for rows, shared_runs in _best_groups(marks, np.arange(len(slots), dtype=np.int32), 0):
        prefixes.groups[slots[rows]] = len(pages) + slots[rows[0]]  # no lone slot has this number
        prefixes.keys[slots[rows]] = shared_runs * _RUN_TOKENS
    return prefixes if prefixes.keys.any() else None


def _best_groups(marks: Ints, rows: Ints, known: int) -> list[_Group]:
    """`rows` agree on their first `known` marks."""
    if len(rows) < 2:
        return []
    later = marks[rows, known:]
    common = known + int((later != later[0]).any(axis=0).argmax())
    apart = [
        group
        for branch in _branches(marks[rows, common])
        for group in _best_groups(marks, rows[branch], common + 1)
    ]
    if common * _RUN_TOKENS < SHORTEST_SHARED:
        return apart
    return max([(rows, common)], apart, key=lambda groups: sum((len(g) - 1) * n for g, n in groups))


def _branches(marks: Ints) -> Iterator[Ints]:
    """The places of each mark that occurs more than once."""
    values, counts = np.unique(marks, return_counts=True)
    return (np.flatnonzero(marks == value).astype(np.int32) for value in values[counts > 1])
