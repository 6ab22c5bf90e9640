"""The one encoder: layers of attention and an MLP, over items that are packed without padding.

It keeps no KV. A row attends only to its own item, so an item's bits do not depend on its batch.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from pelton_engine.model.encoder.layers import ClippedProjection, Projection, load_norm
from pelton_engine.model.encoder.spec import EncoderSpec, Norms
from pelton_engine.model.layers.mlp import activation_of
from pelton_engine.model.layers.stream import PostNorm, Stream
from pelton_engine.model.spec import Gelu, Swish
from pelton_engine.model.weights import ModelWeights
from pelton_kernels.encoder import HeadNorms, LayerNorm
from pelton_kernels.transfer import upload
from pelton_kernels.types import Activation, Ints, Norm, Pointwise


class Encoder:
    def __init__(self, weights: ModelWeights, spec: EncoderSpec, prefix: str) -> None:
        """It is not split among ranks, so `weights` must be whole."""
        self._ops, self._device, self._spec = weights.ops, weights.loader.device, spec
        self._layers = [_Layer(weights, spec, f"{prefix}.{index}") for index in range(spec.layers)]

    def plan(self, lengths: Ints) -> Tensor:
        return upload([self.plan_on_host(lengths)], self._device)[0]

    def plan_on_host(self, lengths: Ints) -> Ints:
        return self._ops.plan_items(lengths, self._spec.heads, self._spec.head_size)

    def __call__(
        self,
        x: Tensor,
        items: Tensor | Sequence[Tensor],
        cos_sin: Tensor | None = None,
        layers: range | None = None,
        kept_rows: Tensor | None = None,
    ) -> Tensor:
        """The residual stream after these layers. x may be overwritten.

        `items` is one plan, or a plan for each of the spec's layers. If there are `kept_rows`, only
        they go on after the last attention.
        """
        stream, layers = Stream(self._ops, x, {}), layers or range(len(self._layers))
        for index in layers:
            layer = self._layers[index]
            mixed = layer.attend(
                stream, items if isinstance(items, Tensor) else items[index], cos_sin
            )
            if kept_rows is not None and index == layers[-1]:
                stream = Stream(self._ops, self._ops.take_rows(stream.values, kept_rows), {})
                mixed = self._ops.take_rows(mixed, kept_rows)
            layer.finish(stream, mixed)
        return stream.settled()

    def is_repeatable(self, most_rows: int) -> bool:
        return self._ops.is_repeatable(self._layers[0].matrices, most_rows)


class _Residual:
    """How attention or the MLP reads the stream, and adds its result to it."""

    def __init__(self, weights: ModelWeights, spec: EncoderSpec, key: str) -> None:
        self._norm = load_norm(weights, f"{key}_norm", spec.norm_eps, spec.rms_norms)
        self._norms_sum = spec.norms is Norms.AFTER
        self._post_norm = None
        if spec.norms is Norms.AROUND:
            self._post_norm = PostNorm(Norm(weights.vector(f"{key}_post_norm"), spec.norm_eps))

    def read(self, stream: Stream) -> Tensor:
        return stream.values if self._norms_sum else self._normed(stream)

    def add(self, stream: Stream, result: Tensor) -> None:
        stream.add(result, self._post_norm)
        if self._norms_sum:
            stream.values = self._normed(stream)

    def _normed(self, stream: Stream) -> Tensor:
        if not isinstance(self._norm, LayerNorm):
            return stream.normed(self._norm)
        pending, stream.pending = stream.pending, None
        return stream.ops.add_layer_norm(stream.values, pending, self._norm, not self._norms_sum)


class _Layer:
    def __init__(self, weights: ModelWeights, spec: EncoderSpec, key: str) -> None:
        self._ops, self._shape = weights.ops, (-1, 3, spec.heads, spec.head_size)
        self._scale = spec.scale or spec.head_size**-0.5
        self._attention = _Residual(weights, spec, f"{key}.attention")
        self._mlp = _Residual(weights, spec, f"{key}.mlp")
        kind = ClippedProjection if spec.clips else Projection
        projections = [
            kind(
                weights, f"{key}.{name}", _activation(spec) if name == "up" else Pointwise.IDENTITY
            )
            for name in ("qkv", "output", "up", "down")
        ]
        self._qkv, self._output, self._up, self._down = projections
        self.matrices = [matrix for each in projections for matrix in each.matrices]
        self._head_norms = None
        if spec.head_norms:
            query, keys = weights.vector(f"{key}.query_norm"), weights.vector(f"{key}.key_norm")
            vectors = (query, keys, torch.ones_like(query))
            self._head_norms = HeadNorms(*(Norm(each, spec.norm_eps) for each in vectors))

    def attend(self, stream: Stream, items: Tensor, cos_sin: Tensor | None) -> Tensor:
        qkv = self._qkv(self._attention.read(stream)).view(self._shape)
        if cos_sin is not None:
            self._ops.rotate_heads(qkv, cos_sin, self._head_norms)
        return self._ops.encoder_attention(qkv, items, self._scale)

    def finish(self, stream: Stream, mixed: Tensor) -> None:
        self._attention.add(stream, self._output(mixed))
        self._mlp.add(stream, self._down(self._up(self._mlp.read(stream))))


def _activation(spec: EncoderSpec) -> Activation | Pointwise:
    if spec.is_gated:
        return activation_of(Swish() if spec.activation == "silu" else Gelu())
    return {"gelu": Pointwise.GELU, "gelu_tanh": Pointwise.GELU_TANH}[spec.activation]
