import pytest
import torch

from pelton_kernels.types import SILU, Activation, Norm
from pelton_kernels.weights import Weight
from tests.low_rank import assert_adds_low_rank, random_case


@pytest.mark.parametrize(
    ("rows", "inputs", "parts"),
    [(1, 64, [0] * 64), (23, 200, [0] * 72 + [1] * 36 + [2] * 37), (18, 96, [0, 1] * 600)],
    ids=["one row", "q, k and v of odd sizes", "gate and up"],
)
def test_each_row_gains_its_own_adapters_product(ops, dtype, rows, inputs, parts):
    assert_adds_low_rank(ops, *random_case(rows, inputs, parts, dtype, "cpu"))


@pytest.mark.parametrize("activation", [SILU, Activation(1.7, 0.1, 2.0, 1.0)])
def test_an_activation_apart_has_the_fused_bits(ops, dtype, activation):
    weight = ops.pack(Weight((torch.randn(192, 80) / 4).to(dtype)))
    stream, norm = torch.randn(7, 80).to(dtype), Norm(torch.ones(80, dtype=dtype), 1e-5)
    apart = ops.activate(ops.linear(ops.add_rms_norm(stream, None, norm), weight), activation)
    assert apart.equal(ops.gated_gemm(stream, norm, weight, activation))
