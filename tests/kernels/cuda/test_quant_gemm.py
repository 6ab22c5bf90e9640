"""A GEMM with a quantized checkpoint's matrix has the bits of one with the dequantized values."""

from dataclasses import replace

import pytest
import torch

from pelton_kernels.cuda.gemm import quant
from pelton_kernels.cuda.gemm.quant_plans import QuantPlan
from pelton_kernels.types import Activation
from pelton_kernels.weights import Weight
from tests.grouped import KINDS, random_grouped
from tests.kernels.cuda.inputs import (
    REFERENCE,
    Pool,
    assert_close,
    cuda_ops,
    randn,
    random_heads,
    random_norm,
    same_bits,
    settled,
)
from tests.kernels.cuda.test_moe import make, mix

pytestmark = pytest.mark.gpu

TOKENS = [1, 2, 8, 9, 17, 33, 64, 65, 200, 256, 300]
SHAPES = [(96, 64), (288, 576), (4096, 14336), (28672, 4096)]
FOUR_BITS = [kind for kind, (format, *_) in KINDS.items() if format.codes_per_byte == 2]


def matrix(kind, outputs, inputs, experts=1):
    stored = random_grouped(kind, outputs, inputs, experts=experts)
    order = None if stored.order is None else stored.order.cuda()
    return replace(stored.with_rows(lambda part: part.cuda()), order=order)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_a_product_has_its_twins_bits_for_any_number_of_tokens(kind, shape):
    ops, stored, x = cuda_ops(), matrix(kind, *shape), randn(max(TOKENS), shape[1])
    weight, twin = ops.pack(stored), Weight(stored.dequantized(torch.bfloat16))
    row_scales = 1 if weight.row_scales is None else weight.row_scales
    assert (quant.dequantized(weight) * row_scales).bfloat16().equal(twin.values)
    whole = ops.linear(stored.gather(x), twin)
    if ops.card.hopper and quant.plan(ops.card, weight, 1).splits > 1:
        whole, unsplit = ops.linear(x, weight), whole
        assert_close(whole, unsplit)
    for tokens in TOKENS:
        assert same_bits(ops.linear(x[-tokens:], weight), whole[-tokens:]), tokens


@pytest.mark.usefixtures("hopper")
@pytest.mark.parametrize("kind", [kind for kind in FOUR_BITS if "reordered" not in kind])
@pytest.mark.parametrize(("outputs", "inputs"), [(352, 4160), (2048, 8192)])
def test_each_half_of_a_split_sum_has_its_twins_bits(kind, outputs, inputs):
    ops, stored, x = cuda_ops(), matrix(kind, outputs, inputs), randn(1500, inputs)
    weight, twin = ops.pack(stored), Weight(stored.dequantized(torch.bfloat16))
    middle = -(-inputs // 256) * 128
    x[0::3, :middle] = x[1::3, middle:] = 0
    whole, unsplit = ops.linear(x, weight), ops.linear(x, twin)
    assert same_bits(whole[0::3], unsplit[0::3]) and same_bits(whole[1::3], unsplit[1::3])
    assert not same_bits(whole[2::3], unsplit[2::3])
    assert_close(whole, unsplit)
    for tokens in TOKENS:
        assert same_bits(ops.linear(x[-tokens:], weight), whole[-tokens:]), tokens


def test_nvfp4_takes_any_scale_for_a_row():
    ops, stored, x = cuda_ops(), matrix("nvfp4", 352, 576), randn(max(TOKENS), 576)
    stored = replace(stored, row_scales=stored.row_scales * (1 + torch.rand(352, 1, device="cuda")))
    weight = ops.pack(stored)
    whole = ops.linear(x, weight)
    assert_close(whole, x.float() @ stored.dequantized(torch.float32).T)
    for tokens in TOKENS:
        assert same_bits(ops.linear(x[-tokens:], weight), whole[-tokens:]), tokens


@pytest.mark.usefixtures("hopper")
@pytest.mark.parametrize("kind", [*KINDS, "in fp8"])
@pytest.mark.parametrize(
    ("tokens", "change"),
    [
        (1, {"tile_outputs": 32}),
        (7, {"tile_outputs": 112}),
        (2, {"tile_outputs": 48, "splits": 2, "cluster": 2}),
        (11, {"tile_outputs": 32}),
        (32, {"tile_outputs": 32}),
        (3, {"tile_outputs": 64, "residents": 3, "shared_bytes": 56 * 1024}),
        (24, {"residents": 2, "shared_bytes": 110 * 1024}),
        (150, {"tile_tokens": 96, "tile_outputs": 64}),
        (300, {"tile_tokens": 128}),
        (1, {"splits": 2, "cluster": 2, "tile_outputs": 64}),
        (20, {"splits": 2, "cluster": 2}),
        (200, {"splits": 2, "cluster": 2, "tile_tokens": 104}),
        (300, {"splits": 2, "tile_tokens": 152}),
        (2, {"ahead_bytes": 2**20, "ahead_rate": 1000}),
    ],
    ids=str,
)
def test_no_plan_changes_a_bit(kind, tokens, change, monkeypatch):
    in_fp8 = kind == "in fp8"
    stored = matrix("fp8 in blocks" if in_fp8 else kind, 352, 1216)
    halves = 32 if not in_fp8 and kind not in FOUR_BITS and stored.group % 128 == 0 else 64
    if change.get("tile_outputs", 64) % (16 if kind in FOUR_BITS and tokens <= 8 else halves):
        pytest.skip("no kernel has such tiles for it")
    if (splits := change.get("splits", 1)) > 1 and kind not in FOUR_BITS:
        pytest.skip("its sums are never split")
    ops, x = cuda_ops(), randn(tokens, 1216)
    weight = ops.pack(stored.multiplied_in_fp8() if in_fp8 else stored)
    ops.pack(stored)  # to be prefetched
    monkeypatch.setattr(ops, "_is_streamed", lambda *_: True)
    plain = QuantPlan(min(tokens, 64), 128, 1, 20_000, 200_000, 200_000, splits)
    monkeypatch.setattr(quant, "plan_quant_gemm", lambda *_: plain)
    expected = ops.linear(x, weight)
    monkeypatch.setattr(quant, "plan_quant_gemm", lambda *_: plain._replace(**change))
    assert same_bits(ops.linear(x, weight), expected)


@pytest.mark.parametrize("kind", ["int4", "mxfp4", "nvfp4"])
def test_a_step_of_several_bands_has_its_twins_bits(kind):
    ops, stored, x = cuda_ops(), matrix(kind, 4160, 576), randn(4500, 576)
    twin = Weight(stored.dequantized(torch.bfloat16))
    assert same_bits(ops.linear(x, ops.pack(stored)), ops.linear(x, twin))


@pytest.mark.usefixtures("hopper")
@pytest.mark.parametrize("kind", ["fp8 in blocks", "fp8 in rows"])
@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_a_product_in_fp8_is_right_and_has_the_same_bits_for_any_number_of_tokens(kind, shape):
    ops, stored = cuda_ops(), matrix(kind, *shape).multiplied_in_fp8()
    sizes = torch.logspace(-3, 3, 700, device="cuda")[:, None]
    x, weight = (randn(700, shape[1]) * sizes).bfloat16(), ops.pack(stored)
    x[5] = 0
    whole = ops.linear(x, weight)
    assert stored.quantizes_inputs
    assert_close(whole, REFERENCE.linear(x, stored))
    for tokens in TOKENS:
        assert same_bits(ops.linear(x[-tokens:], weight), whole[-tokens:]), tokens


@pytest.mark.parametrize(
    ("kind", "in_fp8"), [("int4", False), ("nvfp4", False), ("fp8 in blocks", True)]
)
@pytest.mark.parametrize("inputs", [64, 576, 2880, 4096, 8192])
@pytest.mark.parametrize("in_float32", [False, True])
def test_a_norm_that_goes_with_a_product_has_the_bits_of_one_before_it(
    kind, in_fp8, inputs, in_float32, request
):
    ops, norm, stored = cuda_ops(), random_norm(inputs), matrix(kind, 192, inputs)
    if in_float32:
        norm = norm._replace(weight=norm.weight + torch.rand(inputs, device="cuda") / 100)
    if in_fp8:
        request.getfixturevalue("hopper")
    weight, x = ops.pack(stored.multiplied_in_fp8() if in_fp8 else stored), randn(20, inputs)
    expected = ops.linear(ops.add_rms_norm(x, None, norm), weight)
    for tokens in (1, 2, 20):
        ops.norm_gemm(x[:tokens], norm, weight, found := randn(tokens, 192))
        assert same_bits(found, expected[:tokens]), tokens


@pytest.mark.parametrize("kind", ["int4 with zeros", "fp8 in blocks", "nvfp4"])
@pytest.mark.parametrize("norms", [False, True])
def test_what_is_fused_has_its_twins_bits(kind, norms):
    ops, norm = cuda_ops(), random_norm(192)
    heads = random_heads(320, 64, max(TOKENS), bias=not norms, norms=norms)
    stored = [matrix(kind, *shape) for shape in [(320, 192), (256, 192), (192, 128), (448, 192)]]
    twins = [Weight(each.dequantized(torch.bfloat16)) for each in stored]

    def run(weights, x, kv, batch):
        qkv, gate_up, down, head = map(ops.pack, weights)
        stream, logits = x.clone(), x.new_empty(len(x), 448)
        q = ops.qkv_gemm(stream, norm, qkv, heads, kv, batch)
        settled(ops, stream, ops.residual_gemm(ops.gated_gemm(stream, norm, gate_up), down, stream))
        ops.norm_gemm(stream, norm, head, logits)
        return q, kv, stream, logits

    for tokens in TOKENS:
        x, pool = randn(tokens, 192), Pool([tokens], 1, 64)
        batch = pool.batch(None, [(0, 0, tokens)])
        found, expected = run(stored, x, pool.kv.clone(), batch), run(twins, x, pool.kv, batch)
        assert found[-1].isfinite().all()
        assert list(map(same_bits, found, expected)) == [True] * 4, tokens


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ("mxfp4", "mxfp4"),
        ("nvfp4", "nvfp4"),
        ("int4 reordered", "int8 reordered"),
        ("fp8 in rows", None),
        (None, "int4"),
    ],
)
def test_experts_are_right_and_have_the_same_bits_for_any_number_of_tokens(first, second):
    x, experts = make(192, 64, 5, 2)
    if first:
        experts = replace(experts, gate_up=matrix(first, 128, 192, experts=5))
    if second:
        experts = replace(experts, down=matrix(second, 192, 64, experts=5))
    if first in ("mxfp4", None):  # as gpt-oss's
        gate_up = replace(experts.gate_up, bias=randn(5 * 128))
        experts = replace(experts, gate_up=gate_up, activation=Activation(1.702, 0, 7, 1))
    ops, x = cuda_ops(), x[:700]
    laid_out = replace(experts, gate_up=ops.pack(experts.gate_up), down=ops.pack(experts.down))
    whole = mix(ops, x, laid_out)
    assert_close(whole, mix(REFERENCE, x, experts), 2)
    for tokens in TOKENS:
        assert same_bits(mix(ops, x[-tokens:], laid_out), whole[-tokens:]), tokens
