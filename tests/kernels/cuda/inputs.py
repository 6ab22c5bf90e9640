"""Inputs for the CUDA kernels, and the comparison with their references."""

from functools import cache

import numpy as np
import torch

from pelton_kernels.cuda import CudaOps
from pelton_kernels.reference import ReferenceOps
from pelton_kernels.types import PAGE_TOKENS, Batch, Heads, Norm, Spans, count_up
from pelton_kernels.weights import Weight

REFERENCE = ReferenceOps()


cuda_ops = cache(CudaOps)


def settled(ops, residual, pending):
    """After an op that may have left its result for the next norm to add."""
    return residual if pending is None else ops.add_rms_norm(residual, pending, None)


def randn(*shape, scale=1.0):
    return (scale * torch.randn(shape, device="cuda")).bfloat16()


def random_weight(outputs, inputs, bias=False):
    return Weight(randn(outputs, inputs, scale=inputs**-0.5), bias=randn(outputs) if bias else None)


def ints(values):
    return torch.tensor(np.asarray(values), dtype=torch.int32, device="cuda")


def random_norm(width, gain=1.0):
    return Norm(1 + randn(width, scale=0.3), 1e-5, gain)


def random_heads(width, head_size, positions, bias=False, norms=False):
    angles = 7 * torch.rand(positions, head_size // 2, device="cuda")
    cos_sin = torch.stack([angles.cos(), angles.sin()], dim=-1)
    return Heads(
        0.75 * cos_sin,
        cos_sin,
        randn(width) if bias else None,
        *([random_norm(head_size), random_norm(head_size)] if norms else []),
    )


def assert_close(actual, expected, roundings=1):
    """Each row is within `roundings` bf16 steps of its own largest value. NaN never passes."""
    assert actual.shape == expected.shape
    error = (actual.double() - expected.double()).abs().amax(-1)
    assert (error <= roundings * 2**-7 * expected.double().abs().amax(-1)).all(), error.max()


def same_bits(a, b):
    return a.view(torch.int16).equal(b.view(torch.int16))


class Pool:
    """Sequences on scattered pages. Every unused slot holds NaN."""

    def __init__(self, lengths, kv_heads, head_size):
        counts = [-(-length // PAGE_TOKENS) for length in lengths]
        shape = (2 * sum(counts) + 1, kv_heads, 2, PAGE_TOKENS, head_size)
        self.kv = torch.full(shape, torch.nan, dtype=torch.bfloat16, device="cuda")
        self.lengths = lengths
        self.tables = np.zeros((len(lengths), max(counts)), np.int32)
        free = (1 + torch.randperm(len(self.kv) - 1)).split([*counts, sum(counts)])
        for slot, count in enumerate(counts):
            self.tables[slot, :count] = free[slot].numpy()

    def fill(self):
        rows = self.batch(None, [(s, 0, n) for s, n in enumerate(self.lengths)]).cache_rows
        _, kv_heads, _, _, head_size = self.kv.shape
        values = randn(len(rows), kv_heads, 2, head_size)
        self.kv[rows // PAGE_TOKENS, :, :, rows % PAGE_TOKENS] = values
        return self

    def batch(self, planner, spans, prefixes=None, last_keys=None):
        """`spans` holds (slot, start, length)."""
        spans = Spans(*np.array(spans, np.int32).T)
        positions, slots = count_up(spans.starts, spans.lengths), spans.slots.repeat(spans.lengths)
        pages = self.tables[slots, positions // PAGE_TOKENS]
        cache_rows = pages * PAGE_TOKENS + positions % PAGE_TOKENS
        if last_keys is None:
            plan = (planner or REFERENCE).plan_attention(spans, prefixes)
        else:
            plan = planner.plan_mutual(spans, last_keys, prefixes)
        columns = map(ints, (positions, slots, cache_rows, self.tables))
        return Batch(*columns, ints(plan.words), plan.kernels, attention_waves=plan.waves)
