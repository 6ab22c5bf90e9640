"""Cutting and fusing quantized matrices changes no weight, wherever the cuts fall."""

from dataclasses import replace

import pytest
import torch

from pelton_engine.model.loading.quant.tensor import QuantizedTensor, join_rows, stack_experts
from pelton_kernels.reference import ReferenceOps
from tests.grouped import KINDS, random_grouped

FLOAT = torch.float32
IN_RUNS = [kind for kind in KINDS if "reordered" not in kind]


def random_quantized(kind, outputs=6, inputs=330, seed=0):
    """And its values, worked out by the kernels' own definition."""
    weight = replace(random_grouped(kind, outputs, inputs, FLOAT), order=None)
    quantized = QuantizedTensor(
        weight.format,
        weight.values,
        weight.scales,
        weight.group,
        weight.zeros,
        None,
        weight.row_scales,
    )
    if kind in IN_RUNS:
        return quantized, weight.dequantized(FLOAT)
    groups = torch.randperm(inputs, generator=torch.Generator().manual_seed(seed)) // weight.group
    in_each_group = [
        replace(
            quantized, group=10**6, scales=quantized.scales[:, [g]], zeros=quantized.zeros[:, [g]]
        )
        for g in range(quantized.scales.shape[1])
    ]
    values = torch.stack([each.weight(FLOAT).dequantized(FLOAT) for each in in_each_group])
    return quantized.scattered(groups), values[groups, :, range(inputs)].T


def as_the_ops_see(quantized, expert=0, count=1):
    weight = quantized.weight(FLOAT)
    assert weight.group % weight.format.group_multiple == 0
    return ReferenceOps().linear(torch.eye(quantized.shape[-1]), weight.expert(expert, count)).T


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    ("start", "length"), [(0, 330), (128, 128), (192, 138), (96, 96), (80, 160), (330, 0)]
)
def test_a_ranks_columns_keep_their_values(kind, start, length):
    quantized, values = random_quantized(kind)
    own = quantized.narrow(1, start, length).padded(1, 64 - length % 64).padded(0, 2)
    for found in (as_the_ops_see(own), own.dequantized(FLOAT)):
        assert found[:6, :length].equal(values[:, start : start + length])
        assert found.isfinite().all() and not found[6:].any()


@pytest.mark.parametrize("kind", KINDS)
def test_whole_groups_need_no_more_columns_or_scales(kind):
    quantized, _ = random_quantized(kind, inputs=512)
    weight = quantized.narrow(1, 0, 512).weight(FLOAT)
    assert (
        weight.values.shape == quantized.values.shape
        and weight.scales.shape == quantized.scales.shape
    )
    assert (weight.order is None) == (kind in IN_RUNS)


@pytest.mark.parametrize("first", KINDS)
@pytest.mark.parametrize("second", KINDS)
def test_parts_are_joined_unchanged_or_not_at_all(first, second):
    (a, a_values), (b, b_values) = random_quantized(first), random_quantized(second)
    fused, stacked = join_rows([a, b], torch.cat), stack_experts([a, b])
    in_common = first[:3] == second[:3] and first in IN_RUNS and second in IN_RUNS
    assert (fused and stacked) or not (in_common or first == second)
    if fused:
        assert as_the_ops_see(fused).equal(torch.cat([a_values, b_values]))
    if stacked:
        assert stacked.dequantized(FLOAT).equal(torch.stack([a_values, b_values]))


def test_experts_may_order_their_inputs_differently_but_the_parts_of_one_may_not():
    (a, _), (b, b_values) = (random_quantized("int4 reordered", seed=seed) for seed in (1, 2))
    assert join_rows([a, b], torch.cat) is None
    assert as_the_ops_see(stack_experts([a, b]).narrow(2, 64, 128), 1, 2).equal(b_values[:, 64:192])
