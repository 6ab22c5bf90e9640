import pytest
import torch

from pelton_kernels.unfused import Unfused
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
    settled,
)

pytestmark = pytest.mark.gpu

TOKENS = [1, 2, 3, 7, 8, 9, 16, 17, 31, 32, 33, 50, 64, 65, 100, 128, 129, 200, 256, 300, 700, 2100]
# Outputs and inputs: of the 1B, 3B and 8B shapes, of SmolLM2, and tiny.
SHAPES = [(3072, 2048), (2048, 8192), (16384, 2048), (5120, 3072), (4096, 14336), (49152, 576)]
SHAPES += [(960, 576), (576, 1536), (1600, 960), (64, 64), (128256, 128)]


@pytest.mark.parametrize(("outputs", "inputs"), SHAPES)
def test_linear_is_right_and_has_the_same_bits_for_any_number_of_tokens(outputs, inputs):
    x, weight = randn(max(TOKENS), inputs), random_weight(outputs, inputs)
    whole = cuda_ops().linear(x, weight)
    assert_close(whole, x.double() @ weight.values.double().T)
    for tokens in TOKENS:
        assert same_bits(cuda_ops().linear(x[-tokens:], weight), whole[-tokens:]), tokens


@pytest.mark.parametrize("tokens", [3100, 5500, 8448])
def test_tokens_that_are_taken_in_several_bands_each_get_their_product(tokens):
    x, weight = randn(tokens, 576), random_weight(960, 576)
    assert_close(cuda_ops().linear(x, weight), x.double() @ weight.values.double().T)


@pytest.mark.parametrize("tokens", [1, 40, 300, 2100])
def test_a_bias_is_added_before_the_gate_and_before_the_stream(tokens):
    x, norm = randn(tokens, 576), random_norm(576)
    gate_up, down = random_weight(2 * 1536, 576, bias=True), random_weight(576, 1536, bias=True)
    results = []
    for ops in (cuda_ops(), REFERENCE):
        stream = x.clone()
        pending = ops.residual_gemm(ops.gated_gemm(stream, norm, gate_up), down, stream)
        results.append(ops.add_rms_norm(stream, pending, norm))
    assert_close(*results, 3)


def test_plain_cublas_would_change_those_bits():
    """The test above could fail: on its inputs, cuBLAS splits the sum when tokens are few."""
    x, weight = randn(max(TOKENS), 8192), randn(2048, 8192, scale=8192**-0.5)
    settings = torch.backends.cuda.matmul
    before = (
        settings.allow_bf16_reduced_precision_reduction,
        settings.allow_bf16_reduced_precision_reduction_split_k,
    )
    settings.allow_bf16_reduced_precision_reduction = True
    try:
        whole = x @ weight.T
        assert not all(same_bits(x[-n:] @ weight.T, whole[-n:]) for n in TOKENS)
    finally:
        settings.allow_bf16_reduced_precision_reduction = before


# Hidden size, MLP size, query heads, KV heads, head size.
MODELS = [
    (2048, 8192, 32, 8, 64),
    (3072, 8192, 24, 8, 128),
    (576, 1536, 9, 3, 64),
    (768, 1024, 8, 8, 96),
]


@pytest.mark.parametrize(("hidden", "mlp", "query_heads", "kv_heads", "head_size"), MODELS)
@pytest.mark.parametrize("extra", [None, "bias", "norms"])
def test_fused_projections_have_the_bits_of_the_ops_they_replace(
    hidden, mlp, query_heads, kv_heads, head_size, extra
):
    bias, norms = extra == "bias", extra == "norms" and head_size != 96
    ops, width = cuda_ops(), (query_heads + 2 * kv_heads) * head_size
    norm, heads = (
        random_norm(hidden, gain=0.3),
        random_heads(width, head_size, max(TOKENS) + 5, bias, norms),
    )
    qkv, gate_up, down, head = (
        random_weight(outputs, inputs)
        for outputs, inputs in [(width, hidden), (2 * mlp, hidden), (hidden, mlp), (1088, hidden)]
    )

    def run(version, x, kv, batch):
        stream, logits = x.clone(), x.new_empty(len(x), 1088)
        q = version.qkv_gemm(ops, stream, norm, qkv, heads, kv, batch)
        gated = version.gated_gemm(ops, stream, norm, gate_up)
        settled(ops, stream, version.residual_gemm(ops, gated, down, stream))
        version.norm_gemm(ops, stream, norm, head, logits)
        return q, kv, gated, stream, logits

    for tokens in TOKENS:
        x, pool = randn(tokens, hidden), Pool([tokens + 5], kv_heads, head_size)
        batch = pool.batch(None, [(0, 5, tokens)])
        fused, plain = run(type(ops), x, pool.kv.clone(), batch), run(Unfused, x, pool.kv, batch)
        assert fused[-1].isfinite().all()
        assert list(map(same_bits, fused, plain)) == [True] * 5, tokens
