"""Gives each row its line of a cos/sin cache that has more lines, for short texts or images."""

from collections.abc import Mapping

import numpy as np
from torch import Tensor

from pelton_engine.core.plan import StepPlan
from pelton_engine.model.spec import ModelSpec
from pelton_engine.model.step import ROPE
from pelton_engine.runtime.cache.store import Limits, Rows
from pelton_kernels.ops import Ops
from pelton_kernels.types import AttentionPlan, Ints


def short_rope_tokens(spec: ModelSpec, limits: Limits) -> int:
    ropes = (attention.rope for attention in spec.attentions.values())
    return max((rope.short_tokens(limits.context) for rope in ropes if rope), default=0)


class RopeStore:
    name = ROPE

    def __init__(self, limits: Limits) -> None:
        self._short_start = limits.context
        self._starts = np.zeros(limits.slots, np.int32)

    def allocate(self, units: int, ops: Ops) -> Mapping[int, Tensor]:
        return {}

    def begin(self, plan: StepPlan, rows: Rows) -> None:
        for admission in plan.admissions:
            self._starts[admission.slot] = self._short_start if admission.request.short_rope else 0

    def plan(self, rows: Rows) -> AttentionPlan:
        return AttentionPlan()

    def idle_plan(self, size: int, kernels: int) -> AttentionPlan:
        return AttentionPlan()

    def words(self, rows: Rows, plan: AttentionPlan, size: int, selected: bool) -> Ints:
        lines = np.zeros(size, np.int32)
        own = rows.positions if rows.rope_lines is None else rows.rope_lines
        lines[: len(rows.slots)] = self._starts[rows.slots] + own
        return lines

    def bind(self, words: Tensor, positions: Tensor, slots: Tensor, plan: AttentionPlan) -> Tensor:
        return words
