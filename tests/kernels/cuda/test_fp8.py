"""An FP8 kernel has the bits of its bf16 twin on the dequantized values."""

import pytest
import torch

from pelton_kernels.types import AttentionKind
from pelton_kernels.weights import FP8, Format, Weight, to_fp8
from tests.kernels.cuda.inputs import (
    Pool,
    cuda_ops,
    ints,
    randn,
    random_heads,
    random_norm,
    same_bits,
    settled,
)

pytestmark = pytest.mark.gpu

TOKENS = [1, 2, 8, 9, 17, 32, 50, 64, 100, 200, 256, 300]


def matrix(outputs, inputs):
    """Its rows have many scales, and small values that are subnormal in FP8."""
    rows = 2.0 ** torch.randint(-3, 3, (outputs, 1), device="cuda")
    values = randn(outputs, inputs) ** 3 * rows / (8 * inputs**0.5)
    return Weight(values.bfloat16()).rounded_to(Format.FP8_GROUPS)


@pytest.mark.parametrize(
    ("hidden", "mlp", "query_heads", "kv_heads", "head_size"),
    [(2048, 8192, 32, 8, 64), (3072, 8192, 24, 8, 128), (576, 1536, 9, 3, 64)],
)
def test_projections(hidden, mlp, query_heads, kv_heads, head_size):
    width, vocab_size = (query_heads + 2 * kv_heads) * head_size, 49_216
    norm, heads = random_norm(hidden), random_heads(width, head_size, max(TOKENS), bias=True)
    shapes = [(width, hidden), (hidden, hidden), (2 * mlp, hidden), (hidden, mlp)]
    rounded = [matrix(*shape) for shape in [*shapes, (vocab_size, hidden)]]
    dequantized = [Weight(weight.dequantized(torch.bfloat16)) for weight in rounded]
    packed = [cuda_ops().pack(weight) for weight in rounded]

    def run(ops, weights, tokens, kv, batch):
        qkv, output, gate_up, down, head = weights
        stream = ops.begin_step(tokens, ints([0]), head, 1, batch)
        q = ops.qkv_gemm(stream, norm, qkv, heads, kv, batch)
        settled(ops, stream, ops.residual_gemm(q.flatten(1), output, stream))
        settled(ops, stream, ops.residual_gemm(ops.gated_gemm(stream, norm, gate_up), down, stream))
        logits = q.new_empty(len(q), vocab_size)
        ops.norm_gemm(stream, norm, head, logits)
        return q, kv, stream, logits

    for count in TOKENS:
        pool, tokens = Pool([count], kv_heads, head_size), ints(torch.randint(vocab_size, (count,)))
        batch = pool.batch(None, [(0, 0, count)])
        actual = run(cuda_ops(), packed, tokens, pool.kv.clone(), batch)
        expected = run(cuda_ops(), dequantized, tokens, pool.kv, batch)
        assert actual[-1].isfinite().all()
        assert list(map(same_bits, actual, expected)) == [True] * 4, count


@pytest.mark.usefixtures("hopper")
@pytest.mark.parametrize("tokens", [1, 40, 200, 300])
def test_an_fp8_cache_keeps_the_rounded_and_saturated_keys_and_values(tokens):
    ops, pool = cuda_ops(), Pool([tokens], 8, 64)
    norm, heads, weight = random_norm(2048), random_heads(3072, 64, tokens), randn(3072, 2048)
    weight *= torch.logspace(-4, 1, 64, device="cuda").repeat(48)[:, None]
    x, batch = randn(tokens, 2048), pool.batch(None, [(0, 0, tokens)])
    wide, narrow = pool.kv.zero_(), pool.kv.to(FP8)
    queries = [ops.qkv_gemm(x, norm, Weight(weight), heads, kv, batch) for kv in (wide, narrow)]
    assert same_bits(*queries)
    assert wide.abs().max() > 448
    assert same_bits(narrow, to_fp8(wide))


@pytest.mark.usefixtures("hopper")
@pytest.mark.parametrize(
    ("group", "kv_heads", "head_size"),
    [(4, 8, 64), (3, 3, 64), (3, 2, 128), (10, 2, 96), (2, 2, 256)],
)
def test_attention(group, kv_heads, head_size):
    spans = [(0, 0, 1), (1, 0, 333), (2, 77, 3), (3, 700, 1), (4, 1990, 131), (5, 6500, 2)]
    ops = cuda_ops()
    pool = Pool([start + length for _, start, length in spans], kv_heads, head_size).fill()
    planner = ops.planner(AttentionKind(group * kv_heads, kv_heads, head_size))
    batch, narrow = pool.batch(planner, spans), pool.kv.to(FP8)
    q = randn(len(batch.slots), group * kv_heads, head_size, scale=2)
    attended = ops.attention(q, narrow, batch)
    assert attended.isfinite().all()
    assert same_bits(attended, ops.attention(q, narrow.bfloat16(), batch))
