"""The one decoder, written against the ops."""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from pelton_engine.model.weights import Weights
from pelton_kernels.ops import Ops
from pelton_kernels.types import Batch, Residual


class Wanted(NamedTuple):
    """The rows whose logits are needed, when that is not all of them."""

    rows: Tensor
    batch: Batch


class Decoder:
    def __init__(self, weights: Weights, ops: Ops) -> None:
        self._weights = weights
        self._ops = ops

    def forward(
        self,
        tokens: Tensor,
        last_tokens: Tensor,
        batch: Batch,
        kv: Sequence[Tensor],
        wanted: Wanted | None = None,
    ) -> Residual:
        """Write every row's KV, and return the final stream of the wanted rows."""
        ops, layers = self._ops, self._weights.layers
        stream = Residual(ops.begin_step(tokens, last_tokens, self._weights.embedding, batch))
        for layer, cache in zip(layers, kv, strict=True):
            q = ops.project_qkv(stream, layer.attention_norm, layer.qkv, layer.heads, cache, batch)
            if wanted is not None and layer is layers[-1]:
                # Past the last KV write, a row matters only for its own logits.
                q, stream, batch = q[wanted.rows], stream.take(wanted.rows), wanted.batch
                if not len(q):
                    break
            ops.project_into(stream, ops.attention(q, cache, batch), layer.output)
            ops.project_into(
                stream, ops.project_gated(stream, layer.mlp_norm, layer.gate_up), layer.down
            )
        return stream

    def logits(self, stream: Residual, out: Tensor) -> None:
        self._ops.project_logits(stream, self._weights.final_norm, self._weights.head, out)
