"""GEMMs with weights in groups, on every instruction set that this machine runs."""

from dataclasses import replace

import pytest
import torch

from pelton_kernels.cpu import CpuOps
from pelton_kernels.weights import Format, Weight
from tests.grouped import KINDS, random_grouped
from tests.kernels.test_cpu_moe import WIDTH, ExpertByExpert, make_experts, pack
from tests.kernels.test_cpu_ops import assert_close

each_kind = pytest.mark.parametrize("kind", KINDS)


def exact_gemm(x, weight):
    return weight.gather(x).double() @ weight.dequantized(torch.float64).T


def whole_sixteenths(rows, inputs, dtype):
    """They lose nothing as 16-bit integers, so a GEMM is as exact as one in floats."""
    return ((16 * torch.randn(rows, inputs)).round() / 16).to(dtype)


@each_kind
def test_a_product_matches_the_widened_weights(ops, dtype, kind):
    for rows, outputs, inputs in [(1, 1, 6), (5, 33, 330), (150, 70, 576)]:
        weight = replace(random_grouped(kind, outputs, inputs, dtype), bias=torch.randn(outputs))
        x = torch.full((rows, inputs + 3), torch.nan, dtype=dtype)[:, :inputs]
        x.copy_(whole_sixteenths(rows, inputs, dtype))
        assert_close(ops.linear(x, ops.pack(weight)), exact_gemm(x, weight) + weight.bias)


@each_kind
def test_outliers_of_any_size_cost_less_than_half_of_rounding_the_result(ops, dtype, kind):
    weight = random_grouped(kind, 64, 512, dtype)
    x = torch.randn(20, 512) * torch.randn(20, 512).mul(3).exp()
    x = (x * 2.0 ** torch.linspace(-80, 80, 20)[:, None]).to(dtype)
    found = ops.linear(x, ops.pack(weight), torch.empty(20, 64))
    exact = exact_gemm(x, weight)
    assert ((found - exact).norm(dim=1) < (exact.bfloat16() - exact).norm(dim=1) / 2).all()


def test_the_largest_codes_and_inputs_do_not_overflow(ops, dtype):
    codes, ones = torch.full((32, 512), 255, dtype=torch.uint8), torch.ones(32, 1)
    weight = Weight(codes, Format.INT8_GROUPS, ones.to(dtype), group=512, zeros=0 * ones.byte())
    x = torch.tensor([[255.0], [-255.0]], dtype=dtype).expand(2, 512).contiguous()
    assert_close(ops.linear(x, ops.pack(weight)), exact_gemm(x, weight))


def test_every_fp8_code_has_its_value(ops, dtype):
    codes = torch.tensor([code for code in range(256) if code % 128 != 127], dtype=torch.uint8)
    weight = Weight(codes[:, None], Format.FP8_GROUPS, torch.ones(254, 1), group=32)
    found = ops.linear(torch.ones(1, 1, dtype=dtype), ops.pack(weight))
    assert found[0].equal(codes.view(torch.float8_e4m3fn).to(dtype))


@each_kind
def test_a_row_has_the_same_bits_in_any_batch_even_beside_broken_ones(ops, dtype, kind):
    weight, x = ops.pack(random_grouped(kind, 70, 320, dtype)), torch.randn(300, 320).to(dtype)
    whole = CpuOps(dtype, threads=1, instruction_set=ops.instruction_set).linear(x, weight)
    for rows in (*range(1, 15), 145):
        assert ops.linear(x[-rows:], weight).equal(whole[-rows:])
    x[0, :9], x[1, -9:] = torch.nan, -torch.inf
    beside = ops.linear(x[:5], weight)
    assert beside[2:].equal(whole[2:5]) and not beside[:2].isfinite().any()


@each_kind
def test_experts_have_the_bits_of_their_own_matrices(ops, dtype, kind):
    experts = replace(
        make_experts(5, 2, 78, dtype),
        gate_up=random_grouped(kind, 2 * WIDTH, 78, dtype, experts=5),
        down=random_grouped(kind, 78, WIDTH, dtype, experts=5),
    )
    x = torch.randn(30, 78).to(dtype)
    expected = ExpertByExpert(ops).moe(x, experts, None)
    assert_close(ops.moe(x, pack(ops, experts), None), expected)


@each_kind
def test_packing_takes_no_more_memory(kind):
    weight = random_grouped(kind, 64, 512)
    packed = CpuOps(torch.bfloat16).pack(weight)
    for name in ("values", "scales", "zeros", "order", "row_scales"):
        if (part := getattr(weight, name)) is not None:
            assert getattr(packed, name).untyped_storage().nbytes() == part.nbytes
