"""An encoder's kernels on the CPU."""

import pytest

from tests.kernels.encoders import Checks
from tests.kernels.test_cpu_ops import assert_close


@pytest.fixture
def checks(ops, dtype):
    return Checks(ops, dtype, "cpu", assert_close)


def test_layer_norm_matches_the_reference(checks):
    checks.layer_norm(75)


def test_a_function_is_fused_with_the_same_bits(checks):
    checks.pointwise(15, 86, 50)
    checks.extremes()


def test_heads_are_normed_and_rotated(checks):
    checks.rotation(3, 72)


def test_rows_are_averaged(checks):
    checks.means(75)


@pytest.mark.parametrize("size", [6, 32, 72])
def test_an_item_attends_to_itself_with_the_same_bits_in_any_batch(checks, size):
    checks.attention(size)
