"""Which running sequences attend to their first pages together."""

import numpy as np
import pytest

from pelton_engine.runtime.cache.cascade import group_by_prefix


def grouped(*sequences):
    """Each sequence is its pages. The rest of its row is stale, and equal to the others'."""
    pages = np.full((len(sequences) + 1, 200), 7, np.int32)
    for slot, own in enumerate(sequences):
        pages[slot, : len(own)] = own
    written = np.array([16 * len(own) for own in sequences], np.int32)
    prefixes = group_by_prefix(pages, np.arange(len(sequences), dtype=np.int32), written)
    groups = {}
    for slot in np.flatnonzero(prefixes.keys) if prefixes else ():
        groups.setdefault((prefixes.groups[slot], prefixes.keys[slot]), []).append(slot)
    return sorted((slots, keys) for (_, keys), slots in groups.items())


def run(first, count):
    return list(range(first, first + count))


def test_short_or_absent_prefixes_form_no_group():
    assert grouped(run(100, 30), run(200, 30)) == []
    assert grouped(run(100, 15) + run(200, 30), run(100, 15) + run(300, 30)) == []


def test_a_prefix_ends_at_the_last_whole_tile_that_all_have_written():
    shared = run(100, 39)
    assert grouped(shared + run(200, 9), shared, run(400, 50)) == [([0, 1], 36 * 16)]


@pytest.mark.parametrize(
    ("own", "expected"), [(4, [([0, 1, 2, 3], 320)]), (40, [([0, 2], 960), ([1, 3], 960)])]
)
def test_sequences_join_the_group_that_saves_the_most(own, expected):
    first, second = (run(100, 20) + run(start, own) for start in (200, 300))
    assert grouped(first, second, first, second) == expected
