"""Every op, in plain torch. A device's subclass overrides them with kernels, tested against these.

An op computes in float32 and rounds once, to the dtype of its inputs. A kernel's result for a row
depends on that row alone, never on its batch.
"""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from pelton_kernels import fp8, reference_sampling
from pelton_kernels.types import (
    PAGE_TOKENS,
    Batch,
    Heads,
    Ints,
    LogProbabilities,
    MaskBoard,
    Norm,
    Residual,
    Spans,
)


class Ops:
    # Row counts worth recording, in ascending order: of steps that sample every row, and of others.
    graph_sizes: Sequence[int] = ()
    prompt_graph_sizes: Sequence[int] = ()

    def pack(self, weight: Tensor) -> Tensor:
        """Lay out a [outputs, inputs] matrix for `linear` and `begin_step`."""
        return weight

    def is_repeatable(self, weights: Sequence[Tensor]) -> bool:
        """Whether, with these packed matrices, a row has the same bits in any batch."""
        return False

    def record(self, step: Callable[[], None]) -> Callable[[], None]:
        """Return a quicker way to run `step` again, on the same tensors."""
        return step

    def share(self, memory: Tensor) -> Tensor:
        """Let the device read this host memory, for as long as the result lives."""
        return memory

    def plan_attention(self, spans: Spans) -> tuple[Ints, ...]:
        """Divide a step's attention into work, on the host, for `Batch.attention_work`."""
        return ()

    def blank_attention_work(self, rows: int) -> tuple[Ints, ...]:
        """No work, in arrays with room for any that `plan_attention` makes of this many rows."""
        return ()

    def plan_recorded_attention(self, spans: Spans | None) -> tuple[Ints, ...] | None:
        """`plan_attention` for a recorded decode step, or None if these spans cannot be one.

        Only the last array may vary in length. Without spans: no work, at the greatest length.
        """
        return ()

    def begin_step(
        self, tokens: Tensor, last_tokens: Tensor, table: Tensor, batch: Batch
    ) -> Tensor:
        """Enter each row's page in its block table, and return its token's embedding.

        A negative token stands for `last_tokens[slot]`; if that is negative too, for token 0.
        """
        pages = batch.cache_rows // PAGE_TOKENS
        batch.block_tables[batch.slots, batch.positions // PAGE_TOKENS] = pages
        return table[torch.where(tokens < 0, last_tokens[batch.slots], tokens).clamp(min=0)]

    def linear(self, x: Tensor, weight: Tensor, out: Tensor | None = None) -> Tensor:
        return torch.mm(x, weight.T, out=out)

    def add_rms_norm(self, stream: Residual, norm: Norm) -> Tensor:
        """Add what is pending to the stream, rounding the sum, and return its norm."""
        if stream.pending is not None:
            stream.values += stream.pending
            stream.pending = None
        return _rms_norm(stream.values.float(), norm).to(stream.values.dtype)

    def silu_mul(self, gate_up: Tensor) -> Tensor:
        """silu(gate) * up, for columns that alternate gate, up."""
        gate, up = gate_up[:, 0::2].float(), gate_up[:, 1::2].float()
        return (torch.nn.functional.silu(gate) * up).to(gate_up.dtype)

    def rope_and_cache(self, qkv: Tensor, heads: Heads, kv: Tensor, batch: Batch) -> Tensor:
        """Apply bias, head norms and RoPE; store k and v; return q as [rows, heads, head size].

        `kv` is one layer's pool, [pages, KV heads, 2, PAGE_TOKENS, head size]. An FP8 pool takes
        the rounded k and v and rounds them again, with a scale of 1.
        """
        _, kv_heads, _, _, head_size = kv.shape
        values = qkv.float() if heads.bias is None else qkv.float() + heads.bias
        values = values.view(len(qkv), -1, head_size)
        q, k, v = values.tensor_split([-2 * kv_heads, -kv_heads], dim=1)
        if heads.query_norm is not None and heads.key_norm is not None:
            q, k = _rms_norm(q, heads.query_norm), _rms_norm(k, heads.key_norm)
        turns = heads.turns[batch.positions]
        pages, offsets = batch.cache_rows // PAGE_TOKENS, batch.cache_rows % PAGE_TOKENS
        kept = torch.stack([_rotate(k, turns), v], dim=2).to(qkv.dtype)
        kv[pages, :, :, offsets] = fp8.to_fp8(kept) if kv.dtype == fp8.FP8 else kept
        return _rotate(q, turns).to(qkv.dtype)

    def attention(self, q: Tensor, kv: Tensor, batch: Batch) -> Tensor:
        """Each row attends to its sequence's keys up to its own position: [rows, heads * size]."""
        out = torch.empty_like(q)
        for slot in set(batch.slots.tolist()):
            rows = (batch.slots == slot).nonzero()[:, 0]
            positions = batch.positions[rows]
            length = int(positions.max()) + 1
            pages = batch.block_tables[slot, : -(-length // PAGE_TOKENS)]
            k, v = kv[pages].permute(2, 1, 0, 3, 4).flatten(2, 3)[:, :, :length].float()
            visible = torch.arange(length, device=q.device) <= positions[:, None]
            attended = torch.nn.functional.scaled_dot_product_attention(
                q[rows].transpose(0, 1).float(), k, v, attn_mask=visible, enable_gqa=True
            )
            out[rows] = attended.transpose(0, 1).to(q.dtype)
        return out.flatten(1)

    def fetch_masks(
        self, board: MaskBoard, wanted: Tensor, patience: float
    ) -> tuple[Tensor, Tensor]:
        """Each row's mask as it stands now, and whether it is late: its stamp is not yet there.

        `wanted` holds a row of the board and a stamp, for which a kernel may wait `patience` s.
        """
        table = wanted.cpu().numpy()  # in torch, so small a copy would wake its threads
        late = (board.stamps.numpy()[table[:, 0]] != table[:, 1:]).any(axis=1)
        masks = board.masks.numpy()[table[:, 0]]
        return torch.from_numpy(masks).to(wanted.device), torch.from_numpy(late).to(wanted.device)

    def sample(
        self,
        logits: Tensor,
        settings: Tensor,
        last_tokens: Tensor,
        out: Tensor,
        allowed: Tensor | None = None,
    ) -> None:
        """Choose a token per row, into `out` and `last_tokens[slot]`; -1 if the row is not finite.

        `logits` is bf16 or float32 and `settings` holds a `SAMPLING_ROW` per row. Token t may be
        chosen only if bit t % 32 of the int32 `allowed[row, t // 32]` is set.
        """
        reference_sampling.sample(logits, settings, last_tokens, out, allowed)

    def log_probabilities(self, logits: Tensor, chosen: Tensor, count: int) -> LogProbabilities:
        """Of each row's chosen token (a negative one counts as 0) and its `count` likeliest."""
        values = logits.float().log_softmax(1)
        ranked = logits if count else logits[:, :0]
        top = ranked.argsort(dim=1, descending=True, stable=True)[:, :count]
        picked = values.gather(1, chosen.clamp(min=0).long()[:, None])[:, 0]
        return LogProbabilities(picked, top.int(), values.gather(1, top))

    # The decoder calls these four. A fused kernel has the bits of the ops that it replaces.

    def project_qkv(
        self, stream: Residual, norm: Norm, weight: Tensor, heads: Heads, kv: Tensor, batch: Batch
    ) -> Tensor:
        qkv = self.linear(self.add_rms_norm(stream, norm), weight)
        return self.rope_and_cache(qkv, heads, kv, batch)

    def project_gated(self, stream: Residual, norm: Norm, weight: Tensor) -> Tensor:
        return self.silu_mul(self.linear(self.add_rms_norm(stream, norm), weight))

    def project_into(self, stream: Residual, x: Tensor, weight: Tensor) -> None:
        stream.pending = self.linear(x, weight)

    def project_logits(self, stream: Residual, norm: Norm, weight: Tensor, out: Tensor) -> None:
        self.linear(self.add_rms_norm(stream, norm), weight, out)


def _rms_norm(x: Tensor, norm: Norm) -> Tensor:
    return x * (x.square().mean(-1, keepdim=True) + norm.eps).rsqrt() * norm.weight


def _rotate(x: Tensor, turns: Tensor) -> Tensor:
    a, b = x[..., 0::2], x[..., 1::2]
    cos, sin = turns[:, None].unbind(-1)
    return torch.stack([a * cos - b * sin, b * cos + a * sin], dim=-1).flatten(-2)
