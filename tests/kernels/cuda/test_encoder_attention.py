"""Attention within packed items."""

import numpy as np
import pytest
import torch

from tests.kernels.cuda.inputs import REFERENCE, assert_close, cuda_ops, ints, randn, same_bits

pytestmark = pytest.mark.gpu

LENGTHS = [1, 2, 15, 16, 17, 63, 64, 65, 128, 191, 193, 256, 257, 700, 3, 2100]


def attend(ops, qkv, lengths, scale=0.2, spare_words=0):
    words = ops.plan_items(np.array(lengths, np.int32), *qkv.shape[2:])
    return ops.encoder_attention(qkv, ints(np.pad(words, (0, spare_words))), scale)


@pytest.mark.parametrize(
    "heads", [(12, 32), (1, 32), (3, 64), (16, 64), (5, 72), (2, 80), (2, 128)]
)
def test_an_item_is_right_and_has_the_same_bits_alone_and_between_nans(heads):
    qkv = randn(sum(LENGTHS), 3, *heads, scale=1.5)
    together = attend(cuda_ops(), qkv, LENGTHS)
    assert_close(together, attend(REFERENCE, qkv, LENGTHS), 2)
    nans = torch.full_like(qkv[:70], torch.nan)
    for item, expected in zip(qkv.split(LENGTHS), together.split(LENGTHS), strict=True):
        assert same_bits(attend(cuda_ops(), item, [len(item)]), expected)
        padded = torch.cat([nans[:5], item, nans])
        found = attend(cuda_ops(), padded, [5, len(item)], spare_words=1000)
        assert same_bits(found[5:-70], expected)


def test_scores_that_grow_from_key_to_key_do_not_overflow():
    qkv = randn(1000, 3, 2, 64)
    qkv[:, 0, :, 0], qkv[:, 1, :, 0] = 1, torch.arange(1000, device="cuda")[:, None] / 2
    assert_close(attend(cuda_ops(), qkv, [1000], 1.0), attend(REFERENCE, qkv, [1000], 1.0), 2)
