"""One rank's part of the model: its slices of the weights, and the ops that join the parts."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, cast

import torch
from torch import Tensor

from pelton_engine.model.checkpoint import Checkpoint
from pelton_engine.parallel.group import Group
from pelton_kernels.ops import Ops
from pelton_kernels.types import Batch, Norm, Residual

_WIDTH_MULTIPLE = 64  # what the GPU's matrix products take
_ROWS, _COLUMNS = 0, 1


class Shard(Checkpoint):
    """The checkpoint as a narrower model, with this rank's heads and part of the MLP.

    The config keeps the whole vocabulary, since the logits are gathered.
    """

    def __init__(self, folder: Path, rank: int, ranks: int) -> None:
        self._rank = rank
        self._cuts: dict[str, tuple[int, int]] = {}  # none yet: the checks read whole tensors
        super().__init__(folder)
        self.config = config = replace(
            self.config,
            query_heads=self.config.query_heads // ranks,
            kv_heads=self.config.kv_heads // ranks,
            mlp_size=_share(self.config.mlp_size, ranks),
        )
        queries, keys = config.query_heads * config.head_size, config.kv_heads * config.head_size
        tokens = _share(config.vocab_size, ranks)
        self._cuts = {
            "embed_tokens": (_ROWS, tokens),
            "q_proj": (_ROWS, queries),
            "k_proj": (_ROWS, keys),
            "v_proj": (_ROWS, keys),
            "o_proj": (_COLUMNS, queries),
            "gate_proj": (_ROWS, config.mlp_size),
            "up_proj": (_ROWS, config.mlp_size),
            "down_proj": (_COLUMNS, config.mlp_size),
            "lm_head": (_ROWS, tokens),
        }

    def read(self, name: str) -> Tensor:
        """A view of this rank's slice. Past the tensor's end, a copy that is filled with zeros."""
        whole, module = super().read(name), name.split(".")[-2]
        if module not in self._cuts:
            return whole
        dim, width = self._cuts[module]
        start = self._rank * width
        part = whole[start : start + width] if dim == _ROWS else whole[:, start : start + width]
        if missing := width - part.shape[dim]:
            return torch.nn.functional.pad(
                part, (0, 0, 0, missing) if dim == _ROWS else (0, missing)
            )
        return part


def shard_ops(ops: Ops, group: Group, vocab_size: int) -> Ops:
    return cast(Ops, _ShardedOps(ops, group, _share(vocab_size, group.size)))


class _ShardedOps:
    """The ops whose result needs every rank. All others are the device's own."""

    graph_sizes = prompt_graph_sizes = ()  # no collective is recorded

    def __init__(self, ops: Ops, group: Group, tokens: int) -> None:
        self._ops = ops
        self._group = group
        self._tokens = tokens  # of the vocabulary, on each rank

    def __getattr__(self, name: str) -> Any:
        return getattr(self._ops, name)

    def is_repeatable(self, weights: Sequence[Tensor]) -> bool:
        """The order in which an all-reduce adds depends on a row's place in its batch."""
        return False

    def begin_step(
        self, tokens: Tensor, last_tokens: Tensor, table: Tensor, batch: Batch
    ) -> Tensor:
        """The leader names the tokens, so no other rank has to sample as it does."""
        tokens = torch.where(tokens < 0, last_tokens[batch.slots], tokens).clamp(min=0)
        rows = self._group.copy_from_leader(tokens) - self._group.rank * self._tokens
        own_rows = rows.clamp(0, self._tokens - 1)
        embeddings = self._ops.begin_step(own_rows, last_tokens, table, batch)
        return self._group.add_up(embeddings.masked_fill_((rows != own_rows)[:, None], 0))

    def project_into(self, stream: Residual, x: Tensor, weight: Tensor) -> None:
        stream.pending = self._group.add_up(self._ops.linear(x, weight))

    def project_logits(self, stream: Residual, norm: Norm, weight: Tensor, out: Tensor) -> None:
        own = out.new_empty(len(out), self._tokens)
        self._ops.project_logits(stream, norm, weight, own)
        for rank, part in enumerate(self._group.gather(own)):
            columns = out[:, rank * self._tokens : (rank + 1) * self._tokens]
            columns.copy_(part[:, : columns.shape[1]])


def _share(width: int, ranks: int) -> int:
    return -(-width // (ranks * _WIDTH_MULTIPLE)) * _WIDTH_MULTIPLE
