import pytest
import torch

from tests.kernels.cuda.inputs import cuda_ops
from tests.low_rank import assert_adds_low_rank, random_case

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize(
    ("rows", "inputs", "parts"),
    [
        pytest.param(1, 64, [0] * 64, id="one row"),
        pytest.param(45, 1216, [0] * 96 + [1] * 96 + [2] * 96, id="q, k and v"),
        pytest.param(18, 192, [0, 1] * 320, id="gate and up"),
        pytest.param(530, 64, [0] * 64, id="a block takes every adapter of its tile"),
    ],
)
def test_each_row_gains_its_own_adapters_product(rows, inputs, parts):
    assert_adds_low_rank(cuda_ops(), *random_case(rows, inputs, parts, torch.bfloat16, "cuda"))
