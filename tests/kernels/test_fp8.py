import pytest
import torch

from pelton_common.errors import StartupError
from pelton_engine.engine import Engine
from pelton_engine.options import EngineOptions
from pelton_kernels.weights import Format, Weight


def through_fp8(matrix):
    return Weight(matrix).rounded_to(Format.FP8).widened(torch.bfloat16)


def test_each_weight_rounds_to_the_nearest_fp8_value_at_its_rows_scale():
    generator = torch.Generator().manual_seed(0)
    weight = torch.randn(24, 64, generator=generator) * torch.logspace(-8, 3, 24)[:, None]
    weight = weight.bfloat16()
    widened = through_fp8(weight).double()
    grid = [m * 2.0**-9 for m in range(8)] + [
        m * 2.0**e for e in range(-9, 6) for m in range(8, 16)
    ]
    grid = torch.tensor(grid[:-1], dtype=torch.float64)  # the last code means NaN
    for row, rounded in zip(weight.double(), widened, strict=True):
        scale = next(2.0**e for e in range(-60, 8) if row.abs().max() <= 448 * 2.0**e)
        nearest = (row.abs()[:, None] - grid * scale).abs().amin(1)
        assert (row - rounded).abs().equal(nearest)


def test_a_row_of_zeros_stays_zeros():
    assert not through_fp8(torch.zeros(2, 64, dtype=torch.bfloat16)).any()


@pytest.mark.parametrize(
    ("option", "flag"), [("quantize", "--quantize"), ("kv_dtype", "--kv-dtype")]
)
def test_fp8_is_refused_on_the_cpu(tiny_model, option, flag):
    with pytest.raises(StartupError, match=f"{flag} fp8 needs a Hopper GPU"):
        Engine(EngineOptions(model=str(tiny_model), device="cpu", **{option: "fp8"}))
