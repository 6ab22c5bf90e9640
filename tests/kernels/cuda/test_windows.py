"""Attention within a window, and with sinks."""

from dataclasses import replace

import pytest
import torch

from pelton_kernels.types import PAGE_TOKENS, AttentionKind
from pelton_kernels.weights import FP8
from tests.kernels.cuda.inputs import REFERENCE, Pool, assert_close, cuda_ops, randn, same_bits

pytestmark = pytest.mark.gpu

KINDS = [
    AttentionKind(8, 1, 64, 128),
    AttentionKind(16, 1, 64, None),
    AttentionKind(2, 2, 96, 2047),
    AttentionKind(2, 1, 128, 16),
    AttentionKind(4, 1, 128, 4096),
    AttentionKind(2, 1, 256, 500),
    AttentionKind(4, 2, 512, 41),
]
LENGTH = 4500
# Start and length. Windows and spans begin and end inside pages, tiles and splits, and with them.
SPANS = [(0, 1), (0, 200), (127, 2), (190, 5), (500, 70), (2040, 20), (2080, 8), (2170, 130)]
SPANS += [(2303, 3), (4094, 4), (4090, 150), (4400, 100), (4499, 1)]


class Sequence:
    def __init__(self, kind, has_sinks):
        self.kind, self.pool = kind, Pool([LENGTH], kind.kv_heads, kind.head_size).fill()
        self.q = randn(LENGTH, kind.query_heads, kind.head_size, scale=2)
        self.sinks = 4 + randn(kind.query_heads, scale=2).float() if has_sinks else None

    def attend(self, ops, start, length, kv=None):
        """The pages that the span's window has left behind are exchanged for one of NaN."""
        batch = self.pool.batch(ops.planner(self.kind), [(0, start, length)])
        tables = batch.block_tables.clone()
        tables[0, : max(0, start + 1 - (self.kind.window or LENGTH)) // PAGE_TOKENS] = 0
        q, kv = self.q[start : start + length], self.pool.kv if kv is None else kv
        batch = replace(batch, block_tables=tables)
        return ops.attention(q, kv, batch, self.kind.window, self.sinks)


@pytest.mark.parametrize("kind", KINDS, ids=str)
@pytest.mark.parametrize("has_sinks", [False, True])
def test_a_row_is_right_and_has_the_same_bits_in_any_span(kind, has_sinks):
    sequence = Sequence(kind, has_sinks)
    for start, length in SPANS:
        found = sequence.attend(cuda_ops(), start, length)
        assert_close(found, sequence.attend(REFERENCE, start, length), 2)
        earlier = min(start, 77)
        longer = sequence.attend(cuda_ops(), start - earlier, earlier + length)
        assert same_bits(longer[earlier:], found), start
        assert same_bits(sequence.attend(cuda_ops(), start + length - 1, 1), found[-1:]), start


@pytest.mark.usefixtures("hopper")
@pytest.mark.parametrize("kind", [KINDS[0], KINDS[5]], ids=str)
def test_an_fp8_cache_gives_the_bits_of_its_widened_twin(kind):
    sequence = Sequence(kind, has_sinks=True)
    narrow = sequence.pool.kv.to(FP8)
    for span in SPANS:
        found, twin = (
            sequence.attend(cuda_ops(), *span, kv) for kv in (narrow, narrow.to(torch.bfloat16))
        )
        assert found.isfinite().all() and same_bits(found, twin), span
