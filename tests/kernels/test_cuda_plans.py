"""The GPU's launch plans are plain arithmetic, so their limits can be checked without one."""

from itertools import product

import pytest

from pelton_kernels.cuda.gemm.dense_plans import (
    Card,
    DensePlan,
    Gemm,
    fuses_norm,
    plan_dense_gemm,
    plan_experts,
)
from pelton_kernels.cuda.gemm.quant_plans import QuantGemm, plan_quant_gemm
from pelton_kernels.weights import Format

# Hidden size, MLP size, and the width of q, k and v together.
MODELS = [(2048, 8192, 3072), (3072, 8192, 5120), (4096, 14336, 6144), (8192, 28672, 10240)]
MODELS += [
    (576, 1536, 960),
    (960, 2560, 1600),
    (896, 4864, 1152),
    (3584, 18944, 4608),
    (64, 64, 192),
    (2560, 10240, 4096),
    (2560, 9216, 12288),
    (2880, 2880, 5120),
    (1024, 3072, 4096),
]


@pytest.mark.parametrize("card", [Card(132, True), Card(114, True), Card(78, True)])
def test_every_plan_fits_the_kernel_and_its_shared_memory(card):
    for (hidden, mlp, qkv), tokens in product(
        MODELS, [*range(1, 70), 127, 129, 256, 257, 700, 2048, 8192]
    ):
        shapes = [
            (qkv, hidden),
            (hidden, hidden),
            (hidden, 2048),
            (hidden, 4096),
            (2 * mlp, hidden),
            (hidden, mlp),
            (151_936, hidden),
        ]
        for (outputs, inputs), use in product(shapes, ("plain", "normed", "adapted")):
            normed = use == "normed" and fuses_norm(card, tokens, inputs)
            each = Gemm(tokens, outputs, inputs, normed, use == "adapted")
            assert_fits(each, plan_dense_gemm(card, each))


@pytest.mark.parametrize(
    ("hidden", "width", "count", "chosen"),
    [(2048, 768, 128, 8), (1024, 512, 32, 8), (4096, 14336, 8, 2), (64, 64, 3, 1)],
)
def test_the_experts_plans_fit_too_and_have_room_for_any_routing(hidden, width, count, chosen):
    card = Card(132, True)
    for tokens in [*range(1, 70), 127, 256, 600, 2048, 8192]:
        gate_up = Gemm(tokens, 2 * width, hidden, fuses_norm(card, tokens, hidden))
        plans = plan_experts(card, gate_up, count, chosen, 256)
        assert_fits(gate_up, plans.gate_up)
        assert_fits(Gemm(tokens, hidden, width, False), plans.down)
        for plan in (plans.gate_up, plans.down):
            assert plan.tile_tokens * plan.cluster == plans.tile_rows
        busy = min(count, tokens * chosen)  # each takes one row of a tile, and the rest fill more
        assert busy + (tokens * chosen - busy) // plans.tile_rows <= plans.most_tiles


@pytest.mark.parametrize(
    ("format", "in_fp8"),
    [(Format.INT4_GROUPS, False), (Format.FP8_GROUPS, False), (Format.FP8_GROUPS, True)],
)
def test_a_packed_matrix_gets_tiles_that_a_kernel_has_and_two_stages(format, in_fp8):
    for (hidden, mlp, qkv), tokens in product(MODELS, [*range(1, 70), 129, 257, 700, 8192]):
        for outputs, inputs in [(qkv, hidden), (2 * mlp, hidden), (hidden, mlp)]:
            each = QuantGemm(tokens, outputs, inputs, format, 128, in_fp8)
            plan = plan_quant_gemm(Card(132, True), each, 0)
            assert plan.tile_tokens == tokens or plan.tile_tokens % 8 == 0
            assert plan.tile_tokens <= (256 if plan.tile_outputs == 128 else 128)
            x = plan.tile_tokens * (1 if in_fp8 else 2)
            stage = 128 * (x + plan.tile_outputs // format.codes_per_byte) + 3072
            staged_row = 2 * inputs if tokens == 1 else 0
            assert staged_row + 2 * stage + 8192 <= plan.shared_bytes, (each, plan)
            assert plan.residents * (plan.shared_bytes + 3 * 1024) <= 228 * 1024


def assert_fits(product, plan):
    assert isinstance(plan, DensePlan)
    assert product.inputs % (64 * plan.stage_panels) == 0 and plan.tile_tokens <= 128
    assert not product.normed or plan.tile_outputs <= 64
    x = 0 if product.normed else -(-plan.stage_panels * plan.tile_tokens // 8) * 1024
    weights = plan.stage_panels * plan.tile_outputs * 128
    pipelines = plan.stages * (x + weights)
    assert pipelines + product.normed * 2 * product.inputs <= plan.shared_bytes <= 225 * 1024, plan
