"""Mixtures of experts. Each rank has the whole router, and a share of every expert's width."""

import torch

from pelton_engine.model.layers.mlp import MlpPart, mlp_activation
from pelton_engine.model.layers.stream import Part, Stream
from pelton_engine.model.spec import Mlp, Moe
from pelton_engine.model.step import StepInputs
from pelton_engine.model.weights import ModelWeights
from pelton_kernels.types import Experts


class MoePart(Part):
    def __init__(self, weights: ModelWeights, index: int, moe: Moe) -> None:
        self._ops, self._ranks = weights.ops, weights.ranks
        self._norm = weights.norm(f"{index}.feed_forward_norm", weights.spec.stream_eps)
        self._experts = _load_experts(weights, index, moe)
        self._shared = MlpPart(weights, index, moe.shared) if moe.shared else None
        self._gate = weights.small_linear(f"{index}.shared_gate") if moe.shared_gate else None

    def __call__(self, stream: Stream, step: StepInputs) -> None:
        ops, experts, batch = self._ops, self._experts, stream.batch
        shared = self._shared.result(stream) if self._shared else None
        if shared is not None and self._gate:
            gates = self._gate(stream.normed(self._norm), batch)
            shared = ops.sigmoid_gate(shared, gates, per_row=True)
        if self._ranks.size > 1:
            own = ops.moe(stream.normed(self._norm), experts, batch, shared)
            stream.add(self._ranks.all_reduce(own))
        else:
            x, norm = stream.operand(self._norm)
            stream.add(ops.residual_moe(x, norm, experts, batch, shared, stream.values))


class NormedMoePart(Part):
    """Experts and a shared MLP side by side, each between norms of its own."""

    def __init__(self, weights: ModelWeights, index: int, moe: Moe, shared: Mlp) -> None:
        spec = weights.spec
        self._ops, self._ranks = weights.ops, weights.ranks
        self._shared = MlpPart(weights, index, shared)
        self._shared_post_norm = weights.norm(f"{index}.shared_post_norm", spec.norm_eps)
        gain = spec.hidden_size**-0.5
        self._router_norm = weights.norm(f"{index}.router_norm", spec.stream_eps, gain)
        self._norm = weights.norm(f"{index}.experts_norm", spec.stream_eps)
        self._experts = _load_experts(weights, index, moe)
        self._post_norm = weights.norm(f"{index}.experts_post_norm", spec.norm_eps)

    def __call__(self, stream: Stream, step: StepInputs) -> None:
        ops, all_reduce = self._ops, self._ranks.all_reduce
        shared = all_reduce(self._shared.result(stream))
        routed, x = stream.normed(self._router_norm), stream.normed(self._norm)
        mixed = all_reduce(ops.moe(x, self._experts, stream.batch, routed=routed))
        shared = ops.add_rms_norm(shared, None, self._shared_post_norm)
        both = ops.add_rms_norm(shared, mixed, None, self._post_norm)
        stream.add(both, self._shared.post_norm)


class LatentMoePart(Part):
    """The experts work on a narrower projection. The router and the shared MLP read the stream."""

    def __init__(self, weights: ModelWeights, index: int, moe: Moe, shared: Mlp) -> None:
        self._ops, self._ranks = weights.ops, weights.ranks
        self._shared = MlpPart(weights, index, shared)
        self._in = weights.linear(f"{index}.latent_in")
        self._experts = _load_experts(weights, index, moe)
        self._out = weights.linear(f"{index}.latent_out")

    def __call__(self, stream: Stream, step: StepInputs) -> None:
        ops, batch, shared = self._ops, stream.batch, self._shared.result(stream)
        x = stream.normed(self._shared.norm)
        mixed = ops.moe(self._in(x, batch), self._experts, batch, routed=x)
        stream.add(self._ranks.all_reduce(ops.add_rms_norm(shared, self._out(mixed, batch), None)))


def moe_part(weights: ModelWeights, index: int, moe: Moe) -> Part:
    if moe.latent_size and moe.shared:
        return LatentMoePart(weights, index, moe, moe.shared)
    if moe.own_norms and moe.shared:
        return NormedMoePart(weights, index, moe, moe.shared)
    return MoePart(weights, index, moe)


def _load_experts(weights: ModelWeights, index: int, moe: Moe) -> Experts:
    gains = weights.floats(f"{index}.experts.gains") if moe.gains else None
    if moe.scale != 1:
        gains = torch.full((moe.count,), moe.scale, device=weights.loader.device)
    return Experts(
        weights.small_linear(f"{index}.router").weight,
        weights.matrix(f"{index}.experts.gate_up"),
        weights.matrix(f"{index}.experts.down"),
        moe.count,
        moe.chosen,
        moe.renormalizes,
        mlp_activation(moe.gating),
        gains,
        weights.floats(f"{index}.score_bias") if moe.sigmoid else None,
    )
