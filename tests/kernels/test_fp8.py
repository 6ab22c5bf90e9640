from dataclasses import replace

import pytest
import torch

from pelton_common.errors import StartupError
from pelton_engine.engine import Engine
from pelton_engine.options import EngineOptions
from pelton_kernels.reference import ReferenceOps
from pelton_kernels.weights import Format, Weight
from tests.grouped import random_grouped


def through_fp8(matrix):
    return Weight(matrix).rounded_to(Format.FP8_GROUPS).dequantized(torch.bfloat16)


def test_each_weight_rounds_to_the_nearest_fp8_value_at_its_rows_scale():
    generator = torch.Generator().manual_seed(0)
    weight = torch.randn(24, 64, generator=generator) * torch.logspace(-8, 3, 24)[:, None]
    weight = weight.bfloat16()
    dequantized = through_fp8(weight).double()
    grid = [m * 2.0**-9 for m in range(8)] + [
        m * 2.0**e for e in range(-9, 6) for m in range(8, 16)
    ]
    grid = torch.tensor(grid[:-1], dtype=torch.float64)  # the last code means NaN
    for row, rounded in zip(weight.double(), dequantized, strict=True):
        scale = next(2.0**e for e in range(-60, 8) if row.abs().max() <= 448 * 2.0**e)
        nearest = (row.abs()[:, None] - grid * scale).abs().amin(1)
        assert (row - rounded).abs().equal(nearest)


def test_a_row_of_zeros_stays_zeros():
    assert not through_fp8(torch.zeros(2, 64, dtype=torch.bfloat16)).any()


@pytest.mark.parametrize(
    ("option", "words"),
    [
        ({"quantize": "fp8"}, "--quantize fp8 needs a GPU; on the CPU use --quantize int8"),
        ({"quantize": "fp8-dynamic"}, "--quantize fp8-dynamic needs a Hopper GPU"),
        ({"kv_dtype": "fp8"}, "--kv-dtype fp8 needs a Hopper GPU"),
    ],
)
def test_fp8_is_refused_on_the_cpu(tiny_model, option, words):
    with pytest.raises(StartupError, match=words):
        Engine(EngineOptions(model=str(tiny_model), device="cpu", **option))


def test_a_product_in_fp8_rounds_each_row_of_both_operands_by_itself():
    generator = torch.Generator().manual_seed(0)
    sizes = torch.logspace(-4, 4, 9)[:, None]
    x, matrix = (torch.randn(9, 256, generator=generator) * sizes for _ in range(2))
    weight = Weight(matrix).multiplied_in_fp8()
    found = ReferenceOps().linear(x, weight)
    errors = (found - x @ matrix.T).abs() / (16 * sizes * sizes.T)
    only_weights = x @ weight.dequantized(torch.float32).T
    assert errors.max() < 2**-3  # each operand keeps four bits
    assert ((found - only_weights).abs() / (16 * sizes * sizes.T)).mean() > 2**-7


@pytest.mark.parametrize(
    ("kind", "group", "in_fp8"),
    [("fp8 in blocks", 128, True), ("fp8 in blocks", 64, False), ("int8 reordered", 128, False)],
)
def test_a_stored_matrix_is_multiplied_in_fp8_only_if_it_allows(kind, group, in_fp8):
    stored = replace(random_grouped(kind, 16, 256), group=group)
    assert stored.multiplied_in_fp8().quantizes_inputs == in_fp8
