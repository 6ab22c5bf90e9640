"""The ops whose result needs every rank."""

from typing import Any, cast

import torch
from torch import Tensor

from pelton_engine.model.loading.parameters import VOCABULARY
from pelton_engine.model.loading.source import WeightSource
from pelton_engine.parallel.group import Group
from pelton_engine.parallel.shard import Shard
from pelton_engine.runtime.startup import Peers
from pelton_kernels.ops import Ops
from pelton_kernels.types import Batch, Experts, Norm, Residual
from pelton_kernels.weights import Weight


class Ranks(Peers):
    def __init__(self, group: Group) -> None:
        self._group = group

    def join(self, ops: Ops, vocab_size: int) -> Ops:
        tokens = VOCABULARY.share(vocab_size, self._group.size)
        return cast(Ops, _JoinedOps(ops, self._group, tokens))

    def share(self, whole: WeightSource) -> WeightSource:
        return Shard(whole, self._group.rank, self._group.size)

    def least(self, count: int) -> int:
        return self._group.least(count)


class _JoinedOps:
    """All other ops are the device's own."""

    step_shapes = ()  # no collective is recorded

    def __init__(self, ops: Ops, group: Group, tokens: int) -> None:
        self._ops = ops
        self._group = group
        self._tokens = tokens  # of the vocabulary, on each rank

    def __getattr__(self, name: str) -> Any:
        return getattr(self._ops, name)

    def begin_step(
        self, tokens: Tensor, last_tokens: Tensor, table: Weight, scale: float, batch: Batch
    ) -> Tensor:
        """The leader names the tokens, so no other rank has to sample as it does."""
        tokens = torch.where(tokens < 0, last_tokens[batch.slots], tokens).clamp(min=0)
        rows = self._group.copy_from_leader(tokens) - self._group.rank * self._tokens
        own_rows = rows.clamp(0, self._tokens - 1)
        embeddings = self._ops.begin_step(own_rows, last_tokens, table, scale, batch)
        return self._group.all_reduce(embeddings.masked_fill_((rows != own_rows)[:, None], 0))

    def all_reduce(self, x: Tensor) -> Tensor:
        return self._group.all_reduce(x)

    def residual_gemm(self, stream: Residual, x: Tensor, weight: Weight) -> None:
        stream.pending = self._group.all_reduce(self._ops.linear(x, weight))

    def residual_moe(
        self,
        stream: Residual,
        norm: Norm,
        experts: Experts,
        batch: Batch,
        extra: Tensor | None = None,
    ) -> None:
        """Every rank has the same stream and the whole router, so all choose the same experts."""
        x = self._ops.add_rms_norm(stream, norm)
        stream.pending = self._group.all_reduce(self._ops.moe(x, experts, batch, extra))

    def logits_gemm(self, stream: Residual, norm: Norm, weight: Weight, out: Tensor) -> None:
        own = out.new_empty(len(out), self._tokens)
        self._ops.logits_gemm(stream, norm, weight, own)
        for rank, part in enumerate(self._group.gather(own)):
            columns = out[:, rank * self._tokens : (rank + 1) * self._tokens]
            columns.copy_(part[:, : columns.shape[1]])
