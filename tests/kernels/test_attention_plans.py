"""A plan, walked as launchers.h describes it, takes every row through each of its tiles once."""

from collections import Counter

import numpy as np
import pytest

from pelton_kernels.cuda.attention_encoder import plan_blocks
from pelton_kernels.cuda.attention_plans import (
    CASCADE,
    DECODE,
    DEEP,
    PREFILL,
    WAVES,
    AttentionPlanner,
)
from pelton_kernels.cuda.attention_routes import KernelLimits
from pelton_kernels.cuda.graphs import STEP_SHAPES
from pelton_kernels.types import Prefixes, Spans

LIMITS = KernelLimits(128, 64, 33, 16.5, 2048)


def items(words, start, count, width):
    return words[start : start + count * width].reshape(count, width).tolist()


def walk(words, group, item_pairs):
    """Counts visits to (row, query head, tile), and says which row each partial belongs to."""
    decodes, prompts, prefill_at, prefixes, cascade_at, sharer_at = words[:6].tolist()
    visits, owners = Counter(), {}

    def own(row, first, count):
        assert all(owners.setdefault(first + n, row) == row for n in range(count))

    for row, _, position, split, first, _, shared in items(words, 6, decodes, 7):
        tiles = range(max(32 * split, shared), min(32 * split + 32, position // 64 + 1))
        visits.update((row, head, tile) for head in range(group) for tile in tiles)
        own(row, first, position // 2048 + 1)
    for first_row, _, start, length, common, first in items(words, prefill_at, prompts, 6):
        for pair in range(first, min(first + item_pairs, length * group)):
            token, head = divmod(pair, group)
            tiles = range(max(start + token, common) // 64 + 1)
            visits.update((first_row + token, head, tile) for tile in tiles)
    for sharer, _, first, end, tile, stop, shared in items(words, cascade_at, prefixes, 7):
        assert 0 < end - first <= item_pairs - 64 and tile < shared
        subsplits = range(tile % 4, stop % 4 or 4)
        tiles = [t for t in range(tile, min(shared, tile // 32 * 32 + 32)) if t % 4 in subsplits]
        for pair in range(first, end):
            [(row, partial, splits)] = items(words, sharer_at + 3 * (sharer + pair // group), 1, 3)
            visits.update((row, pair % group, t) for t in tiles)
            own(row, partial, splits)
    return visits, owners


@pytest.mark.parametrize("seed", range(30))
def test_each_row_and_head_meets_each_of_its_tiles_once(seed):
    random = np.random.default_rng(seed)
    group, item_pairs = int(random.choice([1, 3, 4, 16])), int(random.choice([128, 192]))
    count = int(random.integers(1, 40))
    groups = random.integers(0, 4, count, np.int32)
    keys = random.choice([0, 256, 320, 2048, 2112, 4500], 4).astype(np.int32)[groups]
    lengths = random.choice([1, 1, 1, 3, 8, 9, 70], count)
    starts = keys + random.choice([0, 1, 63, 200, 2100], count)
    spans = Spans(*np.array([np.arange(count), starts, lengths], np.int32))
    at_once, partials = int(random.choice([4, 16, 132])), int(random.choice([20, 2048]))
    planner = AttentionPlanner(
        group,
        KernelLimits(item_pairs, item_pairs - 64, at_once, at_once / 2, partials),
        least_saving=0,
    )
    plan = planner.plan_attention(spans, Prefixes(groups, keys))

    positions = [
        p for start, n in zip(starts, lengths, strict=True) for p in range(start, start + n)
    ]
    expected = Counter(
        (row, head, tile)
        for row, position in enumerate(positions)
        for head in range(group)
        for tile in range(position // 64 + 1)
    )
    visits = Counter()
    for start, kernels in ((0, plan.kernels & ~WAVES), *plan.waves):
        words = plan.words[start:]
        own_visits, owners = walk(words, group, item_pairs)
        visits += own_visits
        assert max(owners, default=0) < partials
        counts = zip((DECODE, PREFILL, CASCADE), words[[0, 1, 3]], strict=True)
        assert kernels & ~DEEP == sum(kernel for kernel, count in counts if count)
    assert visits == expected
    assert bool(plan.waves) == bool(plan.kernels & WAVES)
    assert plan.waves or len(plan.words) <= planner.attention_room(len(positions))


def test_the_rows_of_images_meet_the_tiles_up_to_their_last_keys():
    """Two images side by side, a decoding row, the last rows of an image, and text."""
    spans = Spans(*np.array([range(4), [0, 3000, 127, 60], [300, 1, 3, 9]], np.int32))
    first = [*range(10), *[139] * 130, *[269] * 130, *range(270, 300)]
    last_keys = [*first, 3000, 129, 129, 129, *range(60, 69)]
    plan = AttentionPlanner(3, LIMITS, 0).plan_mutual(spans, np.array(last_keys, np.int32))
    assert plan.kernels == DECODE | PREFILL
    assert walk(plan.words, 3, 128)[0] == Counter(
        (row, head, tile)
        for row, last_key in enumerate(last_keys)
        for head in range(3)
        for tile in range(last_key // 64 + 1)
    )


def test_an_encoder_gets_each_block_of_each_item_longest_first():
    words = plan_blocks(np.array([3, 129, 128], np.int32), 128)
    assert words[0] == 4
    assert items(words, 1, 4, 3) == [[3, 129, 0], [3, 129, 128], [132, 128, 0], [0, 3, 0]]


@pytest.mark.parametrize("window", [16, 1024, 2048, 2049, 5000])
def test_a_window_has_work_and_workspace_for_just_the_splits_in_its_sight(window):
    positions = [0, 2047, 2048, 2047 + window, 2046 + window, 40_000]
    spans = Spans(*np.array([range(6), positions, [1] * 6], np.int32))
    planner = AttentionPlanner(4, LIMITS, least_saving=0, window=window)
    words = planner.plan_attention(spans).words
    decodes = items(words, 6, words[0], 7)
    seen = [{key // 2048 for key in range(max(0, p + 1 - window), p + 1)} for p in positions]
    assert sorted((row, split) for row, _, _, split, *_ in decodes) == [
        (row, split) for row, splits in enumerate(seen) for split in sorted(splits)
    ]
    places = [first + split - min(seen[row]) for row, _, _, split, first, *_ in decodes]
    assert sorted(places) == list(range(len(decodes)))


def decoding(count, position):
    return Spans(*np.array([range(count), [position] * count, [1] * count], np.int32))


@pytest.mark.parametrize(("count", "kernels"), [(1, DECODE), (3, DECODE), (4, DECODE | CASCADE)])
def test_a_prefix_is_read_together_only_where_that_saves_enough(count, kernels):
    prefixes = Prefixes(np.zeros(4, np.int32), np.full(4, 64 * 50, np.int32))
    planner = AttentionPlanner(4, LIMITS, least_saving=120)
    assert planner.plan_attention(decoding(count, 4000), prefixes).kernels == kernels


@pytest.mark.parametrize(
    ("count", "position", "kernels"),
    [
        (1, 18_000, DECODE),
        (1, 65_536, DECODE | DEEP),
        (7, 18_000, DECODE | DEEP),
        (32, 2_000, DECODE),
        (32, 4_000, DECODE | DEEP),
        (33, 18_000, DECODE),
    ],
)
def test_few_rows_with_many_splits_have_graphs_of_their_own(count, position, kernels):
    plan = AttentionPlanner(4, LIMITS, 120).plan_attention(decoding(count, position))
    assert plan.kernels == kernels
    assert any(shape.rows >= count and shape.kernels == kernels for shape in STEP_SHAPES)


def test_rows_are_decoded_longest_first_and_then_group_by_group():
    groups, positions = np.arange(12, dtype=np.int32) % 3, [1100 + i for i in range(11)] + [1500]
    spans = Spans(*np.array([range(12), positions, [1] * 12], np.int32))
    planner = AttentionPlanner(4, LIMITS, least_saving=0)
    words = planner.plan_attention(spans, Prefixes(groups, np.full(12, 960, np.int32))).words
    rows = [row for row, *_ in items(words, 6, words[0], 7)]
    assert rows == [11, 0, 3, 6, 9, 1, 4, 7, 10, 2, 5, 8]


@pytest.mark.parametrize("rows", [8, 64, 256])
@pytest.mark.parametrize("position", [16_000, 66_560, 131_000])
def test_decoding_rows_share_their_prefix_in_a_step_of_any_size(rows, position):
    prefixes = Prefixes(np.full(rows, rows, np.int32), np.full(rows, position - 100, np.int32))
    plan = AttentionPlanner(4, LIMITS, 120).plan_attention(decoding(rows, position), prefixes)
    launches = [plan.kernels & ~WAVES, *(kernels for _, kernels in plan.waves)]
    assert set(launches) == {DECODE | CASCADE}
    assert len(launches) <= rows * (position // 2048 + 1) // 1900 + 1


@pytest.mark.parametrize(
    ("count", "start", "length", "kernels"),
    [
        (1, 640, 8, DECODE),
        (32, 640, 8, PREFILL),
        (1, 65_536, 8, DECODE | CASCADE),
        (1, 65_536, 50, DECODE | CASCADE),
        (1, 65_536, 2048, PREFILL),
        (1, 65_536, 513, PREFILL | DECODE),
        (1, 65_536, 560, PREFILL | DECODE | CASCADE),
        (1, 65_536, 640, PREFILL),
        (1, 0, 513, PREFILL),
        (4, 0, 2048, PREFILL),
    ],
)
def test_only_few_rows_with_many_keys_are_split(count, start, length, kernels):
    spans = Spans(*np.array([range(count), [start] * count, [length] * count], np.int32))
    assert AttentionPlanner(4, LIMITS, 192).plan_attention(spans).kernels == kernels
