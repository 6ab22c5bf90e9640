"""Prompts in which an image's tokens see each other."""

import numpy as np
import pytest
import torch

from pelton_kernels.types import AttentionKind
from pelton_kernels.weights import FP8
from tests.kernels.cuda.inputs import REFERENCE, Pool, assert_close, cuda_ops, randn, same_bits

pytestmark = pytest.mark.gpu

KINDS = [
    AttentionKind(3, 1, 64, None),
    AttentionKind(4, 2, 128, None),
    AttentionKind(4, 2, 128, 100),
    AttentionKind(4, 2, 256, None),
    AttentionKind(2, 1, 256, 512),
    AttentionKind(8, 1, 512, None),
]
LENGTH = 2700
IMAGES = [(0, 64), (70, 326), (326, 582), (1500, 2620)]


class Prompt:
    def __init__(self, kind):
        self.kind, self.pool = kind, Pool([LENGTH], kind.kv_heads, kind.head_size).fill()
        self.q = randn(LENGTH, kind.query_heads, kind.head_size, scale=2)
        self.last_keys = np.arange(LENGTH, dtype=np.int32)
        for first, end in IMAGES:
            self.last_keys[first:end] = end - 1

    def attend(self, ops, *ranges, kv=None):
        rows = np.concatenate([np.arange(*each) for each in ranges])
        spans = [(0, first, end - first) for first, end in ranges]
        batch = self.pool.batch(ops.planner(self.kind), spans, last_keys=self.last_keys[rows])
        kv = self.pool.kv if kv is None else kv
        return ops.attention(self.q[rows], kv, batch, self.kind.window)


@pytest.mark.parametrize("kind", KINDS, ids=str)
def test_a_row_is_right_and_has_the_same_bits_wherever_its_span_starts(kind):
    prompt, ops = Prompt(kind), cuda_ops()
    whole = prompt.attend(ops, (0, LENGTH))
    assert_close(whole, prompt.attend(REFERENCE, (0, LENGTH)), 2)
    for first, end in [(16, 64), (63, 70), (200, 600), (581, 582), (2047, 2620), (2618, 2650)]:
        found = prompt.attend(ops, (900, 901), (first, end))
        assert same_bits(found, torch.cat([whole[900:901], whole[first:end]])), first

    causal = prompt.pool.batch(ops.planner(kind), [(0, 582, 918)])
    text = ops.attention(prompt.q[582:1500], prompt.pool.kv, causal, kind.window)
    assert same_bits(text, whole[582:1500])


@pytest.mark.usefixtures("hopper")
@pytest.mark.parametrize("kind", KINDS[2:], ids=str)
def test_an_fp8_cache_gives_the_bits_of_its_dequantized_twin(kind):
    prompt = Prompt(kind)
    narrow = prompt.pool.kv.to(FP8)
    found, twin = (prompt.attend(cuda_ops(), (0, 600), kv=kv) for kv in (narrow, narrow.bfloat16()))
    assert found.isfinite().all() and same_bits(found, twin)
