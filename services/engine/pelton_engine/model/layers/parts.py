"""The parts of a layer. Each reads a norm of the residual stream, and adds its result to it."""

from collections.abc import Sequence
from typing import Protocol

import torch
from torch import Tensor

from pelton_engine.model.layers.post_norm import add_product, load_post_norm
from pelton_engine.model.layers.rope import CosSinCache, query_gain
from pelton_engine.model.loading.loader import Loader, activation_of
from pelton_engine.model.spec import Attention, Mlp, ModelSpec, Moe
from pelton_engine.model.step import WINDOWS, StepInputs, Wanted
from pelton_kernels.types import Batch, Heads, Norm, PostNorm, Residual
from pelton_kernels.weights import Weight


class Part(Protocol):
    matrices: Sequence[Weight]

    def __call__(self, stream: Residual, step: StepInputs) -> None: ...


def stream_eps(spec: ModelSpec) -> float:
    """The stream is kept divided by the residual scale, so that no part has to apply it.

    A norm cannot tell, except by its epsilon.
    """
    return spec.norm_eps / spec.residual_scale**2


class AttentionPart:
    def __init__(self, load: Loader, index: int, cos_sin: CosSinCache) -> None:
        spec = load.source.spec
        attention = spec.attentions[index]
        self._ops = load.ops
        self._kv_index = index if attention.kv_of is None else attention.kv_of
        self._narrows, self._is_narrowed = index == spec.last_writer, index > spec.last_writer
        self._norm = load.norm(f"{index}.mixer_norm", stream_eps(spec))
        self._qkv = load.matrix(f"{index}.qkv")
        self._heads = _load_heads(load, index, attention, cos_sin)
        self._window = attention.window
        self._sinks = load.floats(f"{index}.sinks") if attention.sinks else None
        self._output = load.biased_matrix(f"{index}.output")
        self._post_norm = load_post_norm(load, index, "mixer")
        self._gate = load.biased_matrix(f"{index}.output_gate") if attention.output_gate else None
        self.matrices: Sequence[Weight] = [m for m in (self._qkv, self._gate, self._output) if m]

    def __call__(self, stream: Residual, step: StepInputs) -> None:
        ops, kv = self._ops, step.kv[self._kv_index]
        batch = self._batch(step.wanted if self._is_narrowed and step.wanted else step)
        q = ops.qkv_gemm(stream, self._norm, self._qkv, self._heads, kv, batch)
        if self._narrows and step.wanted:  # its KV is all that any other row is computed for
            ops.narrow(stream, step.wanted.indices, step.wanted.batch)
            q, batch = q.index_select(0, step.wanted.indices), self._batch(step.wanted)
        attended = ops.attention(q, kv, batch, self._window, self._sinks)
        if self._gate:
            gates = ops.linear(ops.add_rms_norm(stream, self._norm), self._gate)
            attended = ops.sigmoid_gate(attended, gates)
        add_product(ops, stream, attended, self._output, self._post_norm)

    def _batch(self, rows: StepInputs | Wanted) -> Batch:
        batch: Batch = rows.groups[WINDOWS] if self._window else rows.batch
        return batch


def _load_heads(load: Loader, index: int, attention: Attention, cos_sin: CosSinCache) -> Heads:
    eps, normed, has_kv = load.source.spec.norm_eps, attention.head_norms, attention.kv_of is None
    return Heads(
        cos_sin.of_queries(attention),
        cos_sin.of_keys(attention) if has_kv else None,
        load.bias(f"{index}.qkv"),
        load.norm(f"{index}.query_norm", eps, query_gain(attention)) if normed else None,
        load.norm(f"{index}.key_norm", eps) if normed and has_kv else None,
        Norm(torch.ones(attention.head_size, device=load.device), eps)
        if attention.value_norm
        else None,
    )


class MlpPart:
    def __init__(self, load: Loader, index: int, gated: Mlp) -> None:
        self._ops = load.ops
        self._norm = load.norm(f"{index}.feed_forward_norm", stream_eps(load.source.spec))
        self._gate_up = load.biased_matrix(f"{index}.gate_up")
        self._activation = activation_of(gated.gating)
        self._down = load.biased_matrix(f"{index}.down")
        self.post_norm = load_post_norm(load, index, "feed_forward")
        self.matrices: Sequence[Weight] = (self._gate_up, self._down)

    def __call__(self, stream: Residual, step: StepInputs) -> None:
        add_product(self._ops, stream, self._gated(stream), self._down, self.post_norm)

    def result(self, stream: Residual) -> Tensor:
        """This rank's share of what it would add."""
        return self._ops.linear(self._gated(stream), self._down)

    def _gated(self, stream: Residual) -> Tensor:
        return self._ops.gated_gemm(stream, self._norm, self._gate_up, self._activation)


class MoePart:
    def __init__(self, load: Loader, index: int, moe: Moe) -> None:
        spec = load.source.spec
        self._ops = load.ops
        self._is_narrowed = index >= spec.last_writer
        self._norm = load.norm(f"{index}.feed_forward_norm", stream_eps(spec))
        self._experts = load.experts(index, moe)
        self._shared = MlpPart(load, index, moe.shared) if moe.shared else None
        self._gate = load.plain_matrix(f"{index}.shared_gate") if moe.shared_gate else None
        shared = [*self._shared.matrices, *filter(None, [self._gate])] if self._shared else []
        self.matrices: Sequence[Weight] = (self._experts.router, *shared)

    def __call__(self, stream: Residual, step: StepInputs) -> None:
        batch = step.last_batch if self._is_narrowed else step.batch
        shared = self._shared.result(stream) if self._shared else None
        if shared is not None and self._gate:
            gates = self._ops.linear(self._ops.add_rms_norm(stream, self._norm), self._gate)
            shared = self._ops.sigmoid_gate(shared, gates, per_row=True)
        self._ops.residual_moe(stream, self._norm, self._experts, batch, shared)


class NormedMoePart:
    """Experts and a shared part side by side, each between norms of its own."""

    def __init__(self, load: Loader, index: int, moe: Moe, shared: Mlp) -> None:
        spec = load.source.spec
        self._ops = load.ops
        self._is_narrowed = index >= spec.last_writer
        self._shared = MlpPart(load, index, shared)
        self._shared_post_norm = load.norm(f"{index}.shared_post_norm", spec.norm_eps)
        gain = spec.hidden_size**-0.5
        self._router_norm = load.norm(f"{index}.router_norm", stream_eps(spec), gain)
        self._norm = load.norm(f"{index}.experts_norm", stream_eps(spec))
        self._experts = load.experts(index, moe)
        self._experts_post_norm = PostNorm(load.norm(f"{index}.experts_post_norm", spec.norm_eps))
        self.matrices: Sequence[Weight] = (self._experts.router, *self._shared.matrices)

    def __call__(self, stream: Residual, step: StepInputs) -> None:
        ops, batch = self._ops, step.last_batch if self._is_narrowed else step.batch
        shared = Residual(ops.all_reduce(self._shared.result(stream)))
        routed, x = (ops.add_rms_norm(stream, norm) for norm in (self._router_norm, self._norm))
        mixed = ops.all_reduce(ops.moe(x, self._experts, batch, routed=routed))
        both = Residual(
            ops.add_rms_norm(shared, self._shared_post_norm), mixed, self._experts_post_norm
        )
        stream.pending, stream.post_norm = ops.settle(both), self._shared.post_norm


def load_feed_forward(load: Loader, index: int) -> Part:
    part = load.source.spec.layers[index].feed_forward
    if isinstance(part, Mlp):
        return MlpPart(load, index, part)
    if part.own_norms and part.shared:
        return NormedMoePart(load, index, part, part.shared)
    return MoePart(load, index, part)
