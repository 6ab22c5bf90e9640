"""The cache on the device: the full pages, and a store for each of the model's cache groups."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from pelton_engine.core.plan import StepPlan
from pelton_engine.model.spec import ModelSpec
from pelton_engine.runtime.cache.full_store import FullStore
from pelton_engine.runtime.cache.rope_store import RopeStore, short_rope_tokens
from pelton_engine.runtime.cache.state_store import StateStore
from pelton_engine.runtime.cache.store import GroupStore, Limits, Rows, Store
from pelton_engine.runtime.cache.tiers.units import Units
from pelton_engine.runtime.cache.window_store import WindowStore, windowed_layers
from pelton_kernels.ops import Ops
from pelton_kernels.types import AttentionPlan, Ints


class CacheSizes(NamedTuple):
    pages: int  # the full ones
    units: Mapping[GroupStore, int]


def open_groups(spec: ModelSpec, limits: Limits) -> list[GroupStore]:
    groups: list[GroupStore] = []
    if windowed_layers(spec):
        groups.append(WindowStore(spec, limits))
    if spec.recurrent_mixers:
        groups.append(StateStore(spec, limits))
    return groups


def unit_bytes(spec: ModelSpec, limits: Limits) -> list[int]:
    """Of each kind that the tiers hold."""
    return [FullStore(spec, limits).unit_bytes, *(s.unit_bytes for s in open_groups(spec, limits))]


class KvCache:
    """The methods for a step are those of `Store`, for every store."""

    def __init__(self, spec: ModelSpec, limits: Limits, ops: Ops) -> None:
        self.groups, self.full = open_groups(spec, limits), FullStore(spec, limits)
        self.no_sizes = CacheSizes(0, dict.fromkeys(self.groups, 0))
        self.device, self.scratch_slot = limits.device, limits.slots
        layers = 1 + max([len(spec.layers) - 1, *limits.draft_layers])
        self.layers: list[Any] = [None] * layers  # what each keeps
        self._ops = ops
        # The full pages come last, so that only as much of their long plan is copied as is used.
        self._ungrouped: list[Store] = (
            [RopeStore(limits)] if limits.shifts_rope or short_rope_tokens(spec, limits) else []
        )
        self._ungrouped.append(self.full)
        self._stores = [*self.groups, *self._ungrouped]

    def allocate(self, sizes: CacheSizes) -> None:
        self.layers[:] = [None] * len(self.layers)
        counts = [*sizes.units.values(), *(sizes.pages for _ in self._ungrouped)]
        for store, units in zip(self._stores, counts, strict=True):
            for index, kept in store.allocate(units, self._ops).items():
                self.layers[index] = kept

    def units_of(self, kind: int) -> Units:
        return self.groups[kind - 1].units if kind else self.full.units

    def begin(self, plan: StepPlan, rows: Rows) -> None:
        layouts = [*plan.groups, *(plan for _ in self._ungrouped)]
        for store, laid_out in zip(self._stores, layouts, strict=True):
            store.begin(laid_out, rows)

    def plan(self, rows: Rows) -> list[AttentionPlan]:
        return [store.plan(rows) for store in self._stores]

    def idle_plans(self, size: int, kernels: int) -> list[AttentionPlan]:
        return [store.idle_plan(size, kernels) for store in self._stores]

    def words(
        self, rows: Rows, plans: Sequence[AttentionPlan], size: int, selected: bool
    ) -> list[Ints]:
        planned = zip(self._stores, plans, strict=True)
        return [store.words(rows, plan, size, selected) for store, plan in planned]

    def bind(
        self,
        words: Sequence[Tensor],
        positions: Tensor,
        slots: Tensor,
        plans: Sequence[AttentionPlan],
    ) -> dict[str, Any]:
        return {
            store.name: store.bind(own, positions, slots, plan)
            for store, own, plan in zip(self._stores, words, plans, strict=True)
        }
