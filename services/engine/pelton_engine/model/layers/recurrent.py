"""Recurrent mixers, in two parts: every row updates the state, but not all need its result."""

from collections.abc import Iterator

import torch
from torch import Tensor

from pelton_engine.model.layers.linear import Linear
from pelton_engine.model.layers.stream import Part, Stream
from pelton_engine.model.spec import GatedDeltaNet, Mamba2, Recurrent
from pelton_engine.model.step import STATES, StepInputs
from pelton_engine.model.weights import ModelWeights
from pelton_kernels.deltanet import DeltaRule, DeltaSizes
from pelton_kernels.mamba import MambaRule, MambaSizes
from pelton_kernels.types import Norm


class DeltaNetPart(Part):
    needs_every_row = True

    def __init__(self, weights: ModelWeights, index: int, part: GatedDeltaNet) -> None:
        self._ops, self._index = weights.ops, index
        self._norm = weights.norm(f"{index}.mixer_norm", weights.spec.stream_eps)
        self._inputs = weights.linear(f"{index}.deltanet")
        self._rates = weights.small_linear(f"{index}.rates")
        self._rule = DeltaRule(
            _delta_sizes(part),
            weights.floats(f"{index}.filters"),
            weights.floats(f"{index}.decay_logs"),
            weights.floats(f"{index}.step_bias"),
            Norm(weights.floats(f"{index}.deltanet_norm"), weights.spec.norm_eps),
        )

    def __call__(self, stream: Stream, step: StepInputs) -> None:
        x, batch = stream.normed(self._norm), stream.batch
        inputs, rates = self._inputs(x, batch), self._rates(x, batch)
        states, work = step.kv[self._index], stream.groups[STATES]
        stream.mixed = self._ops.gated_delta_rule(inputs, rates, self._rule, states, work)


class MambaPart(Part):
    needs_every_row = True

    def __init__(self, weights: ModelWeights, index: int, part: Mamba2) -> None:
        self._ops, self._ranks, self._index = weights.ops, weights.ranks, index
        self._group_ranks = part.group_ranks
        self._norm = weights.norm(f"{index}.mixer_norm", weights.spec.stream_eps)
        self._inputs = weights.linear(f"{index}.mamba")
        self._group_norm = Norm(weights.floats(f"{index}.mamba_norm"), weights.spec.norm_eps)
        self._rule = MambaRule(
            _mamba_sizes(part),
            weights.floats(f"{index}.filters"),
            weights.floats(f"{index}.filters_bias") if part.filter_bias else None,
            weights.floats(f"{index}.decay_logs"),
            weights.floats(f"{index}.step_bias"),
            weights.floats(f"{index}.skips"),
            self._group_norm if part.group_ranks == 1 else None,
        )

    def __call__(self, stream: Stream, step: StepInputs) -> None:
        inputs = self._inputs.of_norm(stream, self._norm)
        mixed = self._ops.mamba2(inputs, self._rule, step.kv[self._index], stream.groups[STATES])
        stream.mixed = mixed if self._rule.norm else self._normed_across_ranks(mixed)

    def _normed_across_ranks(self, own: Tensor) -> Tensor:
        """Each rank that has a part of a group norms all of it, and keeps its own part."""
        count, place = self._group_ranks, self._ranks.rank % self._group_ranks
        first = self._ranks.rank - place
        group = torch.cat(self._ranks.all_gather(own)[first : first + count], 1)
        normed = self._ops.add_rms_norm(group, None, self._group_norm)
        return normed.chunk(count, 1)[place].contiguous()


class OutputPart(Part):
    def __init__(self, output: Linear) -> None:
        self._output = output

    def __call__(self, stream: Stream, step: StepInputs) -> None:
        self._output.add_to(stream, stream.take_mixed())


def recurrent_parts(weights: ModelWeights, index: int, part: Recurrent) -> Iterator[Part]:
    if isinstance(part, Mamba2):
        yield MambaPart(weights, index, part)
    else:
        yield DeltaNetPart(weights, index, part)
    yield OutputPart(weights.linear(f"{index}.output"))


def recurrent_sizes(part: Recurrent) -> DeltaSizes | MambaSizes:
    return _mamba_sizes(part) if isinstance(part, Mamba2) else _delta_sizes(part)


def _delta_sizes(part: GatedDeltaNet) -> DeltaSizes:
    return DeltaSizes(part.key_heads, part.value_heads, part.key_size, part.value_size, part.taps)


def _mamba_sizes(part: Mamba2) -> MambaSizes:
    return MambaSizes(part.heads, part.head_size, part.groups, part.state_size, part.taps)
