"""A drafter's attention is planned before its rows' positions are known."""

from dataclasses import replace

import numpy as np
import pytest

from pelton_kernels.cuda.attention_plans import PREFILL
from pelton_kernels.types import AttentionKind, DraftRows, Prefixes
from tests.kernels.cuda.inputs import Pool, cuda_ops, ints, randn, same_bits

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("window", [None, 100, 2100])
@pytest.mark.parametrize("rows", [1, 8])
@pytest.mark.parametrize("shared", [0, 1984])
def test_a_lowered_plan_has_the_bits_of_one_made_for_its_positions(window, rows, shared):
    ends = np.array([2000, 2040, 2050, 2111, 2115, 4100, 4150, 9000], np.int32)
    ops, pool = cuda_ops(), Pool((ends + 1).tolist(), 2, 128).fill()
    pool.tables[:, : shared // 16] = pool.tables[0, : shared // 16]
    prefixes = Prefixes(np.full(len(ends), 99, np.int32), np.full(len(ends), shared, np.int32))
    planner = ops.planner(AttentionKind(8, 2, 128, window))
    planner.least_saving = 0
    slots, q = np.arange(len(ends), dtype=np.int32).repeat(rows), randn(len(ends) * rows, 8, 128)
    drafts = DraftRows(slots, ends[slots], ends[slots] - 15)
    plan, indices, of_rows, floors = planner.plan_drafts(drafts, prefixes if shared else None)
    for rejected in (0, 3, 15):
        words, positions = plan.words.copy(), ends[slots]
        positions[of_rows] = words[indices] = np.maximum(words[indices] - rejected, floors)
        assert (positions == ends[slots] - rejected).mean() > 0.5
        batch = pool.batch(planner, [(s, p, 1) for s, p in zip(slots, positions, strict=True)])
        lowered = replace(batch, attention_work=ints(words), attention_kernels=plan.kernels)
        expected = ops.attention(q, pool.kv, batch, window)
        assert same_bits(ops.attention(q, pool.kv, lowered, window), expected)


@pytest.mark.parametrize("is_causal", [False, True])
@pytest.mark.parametrize(("size", "group"), [(2, 4), (8, 4), (16, 16)])
def test_so_has_a_plan_for_many_short_blocks(is_causal, size, group):
    ends = np.arange(40, 640, 15, dtype=np.int32)
    ops, pool = cuda_ops(), Pool((ends + 1).tolist(), 8, 128).fill()
    planner = ops.planner(AttentionKind(8 * group, 8, 128))
    slots = np.arange(len(ends), dtype=np.int32).repeat(size)
    last_keys = ends[slots] - is_causal * np.tile(np.arange(size, dtype=np.int32)[::-1], len(ends))
    plan, indices, of_rows, _ = planner.plan_drafts(DraftRows(slots, last_keys, ends[slots] - 31))
    assert plan.kernels == PREFILL
    q, rejected, words = randn(len(slots), 8 * group, 128), slots % 16, plan.words.copy()
    words[indices] -= rejected[of_rows]
    rows = zip(slots, last_keys - rejected, strict=True)
    batch = pool.batch(planner, [(slot, position, 1) for slot, position in rows])
    lowered = replace(batch, attention_work=ints(words), attention_kernels=plan.kernels)
    assert same_bits(ops.attention(q, pool.kv, lowered), ops.attention(q, pool.kv, batch))
