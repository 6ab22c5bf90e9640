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
from pelton_kernels.cuda.gemm.tunings import busy_share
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
    (1536, 8960, 2048),
    (2560, 9728, 6144),
    (5120, 25600, 10240),
    (5376, 21504, 8192),
    (12288, 28672, 14336),
    (16384, 26624, 9216),
]
H100 = Card(132, True)
CARDS = [H100, Card(114, True), Card(78, True)]


@pytest.mark.parametrize("card", CARDS)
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


@pytest.mark.parametrize("card", CARDS)
def test_a_large_matrix_keeps_the_multiprocessors_busy_when_decoding(card):
    """Half of them can draw the memory's whole bandwidth. Gate and up, the largest, gets more."""
    for (hidden, mlp, qkv), tokens in product(MODELS, [1, 8, 9, 32, 64]):
        for outputs, inputs in [(qkv, hidden), (2 * mlp, hidden), (hidden, mlp)]:
            if 2 * outputs * inputs < 16 * 2**20:
                continue
            plan = plan_dense_gemm(card, Gemm(tokens, outputs, inputs, False))
            busy = busy_share(card.multiprocessors, -(-outputs // plan.tile_outputs))
            is_gate_up = outputs >= 4 * inputs and tokens <= 32
            assert busy > (0.65 if is_gate_up else 0.5), (outputs, inputs, plan)


@pytest.mark.parametrize(
    ("tokens", "outputs", "inputs", "width", "shared_kib"),
    [
        pytest.param(1, 3072, 2048, 32, 112, id="a small qkv fits beside attention"),
        pytest.param(1, 2816, 1920, 32, 112, id="so does one of another size"),
        pytest.param(1, 6144, 4096, 32, 222, id="a large one does not"),
        pytest.param(32, 2048, 2048, 32, 110, id="a small output projection shares"),
        pytest.param(8, 2048, 4096, 16, 112, id="a longer one does with narrower tiles"),
        pytest.param(32, 28672, 4096, 128, 222, id="wide tiles that come out even"),
        pytest.param(32, 18432, 2560, 64, 222, id="wide tiles would leave 45% idle"),
        pytest.param(32, 20480, 2560, 32, 222, id="only the narrowest come out even"),
        pytest.param(256, 3072, 2048, 128, 222, id="one wave of short tiles"),
    ],
)
def test_the_tuning_follows_the_load(tokens, outputs, inputs, width, shared_kib):
    plan = plan_dense_gemm(H100, Gemm(tokens, outputs, inputs, False))
    assert (plan.tile_outputs, plan.shared_bytes) == (width, 1024 * shared_kib)


@pytest.mark.parametrize(
    ("hidden", "width", "count", "chosen"),
    [(2048, 768, 128, 8), (1024, 512, 32, 8), (4096, 14336, 8, 2), (64, 64, 3, 1)],
)
def test_the_experts_plans_fit_too_and_have_room_for_any_routing(hidden, width, count, chosen):
    card = Card(132, True)
    for tokens in [*range(1, 70), 127, 256, 600, 2048, 8192]:
        gate_up = Gemm(tokens, 2 * width, hidden, fuses_norm(card, tokens, hidden))
        plans = plan_experts(card, gate_up, gate_up.outputs // 2, count, chosen, 256)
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
