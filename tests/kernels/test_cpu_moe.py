"""The experts' kernel on every instruction set that this machine runs."""

from dataclasses import replace

import pytest
import torch

from pelton_kernels.cpu import CpuOps
from pelton_kernels.reference.moe import ReferenceMoe
from pelton_kernels.types import Activation, Experts, Pointwise
from pelton_kernels.weights import Format, Weight
from tests.kernels.test_cpu_ops import REFERENCE, assert_close, random_weight

WIDTH = 64


def make_experts(count, chosen, hidden, dtype, format=Format.PLAIN, renormalizes=True):
    router = torch.zeros(-(-count // 64) * 64, hidden, dtype=dtype)
    router[:count] = random_weight(count, hidden, dtype)
    gate_up = Weight(random_weight(count * 2 * WIDTH, hidden, dtype)).rounded_to(format)
    down = Weight(random_weight(count * hidden, WIDTH, dtype)).rounded_to(format)
    return Experts(Weight(router), gate_up, down, count, chosen, renormalizes)


def pack(ops, experts):
    matrices = {name: ops.pack(getattr(experts, name)) for name in ("router", "gate_up", "down")}
    return replace(experts, **matrices)


class ExpertByExpert:
    """The reference's routing and sum around the dense kernels, so that all round alike."""

    moe = ReferenceMoe.moe

    def __init__(self, ops):
        self.linear = lambda x, weight: ops.linear(x, ops.pack(weight))
        self.gated_linear = lambda x, weight, gate: ops.gated_linear(x, ops.pack(weight), gate)
        self.pointwise_gemm = lambda x, weight, f: ops.pointwise_gemm(x, ops.pack(weight), f)


@pytest.mark.parametrize("format", [Format.PLAIN, Format.INT8])
@pytest.mark.parametrize(
    ("rows", "count", "chosen", "hidden", "renormalizes"),
    [(1, 1, 1, 5, True), (300, 3, 3, 64, True), (40, 7, 2, 75, False), (13, 70, 8, 48, True)],
)
def test_it_matches_the_reference(ops, dtype, format, rows, count, chosen, hidden, renormalizes):
    experts = make_experts(count, chosen, hidden, dtype, format, renormalizes)
    x, extra = torch.randn(2, rows, hidden).to(dtype)
    extra = None if renormalizes else extra
    mixed = ops.moe(x, pack(ops, experts), None, extra)
    assert_close(mixed, ExpertByExpert(ops).moe(x, experts, None, extra))
    if dtype == torch.float32:
        assert_close(mixed, REFERENCE.moe(x, experts, None, extra))


def test_biases_gains_another_activation_and_a_routers_own_input(ops, dtype):
    plain, biased = make_experts(7, 3, 75, dtype), {}
    for name in ("router", "gate_up", "down"):
        weight = getattr(plain, name)
        biased[name] = replace(weight, bias=torch.randn(len(weight.values)).to(dtype))
    experts = replace(plain, **biased, activation=Activation(1.7, 0, 1, 1), gains=torch.randn(7))
    x, routed = torch.randn(2, 40, 75).to(dtype)
    mixed = ops.moe(x, pack(ops, experts), None, routed=routed)
    assert_close(mixed, ExpertByExpert(ops).moe(x, experts, None, routed=routed))


@pytest.mark.parametrize("renormalizes", [False, True])
def test_sigmoids_and_ungated_experts_that_are_narrower_than_the_router(ops, dtype, renormalizes):
    experts = replace(
        make_experts(21, 5, 40, dtype, renormalizes=renormalizes),
        router=make_experts(21, 5, 75, dtype).router,
        gate_up=Weight(random_weight(21 * WIDTH, 40, dtype)),
        activation=Pointwise.SQUARED_RELU,
        score_bias=30 + torch.randn(21) / 4,
    )
    x, routed = torch.randn(30, 40).to(dtype), torch.randn(30, 75).to(dtype)
    mixed = ops.moe(x, pack(ops, experts), None, routed=routed)
    assert_close(mixed, ExpertByExpert(ops).moe(x, experts, None, routed=routed))


def test_ties_go_to_the_lowest_experts(ops, dtype):
    experts, x = make_experts(20, 5, 32, dtype), torch.randn(50, 32).to(dtype)
    experts.router.values[:20] = experts.router.values[torch.arange(20) % 7]
    expected = ExpertByExpert(ops).moe(x, experts, None)
    assert_close(ops.moe(x, pack(ops, experts), None), expected)


@pytest.mark.parametrize("format", [Format.PLAIN, Format.INT8])
def test_a_row_has_the_same_bits_in_any_batch_even_beside_broken_ones(ops, dtype, format):
    experts, x = pack(ops, make_experts(4, 3, 50, dtype, format)), torch.randn(400, 50).to(dtype)
    whole = CpuOps(dtype, threads=1, instruction_set=ops.instruction_set).moe(x, experts, None)
    broken = torch.tensor([torch.nan, torch.inf, -torch.inf], dtype=dtype)[:, None].expand(3, 50)
    for rows in (*range(1, 20), 399):
        mixed = ops.moe(torch.cat([broken, x[-rows:]]), experts, None)
        assert torch.equal(mixed[3:], whole[-rows:]) and mixed[:3].isnan().all()


def test_a_replay_routes_afresh(ops, dtype):
    experts, x = pack(ops, make_experts(9, 2, 40, dtype)), torch.zeros(16, 40, dtype=dtype)
    results = []
    replay = ops.graphs.capture(lambda: results.append(ops.moe(x, experts, None)))
    for rows in (16, 3):
        x.normal_()
        replay(rows)
        assert torch.equal(results[0][:rows], ops.moe(x[:rows], experts, None))
