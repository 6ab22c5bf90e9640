"""The passes of other families than Llama: post-norms, float32 norms, wide heads, GELU."""

import pytest
import torch

from pelton_kernels.types import Norm
from tests.kernels.cuda.inputs import (
    REFERENCE,
    Pool,
    assert_close,
    cuda_ops,
    randn,
    random_heads,
    random_norm,
    random_weight,
    same_bits,
)
from tests.kernels.test_cpu_layer_ops import CLAMPED, GELU

pytestmark = pytest.mark.gpu


def wide_norm(width):
    return Norm(1 + 0.3 * torch.randn(width, device="cuda"), 1e-5, 0.7)


@pytest.mark.parametrize("width", [64, 640, 5376, 8192])
@pytest.mark.parametrize("make_norm", [random_norm, wide_norm])
def test_a_result_joins_the_stream_through_its_post_norm(width, make_norm):
    ops, (values, pending), norm = cuda_ops(), randn(2, 5, width), make_norm(width)
    scale = torch.tensor([0.3], device="cuda")
    for post in ((), (make_norm(width),), (make_norm(width), scale)):
        normed, added, theirs = (values.clone() for _ in range(3))
        assert ops.add_rms_norm(added, pending, None, *post) is added
        assert_close(added, REFERENCE.add_rms_norm(theirs, pending, None, *post))
        whole = ops.add_rms_norm(normed, pending, norm, *post)
        assert_close(whole, REFERENCE.add_rms_norm(added, None, norm))
        assert same_bits(normed, added)
        assert same_bits(ops.add_rms_norm(added[3:4], None, norm), whole[3:4])


@pytest.mark.parametrize("size", [64, 96, 256, 512])
@pytest.mark.parametrize("bias", [False, True])
def test_heads_take_any_norms_and_queries_come_alone(size, bias):
    pool, width = Pool([1, 19], 2, size), 7 * size
    heads = random_heads(width, size, 19, bias)
    norms = {"query_norm": wide_norm(size), "key_norm": wide_norm(size)}
    heads = heads._replace(**norms, value_norm=None if bias else random_norm(size))
    batch, qkv, expected_kv = pool.batch(None, [(0, 0, 1), (1, 0, 19)]), randn(20, width), pool.kv
    kv, untouched = expected_kv.clone(), expected_kv.clone()
    q = cuda_ops().rope_and_cache(qkv, heads, kv, batch)
    assert_close(q, REFERENCE.rope_and_cache(qkv, heads, expected_kv, batch))
    assert kv.isnan().equal(expected_kv.isnan())
    assert_close(kv.nan_to_num(), expected_kv.nan_to_num())

    queries, heads = qkv[:, : 3 * size].contiguous(), heads._replace(key_cos_sin=None)
    assert same_bits(cuda_ops().rope_and_cache(queries, heads, untouched, batch), q)
    assert untouched.isnan().all()


@pytest.mark.parametrize("activation", [GELU, CLAMPED])
def test_other_activations_match_the_reference(activation):
    ops, gate_up = cuda_ops(), randn(37, 2 * 320, scale=4)
    assert_close(ops.activate(gate_up, activation), REFERENCE.activate(gate_up, activation))

    projected, looked_up = randn(2, 37, 960)[:, :, 320:640]
    inputs = (randn(37, 320, scale=3), projected, looked_up, random_norm(320), activation)
    assert_close(ops.gate_ple(*inputs), REFERENCE.gate_ple(*inputs))


@pytest.mark.parametrize("make_norm", [random_norm, wide_norm])
@pytest.mark.parametrize("activation", [GELU, CLAMPED])
def test_a_gated_product_has_the_bits_of_its_passes(make_norm, activation):
    ops, norm, weight = cuda_ops(), make_norm(192), random_weight(2 * 320, 192)
    for tokens in (1, 7, 150):
        stream = randn(tokens, 192)
        expected = ops.activate(
            ops.linear(ops.add_rms_norm(stream, None, norm), weight), activation
        )
        assert same_bits(ops.gated_gemm(stream, norm, weight, activation), expected)


def test_logits_are_capped():
    logits = randn(5, 2112, scale=40)
    expected = 30 * (logits.double() / 30).tanh()
    cuda_ops().cap_logits(logits, 30)
    assert_close(logits, expected)
