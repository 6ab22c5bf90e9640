import pytest
import torch

from pelton_kernels.types import SILU
from pelton_kernels.weights import Weight
from tests.kernels.cuda.inputs import (
    REFERENCE,
    Pool,
    assert_close,
    cuda_ops,
    ints,
    randn,
    random_heads,
    random_norm,
    same_bits,
)

pytestmark = pytest.mark.gpu


def test_begin_step_embeds_tokens_and_enters_their_pages():
    pool, table = Pool([40, 20, 5], 1, 64), randn(100, 576)
    tokens, pending = ints([*range(60, 90), ~2, ~1]), ints([3, 99, -1])
    results = []
    for ops in (cuda_ops(), REFERENCE):
        batch = pool.batch(None, [(0, 10, 30), (1, 19, 1), (2, 4, 1)])
        batch.block_tables.zero_()
        results.append(
            (ops.begin_step(tokens, pending, Weight(table), 12, batch), batch.block_tables)
        )
    assert all(actual.equal(expected) for actual, expected in zip(*results, strict=True))


@pytest.mark.parametrize("width", [64, 576, 2048, 3072, 8192])
@pytest.mark.parametrize("pending", [False, True])
def test_add_rms_norm_matches_the_reference(width, pending):
    values, norm = randn(37, width, scale=30), random_norm(width, gain=0.3)
    added = randn(37, width) if pending else None
    actual, expected = values.clone(), values.clone()
    assert_close(
        cuda_ops().add_rms_norm(actual, added, norm), REFERENCE.add_rms_norm(expected, added, norm)
    )
    assert same_bits(actual, expected)


@pytest.mark.parametrize("width", [4352, 5120, 5376, 8192])
def test_a_wide_norm_with_float_weights_has_the_same_bits_for_many_rows_as_for_few(width):
    values, added, norm = randn(300, width, scale=30), randn(300, width), random_norm(width)
    norm = norm._replace(weight=norm.weight.float())
    many = cuda_ops().add_rms_norm(values.clone(), added, norm)
    assert_close(many, REFERENCE.add_rms_norm(values.clone(), added, norm))
    assert same_bits(many[:9], cuda_ops().add_rms_norm(values[:9], added[:9], norm))


@pytest.mark.parametrize("scale", [1, 100])
def test_silu_matches_the_reference(scale):
    gate_up = randn(19, 2 * 1536, scale=scale)
    assert_close(cuda_ops().activate(gate_up, SILU), REFERENCE.activate(gate_up, SILU))


@pytest.mark.parametrize(
    ("query_heads", "kv_heads", "head_size", "norms"),
    [
        (9, 3, 64, False),
        (9, 3, 64, True),
        (24, 8, 128, False),
        (24, 8, 128, True),
        (32, 32, 96, False),
    ],
)
@pytest.mark.parametrize("bias", [False, True])
def test_rope_and_cache_matches_the_reference(query_heads, kv_heads, head_size, bias, norms):
    width = (query_heads + 2 * kv_heads) * head_size
    pool, heads = (
        Pool([70, 33], kv_heads, head_size),
        random_heads(width, head_size, 70, bias, norms),
    )
    batch, qkv = pool.batch(None, [(1, 32, 1), (0, 13, 57)]), randn(58, width)
    expected = pool.kv.clone()
    q = cuda_ops().rope_and_cache(qkv, heads, pool.kv, batch)
    assert_close(q, REFERENCE.rope_and_cache(qkv, heads, expected, batch))
    assert pool.kv.isnan().equal(expected.isnan())
    assert_close(pool.kv.nan_to_num(), expected.nan_to_num())


def test_rows_past_four_billion_elements_are_right():
    if torch.cuda.mem_get_info()[0] < 20 * 2**30:
        pytest.skip("needs 20 GiB of free GPU memory")
    x = torch.empty(262_145, 16_384, dtype=torch.bfloat16, device="cuda")
    rows, norm = [0, 131_072, 262_144], random_norm(16_384)
    x[rows] = randn(3, 16_384)
    assert_close(cuda_ops().activate(x, SILU)[rows], REFERENCE.activate(x[rows], SILU))
    torch.cuda.empty_cache()
    normed = cuda_ops().add_rms_norm(x, None, norm)[rows]
    assert_close(normed, REFERENCE.add_rms_norm(x[rows], None, norm))
    del x
    torch.cuda.empty_cache()
