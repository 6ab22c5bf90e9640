"""An encoder's kernels on a GPU, other than attention."""

import pytest
import torch

from pelton_kernels.types import SILU
from tests.kernels.cuda.inputs import assert_close, cuda_ops, randn, random_weight, same_bits
from tests.kernels.encoders import Checks

pytestmark = pytest.mark.gpu


@pytest.fixture
def checks():
    return Checks(cuda_ops(), torch.bfloat16, "cuda", assert_close)


@pytest.mark.parametrize("width", [64, 384, 768, 1152, 1280, 1536, 6912])
def test_layer_norm_matches_the_reference(checks, width):
    checks.layer_norm(width)


@pytest.mark.parametrize("rows", [1, 20, 100, 3000])
@pytest.mark.parametrize(("outputs", "inputs"), [(1536, 384), (768, 3072), (4352, 1152)])
def test_a_function_is_fused_with_the_same_bits(checks, rows, outputs, inputs):
    checks.pointwise(rows, outputs, inputs)


def test_functions_take_extreme_values(checks):
    checks.extremes()


@pytest.mark.parametrize("rows", [1, 20, 3000])
def test_a_gated_gemm_fuses_its_bias_with_the_same_bits(rows):
    ops, x, weight = cuda_ops(), randn(rows, 1280), random_weight(6912, 1280, bias=True)
    assert same_bits(ops.gated_gemm(x, None, weight), ops.activate(ops.linear(x, weight), SILU))


@pytest.mark.parametrize(("heads", "size"), [(1, 64), (16, 64), (16, 72), (16, 80)])
def test_heads_are_normed_and_rotated(checks, heads, size):
    checks.rotation(heads, size)


@pytest.mark.parametrize("width", [64, 384, 1024])
def test_rows_are_averaged(checks, width):
    checks.means(width)
