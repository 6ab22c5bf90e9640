from dataclasses import replace

import pytest
import torch

from pelton_kernels.types import Activation, Batch, Experts, Pointwise
from pelton_kernels.unfused import Unfused
from pelton_kernels.weights import Format, Weight
from tests.kernels.cuda.inputs import (
    REFERENCE,
    assert_close,
    cuda_ops,
    ints,
    randn,
    random_norm,
    random_weight,
    same_bits,
)

pytestmark = pytest.mark.gpu

TOKENS = [1, 2, 7, 16, 17, 40, 130, 300, 700, 2100]
# Hidden size, width, experts, chosen.
SHAPES = [(2048, 768, 128, 8), (1024, 512, 32, 8), (192, 64, 5, 2), (320, 192, 300, 11)]


def make(hidden, width, count, chosen, renormalizes=True):
    """The router's sums are exact, so that the reference makes the same choices."""
    router = torch.randint(-2, 3, (-(-count // 64) * 64, hidden), device="cuda").bfloat16() / 16
    matrices = random_weight(count * 2 * width, hidden), random_weight(count * hidden, width)
    x = torch.randint(-2, 3, (max(TOKENS), hidden), device="cuda").bfloat16() / 2
    return x, Experts(Weight(router), *matrices, count, chosen, renormalizes)


def as_nemotrons(experts):
    """Ungated, and weighed by sigmoids. Scores tie only where their logits and biases do."""
    up = Weight(experts.gate_up.values[0::2].contiguous())
    bias = torch.randint(2, (experts.count,), device="cuda") * 0.2871 - 0.5
    router = Weight(experts.router.values / 4)
    return replace(
        experts, router=router, gate_up=up, activation=Pointwise.SQUARED_RELU, score_bias=bias
    )


def batch_of(x, padding=()):
    slots = ints([int(row in padding) for row in range(len(x))])
    return Batch(slots, slots, slots, slots, slots, padding_slot=1)


def mix(ops, x, experts, extra=None):
    return ops.moe(x, experts, batch_of(x), extra)


@pytest.mark.parametrize("shape", SHAPES, ids=str)
@pytest.mark.parametrize("renormalizes", [False, True])
@pytest.mark.parametrize("kind", [replace, as_nemotrons], ids=["gated", "ungated"])
def test_the_mix_is_right_and_has_the_same_bits_for_any_number_of_tokens(shape, renormalizes, kind):
    x, experts = make(*shape, renormalizes)
    experts = kind(experts)
    extra = randn(*x.shape, scale=0.1) if renormalizes else None
    whole = mix(cuda_ops(), x, experts, extra)
    assert_close(whole, mix(REFERENCE, x, experts, extra), 2)
    for tokens in TOKENS:
        last = None if extra is None else extra[-tokens:]
        assert same_bits(mix(cuda_ops(), x[-tokens:], experts, last), whole[-tokens:]), tokens


@pytest.mark.parametrize("shape", SHAPES[2:], ids=str)
@pytest.mark.parametrize("biased", [False, True])
def test_biases_gains_another_activation_and_a_routers_own_input(shape, biased):
    routed, experts = make(*shape)
    experts = replace(experts, activation=Activation(1.7, 0.1, 1, 1))
    if biased:
        for name in ("router", "gate_up", "down"):
            weight = getattr(experts, name)
            bias = (4 * randn(len(weight.values))).round() / 8  # the router's sums stay exact
            experts = replace(experts, **{name: replace(weight, bias=bias)})
    else:
        experts = replace(experts, gains=torch.randn(experts.count, device="cuda"))
    x, routed = randn(130, shape[0]), routed[:130]

    def last(ops, tokens):
        return ops.moe(x[-tokens:], experts, batch_of(x[-tokens:]), None, routed[-tokens:])

    whole = last(cuda_ops(), 130)
    assert_close(whole, last(REFERENCE, 130), 3)
    assert all(same_bits(last(cuda_ops(), tokens), whole[-tokens:]) for tokens in (1, 17))


@pytest.mark.parametrize("tokens", [1, 40, 2100])
def test_a_tie_sends_every_token_to_the_lowest_experts(tokens):
    x, experts = make(*SHAPES[1])
    experts.router.values.zero_()
    expected = mix(REFERENCE, x[:tokens], experts)
    experts.down.values[experts.chosen * x.shape[1] :] = torch.nan
    assert_close(mix(cuda_ops(), x[:tokens], experts), expected, 2)


def test_rows_that_pad_or_are_not_finite_harm_no_other():
    x, experts = make(*SHAPES[1])
    x = x[:50]
    expected, spoilt = mix(cuda_ops(), x, experts), x.clone()
    spoilt[3], spoilt[20, 5], spoilt[40:] = torch.nan, torch.inf, torch.nan
    found = cuda_ops().moe(spoilt, experts, batch_of(x, padding=range(40, 50)))
    healthy = [row for row in range(40) if row not in (3, 20)]
    assert same_bits(found[healthy], expected[healthy])
    assert found[[3, 20]].isnan().all() and not found[40:].any()


@pytest.mark.parametrize("shape", SHAPES[:3], ids=str)
def test_adding_to_the_stream_has_the_bits_of_the_ops_it_replaces(shape):
    (x, experts), ops, norm = make(*shape), cuda_ops(), random_norm(shape[0])
    for tokens in (1, 2, 40):
        fused, plain = x[:tokens].clone(), x[:tokens].clone()
        ops.residual_moe(fused, norm, experts, batch_of(fused), None, fused)
        pending = Unfused.residual_moe(ops, plain, norm, experts, batch_of(plain), None, plain)
        assert same_bits(fused, plain + pending), tokens


@pytest.mark.parametrize("kind", [replace, as_nemotrons], ids=["gated", "ungated"])
def test_fp8_experts_have_the_bits_of_their_dequantized_twins(kind):
    x, experts = make(*SHAPES[1])
    experts = kind(experts)
    narrow = {k: getattr(experts, k).rounded_to(Format.FP8_GROUPS) for k in ("gate_up", "down")}
    wide = {k: Weight(weight.dequantized(torch.bfloat16)) for k, weight in narrow.items()}
    narrow = {k: cuda_ops().pack(weight) for k, weight in narrow.items()}
    norm = random_norm(x.shape[1])
    for tokens in TOKENS:
        streams = x[:tokens].clone(), x[:tokens].clone()
        for stream, matrices in zip(streams, (narrow, wide), strict=True):
            batch = batch_of(stream)
            cuda_ops().residual_moe(stream, norm, replace(experts, **matrices), batch, None, stream)
        assert same_bits(*(stream for stream in streams)), tokens
