"""Attention, in two parts: every row writes its KV, but not every row needs its result."""

from dataclasses import replace

import torch
from torch import Tensor

from pelton_engine.model.layers.post_norm import load_post_norm
from pelton_engine.model.layers.rope import CosSinCache, query_gain
from pelton_engine.model.layers.stream import Part, Stream
from pelton_engine.model.spec import Attention
from pelton_engine.model.step import FULL, ROPE, WINDOWS, StepInputs
from pelton_engine.model.weights import ModelWeights
from pelton_kernels.types import AttentionKind, Heads, Norm


class QkvPart(Part):
    def __init__(
        self, weights: ModelWeights, index: int, attention: Attention, cos_sin: CosSinCache
    ) -> None:
        self.needs_every_row = attention.kv_of is None
        self.kv_index = index if attention.kv_of is None else attention.kv_of
        self.group = WINDOWS if attention.window else FULL
        self.norm = weights.norm(f"{index}.mixer_norm", weights.spec.stream_eps)
        self._qkv = weights.linear(f"{index}.qkv", with_bias=False)
        self._heads = _load_heads(weights, index, attention, cos_sin)
        self._takes_lines = cos_sin.spare_lines + cos_sin.short_rows(attention.rope) > 0

    def __call__(self, stream: Stream, step: StepInputs) -> None:
        stream.mixed = self.project(stream, self.norm, step)

    def project(self, stream: Stream, norm: Norm | None, step: StepInputs) -> Tensor:
        kv, batch = step.kv[self.kv_index], stream.groups[self.group]
        if self._takes_lines:  # this op uses positions for nothing else
            batch = replace(batch, positions=stream.groups[ROPE])
        return self._qkv.qkv(stream, norm, self._heads, kv, batch)


class AttentionPart(Part):
    def __init__(
        self, weights: ModelWeights, index: int, attention: Attention, qkv: QkvPart
    ) -> None:
        self._ops, self._qkv, self._window = weights.ops, qkv, attention.window
        self._sinks = weights.floats(f"{index}.sinks") if attention.sinks else None
        self._output = weights.linear(f"{index}.output")
        self._post_norm = load_post_norm(weights, index, "mixer")
        self._gate = weights.linear(f"{index}.output_gate") if attention.output_gate else None

    def __call__(self, stream: Stream, step: StepInputs) -> None:
        self._output.add_to(stream, self._attended(stream, step), self._post_norm)

    def result(self, stream: Stream, step: StepInputs) -> Tensor:
        """This rank's share of what it would add."""
        return self._output(self._attended(stream, step), stream.batch)

    def _attended(self, stream: Stream, step: StepInputs) -> Tensor:
        kv, batch = step.kv[self._qkv.kv_index], stream.groups[self._qkv.group]
        attended = self._ops.attention(stream.take_mixed(), kv, batch, self._window, self._sinks)
        if self._gate:
            gates = self._gate(stream.normed(self._qkv.norm), batch)
            attended = self._ops.sigmoid_gate(attended, gates)
        return attended


def attention_kind(attention: Attention) -> AttentionKind:
    heads = attention.query_heads, attention.kv_heads, attention.head_size
    return AttentionKind(*heads, attention.window)


def attention_parts(
    weights: ModelWeights, index: int, attention: Attention, cos_sin: CosSinCache
) -> tuple[Part, Part]:
    qkv = QkvPart(weights, index, attention, cos_sin)
    return qkv, AttentionPart(weights, index, attention, qkv)


def _load_heads(
    weights: ModelWeights, index: int, attention: Attention, cos_sin: CosSinCache
) -> Heads:
    eps, has_kv = weights.spec.norm_eps, attention.kv_of is None
    query_norm = key_norm = value_norm = None
    key_scale, value_scale = attention.kv_scales
    if attention.head_norms:
        query_norm = weights.norm(f"{index}.query_norm", eps, query_gain(attention) * key_scale)
        key_norm = weights.norm(f"{index}.key_norm", eps, 1 / key_scale) if has_kv else None
    if attention.value_norm:
        ones = torch.ones(attention.head_size, device=weights.loader.device)
        value_norm = Norm(ones, eps, 1 / value_scale)
    return Heads(
        cos_sin.of_queries(attention),
        cos_sin.of_keys(attention) if has_kv else None,
        weights.vector(f"{index}.qkv_bias") if attention.qkv_bias else None,
        query_norm,
        key_norm,
        value_norm,
    )
