"""The memory of recurrent layers: a pool of states, and each slot's recent positions."""

import math

import numpy as np
from torch import Tensor

from pelton_engine.core.cache.state import StatesSize, StateSteps
from pelton_engine.model.layers.recurrent import recurrent_sizes
from pelton_engine.model.spec import ModelSpec
from pelton_engine.model.step import STATES
from pelton_engine.runtime.cache.store import Limits, Rows, full_layers
from pelton_engine.runtime.cache.tiers.units import Units
from pelton_engine.runtime.memory import allocate, token_bytes
from pelton_kernels.ops import Ops
from pelton_kernels.recurrence import States, StateWork, work_words
from pelton_kernels.types import AttentionPlan, Ints, Spans

_SNAPSHOTS_A_SLOT = 2  # a request leaves one at the end of its prompt, and one after its reply
_FEWEST_STATES = 8  # however small --kv-cache-tokens is
_NO_SPANS = Spans(*np.zeros((3, 0), np.int32))
_NO_STEPS = StateSteps([], [], [])


class StateStore:
    """A unit is a state. They take half of the budget at most, and a third stay snapshots."""

    name = STATES

    def __init__(self, spec: ModelSpec, limits: Limits) -> None:
        self._limits = limits
        self._sizes = {i: recurrent_sizes(each) for i, each in spec.recurrent_mixers.items()}
        self._token_bytes = token_bytes(full_layers(spec, limits), limits.kv_dtype)
        self._steps = _NO_STEPS
        self.unit_bytes, self.units = self._bytes(1, 0), Units([])

    def units_within(self, budget: int) -> int:
        share, tokens = budget // 2, self._limits.cache_tokens
        if tokens is not None:
            least = min(share, self.bytes_for(_FEWEST_STATES))
            share = max(tokens * self._token_bytes, least)
        most = max((1 + _SNAPSHOTS_A_SLOT) * self._limits.slots, _FEWEST_STATES)
        return next((units for units in range(most, 2, -1) if self.bytes_for(units) <= share), 2)

    def bytes_for(self, units: int) -> int:
        return self._bytes(units, self.slots_for(units))

    def slots_for(self, units: int) -> int:
        return min(self._limits.slots, max(1, 2 * units // 3))

    def step_tokens_for(self, units: int) -> int:
        return self._limits.step_tokens

    def explain(self, units: int) -> str:
        slots, state = self.slots_for(units), self.unit_bytes
        can_grow = self._limits.device.type == "cpu" or self._limits.cache_tokens is not None
        is_capped = can_grow and slots < self._limits.slots
        capped = "; --kv-cache-tokens raises both" if is_capped else ""
        return (
            f"recurrent layers take {self.bytes_for(units) / 1e6:,.0f} MB beside the KV cache: "
            f"{slots} running requests at {self._bytes(1, 1) / 1e6:,.1f} MB, and {units - slots} "
            f"snapshots for the prefix cache at {state / 1e6:,.1f} MB, each as large as "
            f"{state // self._token_bytes:,} tokens of KV{capped}"
        )

    def size(self, units: int) -> StatesSize:
        return StatesSize(units)

    def allocate(self, units: int, ops: Ops) -> dict[int, States]:
        counts, limits = (max(1, units), self.slots_for(units)), self._limits
        layouts = {i: States.layout(each, *counts, limits.dtype) for i, each in self._sizes.items()}
        layers = {
            index: States(*(allocate(shape, dtype, limits.device) for shape, dtype in layout))
            for index, layout in layouts.items()
        }
        self.units = Units([t for each in layers.values() for t in (each.matrices, each.history)])
        return layers

    def begin(self, laid_out: StateSteps | None, rows: Rows) -> None:
        self._steps = laid_out or _NO_STEPS

    def plan(self, rows: Rows) -> AttentionPlan:
        return AttentionPlan()

    def idle_plan(self, size: int, kernels: int) -> AttentionPlan:
        return AttentionPlan()

    def words(self, rows: Rows, plan: AttentionPlan, size: int, selected: bool) -> Ints:
        if selected:  # every row passes through every recurrent layer
            return np.zeros(0, np.int32)
        if not len(rows.slots) or self._steps is _NO_STEPS:
            return work_words(_NO_SPANS, *_NO_STEPS, size, self._limits.slots)
        return work_words(rows.spans, *self._steps, size, self._limits.slots)

    def bind(
        self, words: Tensor, positions: Tensor, slots: Tensor, plan: AttentionPlan
    ) -> StateWork | None:
        return StateWork.of(words, len(slots), self._limits.slots) if len(words) else None

    def _bytes(self, states: int, slots: int) -> int:
        return sum(
            math.prod(shape) * dtype.itemsize
            for sizes in self._sizes.values()
            for shape, dtype in States.layout(sizes, states, slots, self._limits.dtype)
        )
