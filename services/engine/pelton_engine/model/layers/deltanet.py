"""The mixer of a recurrent layer. Like any part, it reads a norm of the stream and adds to it."""

from collections.abc import Sequence

from pelton_engine.model.layers.parts import stream_eps
from pelton_engine.model.loading.loader import Loader
from pelton_engine.model.spec import GatedDeltaNet
from pelton_engine.model.step import STATES, StepInputs
from pelton_kernels.deltanet import DeltaRule, DeltaSizes
from pelton_kernels.types import Norm, Residual
from pelton_kernels.weights import Weight


def delta_sizes(part: GatedDeltaNet) -> DeltaSizes:
    return DeltaSizes(part.key_heads, part.value_heads, part.key_size, part.value_size, part.taps)


class DeltaNetPart:
    def __init__(self, load: Loader, index: int) -> None:
        spec = load.source.spec
        self._ops = load.ops
        self._index = index
        self._narrows = index == spec.last_writer
        self._norm = load.norm(f"{index}.mixer_norm", stream_eps(spec))
        self._inputs = load.matrix(f"{index}.deltanet")
        self._rates = load.plain_matrix(f"{index}.rates")
        self._rule = DeltaRule(
            delta_sizes(spec.recurrent_mixers[index]),
            load.floats(f"{index}.filters"),
            load.floats(f"{index}.decay_logs"),
            load.floats(f"{index}.step_bias"),
            Norm(load.floats(f"{index}.deltanet_norm"), spec.norm_eps),
        )
        self._output = load.matrix(f"{index}.output")
        self.matrices: Sequence[Weight] = (self._inputs, self._rates, self._output)

    def __call__(self, stream: Residual, step: StepInputs) -> None:
        ops, x = self._ops, self._ops.add_rms_norm(stream, self._norm)
        inputs, rates = ops.linear(x, self._inputs), ops.linear(x, self._rates)
        mixed = ops.gated_delta_rule(
            inputs, rates, self._rule, step.kv[self._index], step.groups[STATES]
        )
        if self._narrows and step.wanted:  # the state is all that any other row is computed for
            ops.narrow(stream, step.wanted.indices, step.wanted.batch)
            mixed = mixed.index_select(0, step.wanted.indices)
        ops.residual_gemm(stream, mixed, self._output)
