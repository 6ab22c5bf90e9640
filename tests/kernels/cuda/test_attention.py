from dataclasses import replace

import numpy as np
import pytest
import torch

from pelton_kernels.cuda import CudaOps, attention_plans
from pelton_kernels.cuda.attention_plans import CASCADE, DECODE, PREFILL
from pelton_kernels.cuda.attention_routes import Routes
from pelton_kernels.types import AttentionKind, Prefixes
from pelton_kernels.weights import FP8
from tests.kernels.cuda.inputs import (
    REFERENCE,
    Pool,
    assert_close,
    cuda_ops,
    ints,
    randn,
    random_heads,
    random_norm,
    random_weight,
    same_bits,
)

pytestmark = pytest.mark.gpu

# Query heads per KV head, KV heads, head size.
HEADS = [(4, 8, 64), (1, 2, 64), (3, 3, 64), (5, 1, 64), (7, 2, 64), (8, 1, 64)]
HEADS += [
    (3, 2, 128),
    (4, 2, 128),
    (6, 1, 128),
    (8, 2, 128),
    (16, 1, 128),
    (11, 2, 64),
    (1, 4, 96),
    (9, 2, 96),
    (4, 2, 256),
    (16, 1, 256),
    (8, 1, 512),
    (16, 1, 512),
]


def attend(ops, pool, queries, spans):
    q = torch.cat([queries[slot][start : start + length] for slot, start, length in spans])
    return ops.attention(q, pool.kv, pool.batch(planner_for(ops, q, pool), spans))


def planner_for(ops, q, pool):
    return ops.planner(AttentionKind(q.shape[1], pool.kv.shape[1], q.shape[2]))


@pytest.fixture(params=["as planned", "decode", "cascade", "prefill"])
def route(request, monkeypatch):
    """Of every span with several rows."""

    def forced(spans, *_):
        several = spans.lengths > 1
        return Routes(
            several & (request.param == "prefill"), several & (request.param == "cascade")
        )

    def planner(kind):
        made = CudaOps.planner(cuda_ops(), kind)
        made.least_saving = 0
        return made

    if request.param != "as planned":
        monkeypatch.setattr(attention_plans, "choose_routes", forced)
        monkeypatch.setattr(cuda_ops(), "planner", planner)


def make(heads, lengths):
    group, kv_heads, head_size = heads
    queries = [randn(n, group * kv_heads, head_size, scale=2) for n in lengths]
    pool = Pool(lengths, kv_heads, head_size).fill()
    return cuda_ops(), pool, queries


@pytest.mark.parametrize("heads", HEADS)
def test_short_spans_match_the_reference(heads, route):
    lengths = [1, 2, 15, 16, 17, 63, 64, 65, 255, 257, 700, 2048, 2049, 2300, 6500]
    ops, pool, queries = make(heads, lengths)
    spans = [
        (slot, n - min(n, slot % 8 + 1), min(n, slot % 8 + 1)) for slot, n in enumerate(lengths)
    ]
    assert_close(attend(ops, pool, queries, spans), attend(REFERENCE, pool, queries, spans), 2)


@pytest.mark.parametrize("heads", HEADS)
def test_prompt_chunks_beside_decode_rows_match_the_reference(heads, route):
    spans = [(0, 0, 9), (1, 0, 333), (2, 77, 1), (3, 16, 49), (4, 1990, 131), (5, 4200, 70)]
    ops, pool, queries = make(heads, [start + length for _, start, length in spans])
    assert_close(attend(ops, pool, queries, spans), attend(REFERENCE, pool, queries, spans), 2)


@pytest.mark.parametrize("heads", HEADS)
def test_a_row_has_the_same_bits_through_any_kernel_in_any_batch(heads, route):
    length = 4400
    ops, pool, queries = make(heads, [length, 900, 50])
    whole = attend(ops, pool, queries, [(0, position, 1) for position in range(length)])
    generator = np.random.default_rng(0)
    edges = [0, 60, 252, 2044, 2300, 4090, length - 8]
    for start in [*edges, *generator.integers(0, length - 8, 12)]:
        for count in (1, 8, min(int(generator.integers(9, 400)), length - start)):
            expected = whole[start : start + count]
            assert same_bits(attend(ops, pool, queries, [(0, start, count)]), expected)
            crowded = attend(ops, pool, queries, [(1, 899, 1), (2, 0, 50), (0, start, count)])
            assert same_bits(crowded[51:], expected)


@pytest.mark.parametrize("heads", [(4, 1, 64), (11, 1, 128), (6, 1, 256), (8, 1, 512)])
def test_scores_far_above_an_early_peak_are_right_and_keep_those_bits(heads, route):
    """Some rows' weights stay just finite under the old peak, and others' would not."""
    ops, pool, queries = make(heads, [6000])
    for key, factor in [(2500, 8), (3000, 20), (3900, 60), (4700, 200), (5900, 400)]:
        pool.kv[pool.tables[0, key // 16], :, 0, key % 16] *= factor
    apart = attend(ops, pool, queries, [(0, position, 1) for position in range(2400, 6000)])
    assert_close(apart, attend(REFERENCE, pool, queries, [(0, 2400, 3600)]), 2)
    for start, count in [(2400, 700), (3890, 20), (4600, 300), (5992, 8)]:
        found = attend(ops, pool, queries, [(0, start, count)])
        assert same_bits(found, apart[start - 2400 :][:count]), start


@pytest.mark.parametrize("length", [513, 515, 580, 1060])
def test_the_rows_that_overflow_a_wave_of_prefill_blocks_keep_their_bits(length):
    ops, pool, queries = make((4, 8, 128), [6000 + length])
    apart = attend(ops, pool, queries, [(0, 6000 + row, 1) for row in range(length)])
    assert same_bits(attend(ops, pool, queries, [(0, 6000, length)]), apart)


@pytest.mark.parametrize("heads", [(4, 1, 64), (4, 1, 128), (2, 1, 256), (1, 1, 512)])
@pytest.mark.parametrize(
    "spans", [[(0, 30_000, 8), (1, 99, 1)], [(0, 0, 8), (1, 30_000, 1)], [(1, 99, 1)]], ids=str
)
def test_attention_keeps_its_place_between_kernels_that_start_early(heads, spans, route):
    """Few rows and heads, so that every kernel finds room while a slow one still runs."""
    group, kv_heads, head_size = heads
    ops, pool = cuda_ops(), Pool([30_008, 30_001], kv_heads, head_size).fill()
    batch = pool.batch(ops.planner(AttentionKind(group * kv_heads, kv_heads, head_size)), spans)
    width, inputs = group * kv_heads * head_size, 65_536
    to_q, norm = random_weight(width, inputs), random_norm(width)

    def layer(x, between):
        q = ops.linear(x, to_q).view(len(x), -1, head_size)
        between()
        attended = ops.attention(q, pool.kv, batch)
        between()
        return ops.add_rms_norm(attended, None, norm)

    for _ in range(3):
        x = randn(sum(length for *_, length in spans), inputs)
        torch.cuda._sleep(20_000_000)  # so that all are launched before the first runs
        assert same_bits(layer(x, lambda: None), layer(x, torch.cuda.synchronize))


@pytest.mark.parametrize(
    "spans", [[(0, 670, 30), (1, 99, 1)], [(0, 0, 700)], [(0, n, 1) for n in range(300, 700)]]
)
def test_work_that_is_written_over_a_blank_as_for_a_graph_gives_those_bits_too(spans):
    ops, pool, queries = make(HEADS[0], [700, 100])
    q = torch.cat([queries[s][a : a + n] for s, a, n in spans])
    planner = planner_for(ops, q, pool)
    batch = pool.batch(planner, spans)
    work = ints([10**9] * planner.attention_room(768))  # what an earlier step left must not be read
    work[: len(batch.attention_work)] = batch.attention_work
    batch = replace(batch, attention_work=work, attention_kernels=DECODE | CASCADE | PREFILL)
    padded = torch.cat([q, randn(768 - len(q), *q.shape[1:])])
    captured = ops.attention(padded, pool.kv, batch)
    assert same_bits(captured[: len(q)], attend(ops, pool, queries, spans))


# In keys: inside a tile, at the ends of a round of subsplits and of a split, and inside each.
PREFIXES = [64, 100, 256, 400, 1990, 2048, 2130, 4096, 4400]


def attend_in_groups(ops, heads, sizes, prefix_keys, kv_dtype=torch.bfloat16):
    """Rows' results with their prefixes read together, and with each row reading its own."""
    group, kv_heads, head_size = heads
    groups = np.arange(len(sizes), dtype=np.int32).repeat(sizes)
    keys = np.array(prefix_keys, np.int32)[groups] // 16 * 16
    starts = [int(k) + (0, 1, 47, 300, 2100)[n % 5] for n, k in enumerate(keys)]
    spans = [(slot, start, (1, 1, 1, 3, 1, 1, 20)[slot % 7]) for slot, start in enumerate(starts)]
    pool = Pool([start + length for _, start, length in spans], kv_heads, head_size).fill()
    for slot, first in enumerate(np.searchsorted(groups, groups)):
        pool.tables[slot, : keys[slot] // 16] = pool.tables[first, : keys[slot] // 16]
    q = randn(sum(length for *_, length in spans), group * kv_heads, head_size, scale=2)
    planner = planner_for(ops, q, pool)
    planner.least_saving = 0
    batch, kv = pool.batch(planner, spans, Prefixes(groups, keys)), pool.kv.to(kv_dtype)
    assert batch.attention_kernels & CASCADE
    return ops.attention(q, kv, batch), ops.attention(q, kv, pool.batch(planner, spans))


@pytest.mark.parametrize("heads", HEADS)
def test_a_row_has_the_same_bits_alone_and_sharing_a_prefix_that_ends_anywhere(heads):
    ops = cuda_ops()
    mixed = ([2, 1, 5, 17, 3, 9, 2, 30, 4], PREFIXES)
    for sizes, keys in [mixed, *(([6], [keys]) for keys in PREFIXES)]:
        together, alone = attend_in_groups(ops, heads, sizes, keys)
        assert together.isfinite().all() and same_bits(together, alone), keys


@pytest.mark.parametrize("heads", [(4, 1, 64), (3, 1, 128)])
def test_a_row_has_the_same_bits_in_a_group_of_any_size(heads):
    ops = cuda_ops()
    for size in (*range(2, 67), 96, 97, 128, 129, 256):
        keys = PREFIXES[size % len(PREFIXES)]
        assert same_bits(*attend_in_groups(ops, heads, [size], [keys])), size


@pytest.mark.usefixtures("hopper")
@pytest.mark.parametrize("heads", [(4, 8, 64), (4, 2, 128)])
def test_a_shared_prefix_in_fp8_keeps_those_bits(heads):
    ops = cuda_ops()
    assert same_bits(*attend_in_groups(ops, heads, [7, 20], [400, 2130], FP8))


def test_a_split_that_depends_on_the_batch_would_change_those_bits():
    """The test above could fail: on its inputs, cutting the keys elsewhere rounds differently."""
    _, pool, queries = make(HEADS[0], [4400, 900, 50])
    k, v = pool.kv[pool.tables[0].tolist(), 0].transpose(0, 1).flatten(1, 2).float()
    scores = queries[0][-1, :4].float() @ k.T / 8

    def in_parts(parts):
        outs, totals = [], []
        for part, values in zip(scores.chunk(parts, 1), v.chunk(parts), strict=True):
            peak = part.amax(1, keepdim=True)
            outs.append((part - peak).exp().bfloat16().float() @ values * peak.exp())
            totals.append(part.exp().sum(1, keepdim=True))
        return (sum(outs) / sum(totals)).bfloat16()

    assert_close(in_parts(2), in_parts(16), 2)
    assert not same_bits(in_parts(2), in_parts(16))


def test_a_long_context_folds_more_subsplits_than_shared_memory_holds():
    ops, pool, queries = make((8, 1, 128), [40_000])
    decoded = attend(ops, pool, queries, [(0, 39_999, 1)])
    assert_close(decoded, attend(REFERENCE, pool, queries, [(0, 39_999, 1)]), 2)
    assert same_bits(decoded, attend(ops, pool, queries, [(0, 39_980, 20)])[-1:])


@pytest.mark.parametrize("shares", [False, True])
def test_more_splits_than_the_workspace_holds_keep_their_bits(shares):
    ops, pool, queries = make((2, 1, 64), [9000])
    pool.tables, q = pool.tables.repeat(3500, axis=0), queries[0][-3500:]
    prefixes = Prefixes(np.arange(3500, dtype=np.int32) % 3, np.full(3500, 5000, np.int32))
    spans = [(slot, 5500 + slot, 1) for slot in range(3500)]
    batch = pool.batch(planner_for(ops, q, pool), spans, prefixes if shares else None)
    assert batch.attention_waves
    assert same_bits(
        ops.attention(q, pool.kv, batch), attend(ops, pool, queries, [(0, 5500, 3500)])
    )


def test_pages_past_two_billion_elements_work_like_the_first():
    ops, heads, qkv = cuda_ops(), random_heads(3072, 128, 48), randn(48, 3072)
    results = []
    for first_page in (1, 2**31 // (8 * 2 * 16 * 128) - 1):
        pool = Pool([48], 8, 128)
        pool.kv = pool.kv.new_empty(first_page + 3, *pool.kv.shape[1:])
        pool.tables[0] = np.arange(3) + first_page
        q = ops.rope_and_cache(qkv, heads, pool.kv, pool.batch(None, [(0, 0, 48)]))
        results.append(attend(ops, pool, [q], [(0, 0, 47), (0, 47, 1)]))
    assert results[0].isfinite().all()
    assert same_bits(*results)
