"""The parts of a layer. Each reads a norm of the residual stream, and adds its result to it."""

from collections.abc import Sequence

from torch import Tensor

from pelton_engine.model.rope import TurnTables
from pelton_engine.model.spec import Mixture, ModelSpec
from pelton_engine.model.step import StepInputs
from pelton_engine.model.weights import Loader
from pelton_kernels.types import Heads, Residual
from pelton_kernels.weights import Weight


def stream_eps(spec: ModelSpec) -> float:
    """The stream is kept divided by the residual scale, so that no part has to apply it.

    A norm cannot tell, except by its epsilon.
    """
    return spec.norm_eps / spec.residual_scale**2


class AttentionPart:
    def __init__(self, load: Loader, index: int, turns: TurnTables) -> None:
        spec = load.source.spec
        attention = spec.layers[index].mixer
        keys = ("query_norm", "key_norm") if attention.head_norms else ()
        self._ops = load.ops
        self._index = index
        self._is_last = index == len(spec.layers) - 1
        self._norm = load.norm(f"{index}.mixer_norm", stream_eps(spec))
        self._qkv = load.matrix(f"{index}.qkv")
        self._heads = Heads(
            turns.of_queries(attention),
            turns.of_keys(attention),
            load.bias(f"{index}.qkv"),
            *(load.norm(f"{index}.{key}", spec.norm_eps) for key in keys),
        )
        self._output = load.biased_matrix(f"{index}.output")
        self.matrices: Sequence[Weight] = (self._qkv, self._output)

    def __call__(self, stream: Residual, step: StepInputs) -> None:
        ops, kv, batch = self._ops, step.kv[self._index], step.batch
        q = ops.project_qkv(stream, self._norm, self._qkv, self._heads, kv, batch)
        if self._is_last and step.wanted:  # its KV is all that any other row is computed for
            indices, batch, _ = step.wanted
            stream.keep(indices)
            q = q.index_select(0, indices)
        ops.project_into(stream, ops.attention(q, kv, batch), self._output)


class GatedPart:
    def __init__(self, load: Loader, index: int) -> None:
        self._ops = load.ops
        self._norm = load.norm(f"{index}.feed_forward_norm", stream_eps(load.source.spec))
        self._gate_up = load.biased_matrix(f"{index}.gate_up")
        self._down = load.biased_matrix(f"{index}.down")
        self.matrices: Sequence[Weight] = (self._gate_up, self._down)

    def __call__(self, stream: Residual, step: StepInputs) -> None:
        gated = self._ops.project_gated(stream, self._norm, self._gate_up)
        self._ops.project_into(stream, gated, self._down)

    def result(self, stream: Residual) -> Tensor:
        """What it would add."""
        gated = self._ops.project_gated(stream, self._norm, self._gate_up)
        return self._ops.linear(gated, self._down)


class MixturePart:
    def __init__(self, load: Loader, index: int, mixture: Mixture) -> None:
        spec = load.source.spec
        self._ops = load.ops
        self._is_last = index == len(spec.layers) - 1
        self._norm = load.norm(f"{index}.feed_forward_norm", stream_eps(spec))
        self._experts = load.experts(index, mixture)
        self._shared = GatedPart(load, index) if mixture.shared else None
        shared = self._shared.matrices if self._shared else ()
        self.matrices: Sequence[Weight] = (self._experts.router, *shared)

    def __call__(self, stream: Residual, step: StepInputs) -> None:
        batch = step.last_batch if self._is_last else step.batch
        shared = self._shared.result(stream) if self._shared else None
        self._ops.project_experts(stream, self._norm, self._experts, batch, shared)


def load_feed_forward(load: Loader, index: int) -> GatedPart | MixturePart:
    part = load.source.spec.layers[index].feed_forward
    return MixturePart(load, index, part) if isinstance(part, Mixture) else GatedPart(load, index)
