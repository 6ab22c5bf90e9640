"""Lays out the inputs of a drafter's passes. Its KV is more layers of the target's full pages."""

from collections.abc import Hashable, Mapping
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from pelton_engine.core.plan import StepPlan
from pelton_engine.model.layers.attention import attention_kind
from pelton_engine.model.spec import ModelSpec
from pelton_engine.model.step import FULL, ROPE, WINDOWS, StepInputs
from pelton_engine.runtime.cache.kv_cache import KvCache
from pelton_engine.runtime.cache.paged_store import PagedStore
from pelton_engine.runtime.cache.store import Rows
from pelton_engine.runtime.cache.window_store import WindowStore
from pelton_engine.runtime.pending import PendingTokens
from pelton_engine.runtime.speculative.inputs import MovingInputs, settle
from pelton_kernels.ops import Ops
from pelton_kernels.types import (
    SAMPLING_ROW,
    SAMPLING_WORDS,
    AttentionPlan,
    DraftRows,
    Ints,
    count_up,
)

_POSITION_WORD = SAMPLING_ROW.fields["position"][1] // 4 if SAMPLING_ROW.fields else 0


class Proposing(NamedTuple):
    """For each sequence that gets drafts, as if its span's own drafts were all accepted."""

    slots: Ints
    starts: Ints  # of its span
    ends: Ints  # the position of the span's last row
    drafts: Ints  # in the span
    last_rows: Ints  # among the step's rows
    last_logits: Ints  # among those that have logits
    last_samples: Ints  # among those that are sampled

    @property
    def indices(self) -> Ints:
        return np.arange(len(self.slots), dtype=np.int32)

    @staticmethod
    def of(plan: StepPlan, rows: Rows, sampled: Ints) -> "Proposing":
        spans = np.array(plan.proposals.spans, np.int32)
        slots, starts, lengths = (each[spans] for each in rows.spans)
        last_rows = rows.spans.lengths.cumsum(dtype=np.int32)[spans] - 1
        drafted = {span.slot for span in plan.drafted}
        drafts = (lengths - 1) * np.array([slot in drafted for slot in slots.tolist()], np.int32)
        last_samples = sampled.searchsorted(last_rows).astype(np.int32)
        logit_rows = np.array([span.logit_rows for span in plan.spans], np.int32)
        lasts = (last_rows, logit_rows.cumsum(dtype=np.int32)[spans] - 1, last_samples)
        return Proposing(slots, starts, starts + lengths - 1, drafts, *lasts)


class Passes:
    """What every step's passes share."""

    def __init__(self, model: ModelSpec, first_layer: int | None, cache: KvCache, ops: Ops) -> None:
        """Of the cache's layers, the drafter's own begin at `first_layer`. None: it has none."""
        self.store = cache.full
        self.stores: dict[str, PagedStore] = {FULL: cache.full, WINDOWS: cache.full}
        if first_layer is None:
            self.stores |= {
                each.name: each for each in cache.groups if isinstance(each, WindowStore)
            }
        self._cache, self._first_layer = cache, first_layer
        kinds = {WINDOWS if each.window else FULL: each for each in model.attentions.values()}
        self.planners = {group: ops.planner(attention_kind(each)) for group, each in kinds.items()}

    @property
    def kv(self) -> list[Any]:
        return self._cache.layers[self._first_layer :]


class Pass(NamedTuple):
    """Sections of a step's words."""

    tokens: slice
    positions: slice
    slots: slice
    cache_rows: slice
    looks_up: bool  # whether `cache_rows` only says which words hold them
    plans: Mapping[str, tuple[slice, AttentionPlan]]


class StepLayout:
    """Passes are laid out on the host, uploaded together, and then bound to the device's words."""

    words: Tensor

    def __init__(
        self, passes: Passes, rows: Rows, proposing: Proposing, pending: PendingTokens
    ) -> None:
        self.rows, self.proposing = rows, proposing
        last_samples = pending.sampled_at + proposing.last_samples
        self.inputs = MovingInputs(rows, proposing.last_rows, last_samples, proposing.drafts)
        self._passes, self._pending = passes, pending
        self._launches: list[Hashable] = []

    @property
    def shape(self) -> Hashable:
        """Layouts of one shape differ only in their words."""
        return self.inputs.sizes, *self._launches

    def every_row(self, tokens: Ints, attends: bool) -> Pass:
        """The step's own rows, with other tokens."""
        rows, store, add = self.rows, self._passes.store, self.inputs.add
        plans = {}
        for group, planner in self._passes.planners.items() if attends else ():
            plan = planner.plan_attention(rows.spans, store.prefixes)
            [section] = self._add_plans(plan, plan.words[None])
            plans[group] = section, plan
        cache_rows = add(store.cache_rows(rows.slots, rows.positions))
        return Pass(add(tokens), add(rows.positions), add(rows.slots), cache_rows, False, plans)

    def earlier_rows(self, places: Ints) -> Pass:
        """Only for writing their KV. `places` are their positions, slots and cache rows."""
        positions, slots, cache_rows = map(self.inputs.add, places)
        return Pass(slots, positions, slots, cache_rows, False, {})

    def drafts(
        self, tokens: Ints, sequences: Ints, positions: Ints, last_keys: Mapping[str, Ints]
    ) -> list[Pass]:
        """A pass for each line of `tokens`, of rows that move with their sequences.

        The last pass is at `positions`, and each earlier one a position before the next. In some
        groups, rows see other keys than those up to their own positions.
        """
        inputs, count = self.inputs, len(tokens)
        slots, settled = self.proposing.slots[sequences], self.proposing.starts[sequences]
        earlier = np.arange(count - 1, -1, -1, dtype=np.int32)[:, None]
        plans: list[dict[str, tuple[slice, AttentionPlan]]] = [{} for _ in range(count)]
        for group, planner in self._passes.planners.items():
            rows = DraftRows(slots, last_keys.get(group, positions), settled)
            plan, indices, of_rows, floors = planner.plan_drafts(rows, self._passes.store.prefixes)
            words = np.tile(plan.words, (count, 1))
            words[:, indices] = np.maximum(words[:, indices] - earlier, floors)
            for own, section in zip(plans, self._add_plans(plan, words), strict=True):
                own[group] = section, plan
                inputs.move(section.start + indices, sequences[of_rows], floors)
        # The places in the pool that a row could have, up to that of the last pass.
        outcomes = self.proposing.drafts[sequences] + count
        possible = count_up(positions + 1 - outcomes, outcomes)
        possible = self._passes.store.cache_rows(slots.repeat(outcomes), possible)
        [table] = inputs.add_lines(possible[None])
        owners = np.tile(sequences, count)
        cache_rows = inputs.add_moving(table.start + outcomes.cumsum() - 1 - earlier, owners)
        sections = (inputs.add(tokens), inputs.add_moving(positions - earlier, owners), cache_rows)
        of_slots = inputs.add(slots)
        lines = zip(*(_lines(section, count) for section in sections), plans, strict=True)
        return [Pass(own, at, of_slots, places, True, plan) for own, at, places, plan in lines]

    def settings(self, settings: Ints) -> slice:
        """Of each sequence's first draft, then of each one's second, and so on."""
        section, rows = self.inputs.add(settings), np.arange(len(settings), dtype=np.int32)
        sequences = rows % len(self.proposing.slots)
        self.inputs.move(section.start + rows * SAMPLING_WORDS + _POSITION_WORD, sequences)
        return section

    def settle(self, arrays: list[Tensor]) -> None:
        self.words = settle(arrays, self._pending.all)

    def bind(self, laid_out: Pass) -> StepInputs:
        words, stores = self.words, self._passes.stores
        positions, slots = words[laid_out.positions], words[laid_out.slots]
        cache_rows = words[laid_out.cache_rows]
        if laid_out.looks_up:
            cache_rows = words.index_select(0, cache_rows)
        groups: dict[str, object] = {ROPE: positions}  # a drafter has no table for short texts
        for group in (FULL, *self._passes.planners):
            work, plan = laid_out.plans.get(group, (laid_out.slots, AttentionPlan()))
            groups[group] = stores[group].batch(positions, slots, cache_rows, words[work], plan)
        return StepInputs(words[laid_out.tokens], self._pending.all, groups, self._passes.kv)

    def bind_settings(self, section: slice) -> Tensor:
        return self.words[section].view(-1, SAMPLING_WORDS)

    def _add_plans(self, plan: AttentionPlan, lines: Ints) -> list[slice]:
        self._launches.append((plan.kernels, plan.waves))
        return self.inputs.add_lines(lines)


def _lines(section: slice, count: int) -> list[slice]:
    size = (section.stop - section.start) // count
    return [slice(first, first + size) for first in range(section.start, section.stop, size)]
