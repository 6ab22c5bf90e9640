"""The one decoder, written against the ops."""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from pelton_engine.model.weights import Layer, Weights
from pelton_kernels.ops import Ops
from pelton_kernels.types import Batch, Residual


class Unfinished(NamedTuple):
    """Rows just past the last layer's KV write, where each matters only for its own logits."""

    stream: Residual
    q: Tensor

    def take(self, rows: Tensor | slice) -> "Unfinished":
        return Unfinished(self.stream.take(rows), self.q[rows])


class Decoder:
    def __init__(self, weights: Weights, ops: Ops) -> None:
        self._weights = weights
        self._ops = ops

    def write_kv(
        self, tokens: Tensor, last_tokens: Tensor, batch: Batch, kv: Sequence[Tensor]
    ) -> Unfinished:
        ops, layers = self._ops, self._weights.layers
        stream = Residual(ops.begin_step(tokens, last_tokens, self._weights.embedding, batch))
        for layer, cache in zip(layers, kv, strict=True):
            q = ops.project_qkv(stream, layer.attention_norm, layer.qkv, layer.heads, cache, batch)
            if layer is not layers[-1]:
                self._finish_layer(layer, stream, q, cache, batch)
        return Unfinished(stream, q)

    def finish(self, rows: Unfinished, batch: Batch, kv: Sequence[Tensor]) -> Residual:
        self._finish_layer(self._weights.layers[-1], *rows, kv[-1], batch)
        return rows.stream

    def logits(self, stream: Residual, out: Tensor) -> None:
        self._ops.project_logits(stream, self._weights.final_norm, self._weights.head, out)

    def _finish_layer(
        self, layer: Layer, stream: Residual, q: Tensor, cache: Tensor, batch: Batch
    ) -> None:
        ops = self._ops
        ops.project_into(stream, ops.attention(q, cache, batch), layer.output)
        gated = ops.project_gated(stream, layer.mlp_norm, layer.gate_up)
        ops.project_into(stream, gated, layer.down)
