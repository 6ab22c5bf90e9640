"""Every instruction set that this machine runs, against the reference ops."""

import shutil
import subprocess
from pathlib import Path

import pytest
import torch

import pelton_kernels
from pelton_kernels.cpu import CpuOps
from pelton_kernels.reference import ReferenceOps
from pelton_kernels.types import PAGE_TOKENS, SILU, Batch, Heads, Norm
from pelton_kernels.weights import Format, Weight

REFERENCE = ReferenceOps()
NO_WORK = torch.zeros(0, dtype=torch.int32)
ARM_COMPILER = "aarch64-linux-gnu-g++"


def assert_close(actual, expected):
    """Within one bf16 rounding, or float32's error of summation."""
    rtol = 2**-7 if actual.dtype == torch.bfloat16 else 1e-5
    torch.testing.assert_close(actual.float(), expected.float(), rtol=rtol, atol=2e-5)


def random_weight(outputs, inputs, dtype):
    return (torch.randn(outputs, inputs) / inputs**0.5).to(dtype)


def random_norm(size, dtype):
    return Norm((1 + torch.randn(size) / 4).to(dtype), 1e-5, gain=0.7)


class Sequences:
    """Sequences on scattered pages of a pool that is otherwise NaN."""

    def __init__(self, lengths, kv_heads, group, size, dtype):
        width = -(-max(lengths) // PAGE_TOKENS)
        self.pool_shape = (len(lengths) * width + 3, kv_heads, 2, PAGE_TOKENS, size)
        pages = torch.randperm(self.pool_shape[0], dtype=torch.int32)
        self.tables = pages[3:].view(len(lengths), width)
        self.slots = torch.arange(len(lengths)).repeat_interleave(torch.tensor(lengths)).int()
        self.positions = torch.cat([torch.arange(length) for length in lengths]).int()
        self.qkv = torch.randn(sum(lengths), (group + 2) * kv_heads * size).to(dtype)
        angles = torch.rand(max(lengths), size // 2) * 7
        self.cos_sin = torch.stack([angles.cos(), angles.sin()], dim=-1)

    def batch(self, rows=slice(None)):
        slots, positions = self.slots[rows], self.positions[rows]
        pages = self.tables[slots, positions // PAGE_TOKENS]
        cache_rows = pages * PAGE_TOKENS + positions % PAGE_TOKENS
        return Batch(positions, slots, cache_rows, self.tables, NO_WORK)

    def cache(self, ops, heads):
        kv = torch.full(self.pool_shape, torch.nan, dtype=self.qkv.dtype)
        return ops.rope_and_cache(self.qkv, heads, kv, self.batch()), kv


def in_reference_layout(kv):
    size, together = kv.shape[-1], 4 // kv.itemsize
    keys = kv[:, :, 0].reshape(*kv.shape[:2], size // together, PAGE_TOKENS, together)
    return torch.stack([keys.transpose(2, 3).flatten(3), kv[:, :, 1]], dim=2)


@pytest.mark.parametrize(
    ("rows", "outputs", "inputs"), [(1, 1, 1), (5, 33, 7), (12, 96, 250), (277, 70, 64)]
)
def test_linear_matches_the_reference(ops, dtype, rows, outputs, inputs):
    x = torch.full((rows, inputs + 3), torch.nan, dtype=dtype)[:, :inputs].normal_()
    weight = random_weight(outputs, inputs, dtype)
    wide = torch.full((rows + 1, outputs + 5), torch.nan, dtype=dtype)
    bias = torch.randn(outputs).to(dtype) if rows % 2 and rows > 1 else None
    ops.linear(x, ops.pack(Weight(weight, bias=bias)), wide[:rows, :outputs])
    exact = x.double() @ weight.double().T
    assert_close(wide[:rows, :outputs], exact if bias is None else exact + bias)
    assert wide.isnan().sum() == wide.numel() - rows * outputs


@pytest.mark.parametrize("format", [Format.PLAIN, Format.INT8])
def test_a_products_row_has_the_same_bits_in_any_batch(instruction_set, dtype, format):
    one, many = (
        CpuOps(dtype, threads=threads, instruction_set=instruction_set) for threads in (1, 5)
    )
    x, weight = (
        torch.randn(300, 100).to(dtype),
        one.pack(Weight(random_weight(130, 100, dtype)).rounded_to(format)),
    )
    whole = one.linear(x, weight)
    for rows in (*range(1, 27), 265):
        assert torch.equal(many.linear(x[-rows:], weight), whole[-rows:])


def test_int8_rounds_each_output_to_its_own_scale(instruction_set, dtype):
    ops = CpuOps(dtype, instruction_set=instruction_set)
    weight = (random_weight(1100, 75, torch.float32) * torch.rand(1100, 1)).to(dtype)
    weight[3] = 0
    scales = weight.float().abs().amax(1, keepdim=True) / 127
    rounded = ((weight / scales).round() * scales).nan_to_num()
    x, packed = torch.randn(14, 75).to(dtype), ops.pack(Weight(weight).rounded_to(Format.INT8))
    assert_close(ops.linear(x, packed), x.float() @ rounded.T)

    tokens = torch.tensor([0, 3, 1099], dtype=torch.int32)
    batch = Sequences([3], 1, 1, 2, dtype).batch()
    assert torch.equal(ops.begin_step(tokens, tokens, packed, 1, batch), rounded[tokens].to(dtype))


def test_weights_that_were_not_packed_are_refused(ops, dtype):
    with pytest.raises(RuntimeError, match="not been packed"):
        ops.linear(torch.zeros(1, 32, dtype=dtype), Weight(torch.zeros(32, 32, dtype=dtype)))


def test_begin_step_looks_up_tokens_and_enters_pages(ops, dtype):
    table, sequences = random_weight(70, 37, dtype), Sequences([18, 1, 1], 1, 1, 2, dtype)
    tokens = torch.tensor([*range(52, 70), ~2, ~1], dtype=torch.int32)
    pending = torch.tensor([5, 33, -1], dtype=torch.int32)
    rows, results = sequences.batch(), []
    for each in (ops, REFERENCE):
        tables = torch.full_like(sequences.tables, -1)
        batch = Batch(rows.positions, rows.slots, rows.cache_rows, tables, NO_WORK)
        results.append(
            (each.begin_step(tokens, pending, each.pack(Weight(table)), 12, batch), tables)
        )
    assert all(map(torch.equal, *results))


@pytest.mark.parametrize("size", [1, 37, 576])
def test_add_rms_norm_matches_the_reference(ops, dtype, size):
    values, pending = torch.randn(2, 19, size).to(dtype)
    norm = random_norm(size, dtype)
    ours, theirs = values.clone(), values.clone()
    for added in (pending, None):
        expected = REFERENCE.add_rms_norm(theirs, added, norm)
        assert_close(ops.add_rms_norm(ours, added, norm), expected)
        assert torch.equal(ours, theirs)


def test_the_gated_projection_matches_its_parts(ops, dtype):
    stream, norm = torch.randn(15, 50).to(dtype), random_norm(50, dtype)
    weight = random_weight(2 * 43, 50, dtype) * torch.logspace(-2, 2.5, 2 * 43)[:, None]
    weight = ops.pack(Weight(weight.to(dtype)))
    gate_up = ops.linear(ops.add_rms_norm(stream, None, norm), weight)
    assert_close(ops.gated_gemm(stream, norm, weight), REFERENCE.activate(gate_up, SILU))


@pytest.mark.parametrize("size", [6, 64, 72])
@pytest.mark.parametrize("extras", [False, True], ids=["plain", "bias and norms"])
def test_rope_and_cache_matches_the_reference(ops, dtype, size, extras):
    sequences = Sequences([1, 17, 35], 2, 3, size, dtype)
    bias = torch.randn(sequences.qkv.shape[1]).to(dtype)
    more = (bias, random_norm(size, dtype), random_norm(size, dtype)) if extras else ()
    heads = Heads(0.6 * sequences.cos_sin, sequences.cos_sin, *more)
    (q, kv), (expected_q, expected_kv) = (sequences.cache(o, heads) for o in (ops, REFERENCE))
    assert_close(q, expected_q)
    kv = in_reference_layout(kv)
    assert torch.equal(kv.isnan(), expected_kv.isnan())
    assert_close(kv.nan_to_num(), expected_kv.nan_to_num())


@pytest.mark.parametrize(
    ("kv_heads", "group", "size"), [(1, 1, 2), (3, 3, 64), (1, 7, 128), (2, 5, 22), (1, 8, 80)]
)
def test_attention_matches_the_reference_and_ignores_the_batch(ops, dtype, kv_heads, group, size):
    sequences = Sequences([1, 16, 17, 531], kv_heads, group, size, dtype)
    q, kv = sequences.cache(ops, Heads(sequences.cos_sin, sequences.cos_sin))
    q *= 2
    whole = ops.attention(q, kv, sequences.batch())
    assert_close(whole, REFERENCE.attention(q, in_reference_layout(kv), sequences.batch()))

    alone = CpuOps(dtype, threads=1, instruction_set=ops.instruction_set)
    for rows in (torch.randperm(len(q))[:40], torch.arange(283, 296), torch.tensor([len(q) - 1])):
        assert torch.equal(alone.attention(q[rows], kv, sequences.batch(rows)), whole[rows])


@pytest.mark.parametrize("window", [None, 700])
def test_rows_that_share_a_prefix_have_the_bits_that_each_has_alone(ops, dtype, window):
    shared = [600, 600, 256, 512, 0, 530, 530, 270] * 3
    sequences = Sequences([640 + 9 * slot for slot in range(len(shared))], 2, 3, 16, dtype)
    q, kv = sequences.cache(ops, Heads(sequences.cos_sin, sequences.cos_sin))
    for slot, keys in enumerate(shared):
        sequences.tables[slot, : keys // PAGE_TOKENS] = sequences.tables[0, : keys // PAGE_TOKENS]
    last_rows = sequences.slots.bincount().cumsum(0) - 1
    rows = torch.cat([last_rows, last_rows[:8] - 1]).sort().values  # some with a draft

    def attend(rows):
        return ops.attention(q[rows], kv, sequences.batch(rows), window)

    assert torch.equal(attend(rows), torch.cat([attend(row) for row in rows.split(1)]))


def test_attention_reaches_pages_past_two_to_the_31_values():
    ops, sequences = CpuOps(torch.bfloat16), Sequences([40], 8, 1, 128, torch.bfloat16)
    heads = Heads(sequences.cos_sin, sequences.cos_sin)
    expected = ops.attention(*sequences.cache(ops, heads), sequences.batch())
    try:
        kv = torch.empty(65_538, *sequences.pool_shape[1:], dtype=torch.bfloat16)  # never touched
    except RuntimeError:
        pytest.skip("needs 4 GiB of address space")
    sequences.tables[0] = torch.arange(65_535, 65_538)
    q = ops.rope_and_cache(sequences.qkv, heads, kv, sequences.batch())
    assert torch.equal(ops.attention(q, kv, sequences.batch()), expected)


def test_a_replay_runs_only_its_live_rows(ops, dtype):
    table, weight = (ops.pack(Weight(random_weight(40, 24, dtype))) for _ in range(2))
    norm, batch = random_norm(24, dtype), Sequences([9], 1, 1, 2, dtype).batch()
    tokens = torch.zeros(9, dtype=torch.int32)
    out = torch.full((9, 40), torch.nan, dtype=dtype)

    def step():
        ops.norm_gemm(ops.begin_step(tokens, tokens, table, 1, batch), norm, weight, out)

    replay = ops.graphs.capture(step)
    tokens.copy_(torch.arange(9, 18))
    replay(5)
    replayed = out.clone()
    step()
    assert torch.equal(replayed[:5], out[:5])
    assert replayed[5:].isnan().all()


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which(ARM_COMPILER), reason=f"{ARM_COMPILER} is not installed")
def test_the_kernels_compile_for_arm(tmp_path):
    folder = Path(pelton_kernels.__file__).parent / "csrc" / "cpu"
    sources = [folder / "common/pool.cpp", *folder.glob("targets/*.cpp")]
    command = [ARM_COMPILER, "-std=c++17", "-Wall", "-Werror", "-I", folder, "-c", *sources]
    subprocess.run(command, cwd=tmp_path, check=True)
