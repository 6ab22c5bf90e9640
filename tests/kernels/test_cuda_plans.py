"""The GPU's launch plans are plain arithmetic, so their limits can be checked without one."""

from itertools import product

import pytest

from pelton_kernels.cuda.projection_plans import (
    Card,
    Product,
    TilePlan,
    fuses_norm,
    plan_projection,
)

# Hidden size, MLP size, and the width of q, k and v together.
MODELS = [(2048, 8192, 3072), (3072, 8192, 5120), (4096, 14336, 6144), (8192, 28672, 10240)]
MODELS += [
    (576, 1536, 960),
    (960, 2560, 1600),
    (896, 4864, 1152),
    (3584, 18944, 4608),
    (64, 64, 192),
]


@pytest.mark.parametrize("card", [Card(132, True), Card(114, True), Card(78, True)])
@pytest.mark.parametrize("fp8", [False, True])
def test_every_plan_fits_the_kernel_and_its_shared_memory(card, fp8):
    for (hidden, mlp, qkv), tokens in product(MODELS, [*range(1, 70), 127, 129, 256, 257, 8192]):
        shapes = [
            (qkv, hidden),
            (hidden, hidden),
            (2 * mlp, hidden),
            (hidden, mlp),
            (151_936, hidden),
        ]
        for (outputs, inputs), wants_norm in product(shapes, (False, True)):
            normed = wants_norm and fuses_norm(card, tokens, inputs)
            plan = plan_projection(card, Product(tokens, outputs, inputs, normed, fp8))
            if plan is None:
                assert tokens > 64
                continue
            assert isinstance(plan, TilePlan)
            assert plan.blocks <= card.multiprocessors and plan.blocks % plan.cluster == 0
            assert inputs % (64 * plan.stage_panels) == 0 and plan.tile_tokens <= 128
            assert bool(plan.fp8_stages) == fp8
            x = 0 if normed else -(-plan.stage_panels * plan.tile_tokens // 8) * 1024
            weights = plan.stage_panels * plan.tile_outputs * 128
            rings = plan.stages * (x + weights) + plan.fp8_stages * weights // 2
            assert rings + normed * 2 * inputs <= plan.shared_bytes <= 225 * 1024, plan
