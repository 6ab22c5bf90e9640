"""What only some models' layers need of the CPU's kernels, against the reference ops."""

from dataclasses import replace

import pytest
import torch

from pelton_kernels.types import PAGE_TOKENS, Activation, Heads
from pelton_kernels.weights import Weight
from tests.kernels.test_cpu_ops import (
    REFERENCE,
    Sequences,
    assert_close,
    in_reference_layout,
    random_norm,
    random_weight,
)

GELU, CLAMPED = Activation(1.5957691, 0.0713548), Activation(1.702, 0, 2, 1)


@pytest.mark.parametrize(
    ("kv_heads", "group", "size", "window", "has_sinks"),
    [
        (1, 1, 8, 1, False),
        (2, 4, 64, 37, True),
        (1, 2, 256, 300, False),
        (1, 3, 512, None, True),
    ],
)
def test_windows_and_sinks_match_the_reference_and_read_no_older_page(
    ops, dtype, kv_heads, group, size, window, has_sinks
):
    sequences = Sequences([3, 560], kv_heads, group, size, dtype)
    q, kv = sequences.cache(ops, Heads(sequences.cos_sin, sequences.cos_sin))
    sight = (window, 4 * torch.randn(kv_heads * group) if has_sinks else None)
    whole = ops.attention(q, kv, sequences.batch(), *sight)
    assert_close(whole, REFERENCE.attention(q, in_reference_layout(kv), sequences.batch(), *sight))

    for rows in (torch.arange(250, 277), torch.arange(333, 334), torch.arange(551, 563)):
        batch = sequences.batch(rows)
        released = max(int(batch.positions[0]) + 1 - (window or 560), 0) // PAGE_TOKENS
        batch = replace(batch, block_tables=batch.block_tables.clone())
        batch.block_tables[1, :released] = 2**30  # far outside the pool
        assert torch.equal(ops.attention(q[rows], kv, batch, *sight), whole[rows])


@pytest.mark.parametrize("size", [6, 256, 512])
def test_values_take_a_norm_and_queries_come_alone(ops, dtype, size):
    sequences = Sequences([1, 19], 2, 3, size, dtype)
    norms = (random_norm(size, torch.float32) for _ in "qkv")
    heads = Heads(sequences.cos_sin, sequences.cos_sin, None, *norms)
    (q, kv), (expected_q, expected_kv) = (sequences.cache(o, heads) for o in (ops, REFERENCE))
    assert_close(q, expected_q)
    assert_close(in_reference_layout(kv).nan_to_num(), expected_kv.nan_to_num())

    sequences.qkv = sequences.qkv[:, : 6 * size].contiguous()
    for each, expected in ((ops, q), (REFERENCE, expected_q)):
        alone, untouched = sequences.cache(each, heads._replace(key_cos_sin=None))
        assert torch.equal(alone, expected) and untouched.isnan().all()


@pytest.mark.parametrize("scale", [None, torch.tensor([0.3])])
def test_a_result_joins_the_stream_through_its_post_norm(ops, dtype, scale):
    values, pending = torch.randn(2, 19, 75).to(dtype)
    post, norm = (random_norm(75, torch.float32), scale), random_norm(75, torch.float32)
    normed, added, theirs = (values.clone() for _ in range(3))
    expected = REFERENCE.add_rms_norm(theirs, pending, None, *post)
    assert_close(ops.add_rms_norm(added, pending, None, *post), expected)
    expected = REFERENCE.add_rms_norm(added, None, norm)
    assert_close(ops.add_rms_norm(normed, pending, norm, *post), expected)
    assert torch.equal(normed, added)


@pytest.mark.parametrize("activation", [GELU, CLAMPED])
def test_other_activations_match_the_reference(ops, dtype, activation):
    x, weight = torch.randn(15, 50).to(dtype), ops.pack(Weight(3 * random_weight(86, 50, dtype)))
    expected = REFERENCE.activate(ops.linear(x, weight), activation)
    assert_close(ops.gated_linear(x, weight, activation), expected)

    gate, (projected, looked_up) = 3 * x, torch.randn(2, 15, 150).to(dtype)[:, :, 50:100]
    inputs = (gate, projected, looked_up, random_norm(50, dtype), activation)
    assert_close(ops.gate_ple(*inputs), REFERENCE.gate_ple(*inputs))


def test_logits_are_capped(ops, dtype):
    logits = (torch.randn(5, 77) * torch.logspace(-3, 3, 77)).to(dtype)
    expected = 30 * (logits.double() / 30).tanh()
    ops.cap_logits(logits, 30)
    assert_close(logits, expected)
