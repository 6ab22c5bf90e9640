"""Drives a back end's recurrences as the engine does, and works out what they should give."""

import torch
from torch.nn.functional import conv1d, pad, silu, softplus
from transformers.models.nemotron_h.modeling_nemotron_h import mamba2_chunk_scan
from transformers.models.qwen3_5.modeling_qwen3_5 import torch_recurrent_gated_delta_rule

from pelton_kernels.deltanet import DeltaRule
from pelton_kernels.mamba import MambaRule
from pelton_kernels.recurrence import States, StateWork, work_words
from pelton_kernels.types import PAGE_TOKENS, Norm, Spans

SLOTS, SNAPSHOT, LENGTH = 3, 3, 70


class Recurrence:
    """A sequence of inputs, and the memory in which any slot can run it."""

    padding = 2  # rows, in each step

    def __init__(self, ops, sizes, dtype, device="cpu"):
        self.ops, self.sizes, self.dtype, self.device = ops, sizes, dtype, device
        self._generator = torch.Generator().manual_seed(0)
        layout = States.layout(sizes, SLOTS + 1, SLOTS, dtype)
        self.states = States(*(torch.full(s, torch.nan, dtype=d, device=device) for s, d in layout))
        self.standing = dict.fromkeys(range(SLOTS), (0, -1))  # a base and a source

    def noise(self, *shape):
        return torch.randn(shape, generator=self._generator).to(self.device)

    def step(self, *spans, right=None, snapshot_at=None):
        """Each span is a slot, a start and an end. Of a drafted one, so many rows are `right`."""
        bases, sources = zip(*(self.standing[slot] for slot, _, _ in spans), strict=True)
        saves = [(0, snapshot_at, SNAPSHOT)] if snapshot_at else []
        for index, (slot, start, end) in enumerate(spans):
            settled = (start if right else end) // PAGE_TOKENS * PAGE_TOKENS
            if (settled, slot) != self.standing[slot]:
                saves.append((index, settled, slot))
                self.standing[slot] = settled, slot
        positions = torch.cat([torch.arange(start, end) for _, start, end in spans])
        positions[right or len(positions) :] = 0
        slots, starts, ends = torch.tensor(spans, dtype=torch.int32).T.numpy()
        rows = len(positions) + self.padding
        words = work_words(Spans(slots, starts, ends - starts), bases, sources, saves, rows, SLOTS)
        work = StateWork.of(torch.from_numpy(words).to(self.device), rows, SLOTS)
        out = self.run(pad(positions, (0, self.padding)), work)
        return out[: -self.padding].split((ends - starts).tolist())


class DeltaNet(Recurrence):
    def __init__(self, *arguments):
        super().__init__(*arguments)
        noise, sizes, heads = self.noise, self.sizes, self.sizes.value_heads
        norm = Norm(1 + noise(sizes.value_size) / 4, 1e-6)
        filters = noise(sizes.channels, 1, sizes.taps) / 2
        self.rule = DeltaRule(sizes, filters, noise(heads) - 3, noise(heads), norm)
        self.x = noise(LENGTH, sizes.channels + sizes.values).to(self.dtype)
        self.rates = noise(LENGTH, 64).to(self.dtype)

    def run(self, rows, work):
        return self.ops.gated_delta_rule(
            self.x[rows], self.rates[rows], self.rule, self.states, work
        )

    def assert_right(self, found):
        tolerance = 1e-4 if self.dtype == torch.float32 else 1e-2
        torch.testing.assert_close(found.float(), self.expected(), atol=tolerance, rtol=tolerance)

    def expected(self):
        rule, sizes = self.rule, self.rule.sizes
        x, gates = self.x.float().split([sizes.channels, sizes.values], 1)
        mixed = conv1d(pad(x.T, (sizes.taps - 1, 0)), rule.filters, groups=sizes.channels).T
        q, k, v = silu(mixed)[None].split([sizes.keys, sizes.keys, sizes.values], 2)
        q, k = (each.unflatten(2, (sizes.key_heads, -1)) for each in (q, k))
        q, k = (each.repeat_interleave(sizes.value_heads // sizes.key_heads, 2) for each in (q, k))
        b, a = self.rates[None, :, : 2 * sizes.value_heads].float().chunk(2, 2)
        decays = -rule.decay_logs.exp() * softplus(a + rule.step_bias)
        v = v.unflatten(2, (sizes.value_heads, -1))
        out, _ = torch_recurrent_gated_delta_rule(
            q, k, v, decays, b.sigmoid(), use_qk_l2norm_in_kernel=True
        )
        normed = torch.rms_norm(out[0], [sizes.value_size], rule.norm.weight, rule.norm.eps)
        return normed.flatten(1) * silu(gates)


class Mamba(Recurrence):
    def __init__(self, *arguments, is_bare=False):
        """One that `is_bare` has no norm, and no bias in its convolution."""
        super().__init__(*arguments)
        noise, sizes, heads = self.noise, self.sizes, self.sizes.heads
        norm, bias = Norm(1 + noise(sizes.values) / 4, 1e-5), noise(sizes.channels) / 2
        if is_bare:
            norm = bias = None
        filters = noise(sizes.channels, 1, sizes.taps) / 2
        decay_logs = torch.linspace(-5, 5, heads, device=self.device)  # the last forget at once
        self.rule = MambaRule(
            sizes, filters, bias, decay_logs, 2 * noise(heads), noise(heads), norm
        )
        self.x = noise(LENGTH, sizes.values + sizes.update_width).to(self.dtype)

    def run(self, rows, work):
        return self.ops.mamba2(self.x[rows], self.rule, self.states, work)

    def assert_right(self, found):
        """In bfloat16, a head's or a row's error may be 1.5 times that of transformers' own."""
        expected = self.expected(torch.float32)
        if self.dtype == torch.float32:
            return torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)
        ours, theirs = (
            (each - expected).abs().unflatten(1, (self.sizes.heads, -1)).mean(2)
            for each in (found, self.expected(self.dtype))
        )
        assert (ours.mean(0) <= 1.5 * theirs.mean(0)).all()
        assert ours.mean(1).max() <= 1.5 * theirs.mean(1).max()

    def expected(self, dtype):
        rule, sizes, inputs = self.rule, self.sizes, self.x.to(dtype)[None]
        x, gates, steps = inputs.tensor_split([sizes.channels, sizes.channels + sizes.values], 2)
        mixed = conv1d(pad(x.mT.float(), (sizes.taps - 1, 0)), *rule[1:3], groups=sizes.channels)
        x, b, c = silu(mixed.mT.to(dtype)).split([sizes.values, sizes.keys, sizes.keys], 2)
        b, c = (each.unflatten(2, (sizes.groups, -1)) for each in (b, c))
        x, steps = x.unflatten(2, (sizes.heads, -1)), steps[..., : sizes.heads].float()
        settings = {"D": rule.skips, "dt_bias": rule.step_bias, "dt_softplus": True}
        out = mamba2_chunk_scan(x, steps, -rule.decay_logs.exp(), b, c, 32, **settings)
        gated = (out.flatten(2) * silu(gates.float()))[0]
        if not rule.norm:
            return gated.to(dtype)
        groups = gated.unflatten(1, (sizes.groups, -1))
        normed = torch.rms_norm(groups, groups.shape[2:], eps=rule.norm.eps).flatten(1)
        return (normed.to(dtype) * rule.norm.weight).to(dtype)


def check_recurrence(run):
    """It matches transformers, and a row has the same bits however the sequence came to it."""
    [whole] = run.step((0, 0, 70), snapshot_at=32)
    run.assert_right(whole)

    run.standing[2] = 32, SNAPSHOT
    first, restored = run.step((1, 0, 2), (2, 32, 33))
    second, later = run.step((1, 2, 15), (2, 33, 70))
    assert torch.cat([first, second]).equal(whole[:15]), "in chunks, beside another"
    assert torch.cat([restored, later]).equal(whole[32:]), "from a snapshot"

    start = 15
    for right in (8, 1, 7, 1, 3):
        [drafted] = run.step((1, start, start + 8), right=right)
        assert drafted[:right].equal(whole[start : start + right]), "after a rejected draft"
        start += right
    assert run.step((1, start, 70))[0].equal(whole[start:])


def check_sigmoid_gate(ops, dtype, device="cpu"):
    generator = torch.Generator().manual_seed(0)
    x, gates = (4 * torch.randn(2, 5, 1096, generator=generator)).to(device, dtype)
    gates[0, :2] = torch.tensor([-200.0, 200.0])
    for found, own in (
        (ops.sigmoid_gate(x, gates), gates),
        (ops.sigmoid_gate(x, gates[:, :64].contiguous(), per_row=True), gates[:, :1]),
    ):
        torch.testing.assert_close(found, (x.float() * own.float().sigmoid()).to(dtype))
