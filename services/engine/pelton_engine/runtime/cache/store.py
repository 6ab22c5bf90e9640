"""The device's side of a cache group: its memory, and what its layers are given in a step."""

from collections.abc import Mapping
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from pelton_engine.core.plan import GroupSize
from pelton_engine.model.spec import Attention, ModelSpec
from pelton_engine.runtime.cache.tiers.units import Units
from pelton_kernels.ops import Ops
from pelton_kernels.types import AttentionPlan, Ints, Spans


class Limits(NamedTuple):
    """What a store is sized for."""

    slots: int  # one more, past these, is scratch
    context: int
    step_tokens: int
    cache_tokens: int | None  # of the full pages, if --kv-cache-tokens sets them
    dtype: torch.dtype  # of activations
    kv_dtype: torch.dtype
    device: torch.device
    draft_layers: Mapping[int, Attention]  # a drafter's, which keep their KV in the full pages
    uncut_tokens: int = 0  # of an image that must be computed in one step, whatever its budget
    shifts_rope: bool = False  # images move RoPE's positions away from the cache's


def full_layers(spec: ModelSpec, limits: Limits) -> dict[int, Attention]:
    """By index: the layers that keep every page."""
    layers = spec.attentions.items()
    own = {index: each for index, each in layers if not each.window and each.kv_of is None}
    return {**own, **limits.draft_layers}


class Rows(NamedTuple):
    """Some of a step's tokens, on the host."""

    spans: Spans
    tokens: Ints
    positions: Ints
    slots: Ints
    rope_lines: Ints | None = None  # if they are not the positions
    # By cache group, if rows there may see keys past their own positions.
    last_keys: Mapping[str, Ints] = {}

    def span_of_row(self) -> Ints:
        return np.arange(len(self.spans.slots), dtype=np.int32).repeat(self.spans.lengths)


class Store(Protocol):
    """Making one allocates nothing, so that it can also serve an estimate."""

    name: str  # under which its layers find their inputs

    def allocate(self, units: int, ops: Ops) -> Mapping[int, Any]:
        """Each of its layers' memory, by index. With no units, enough for a rehearsal."""

    def begin(self, laid_out: Any, rows: Rows) -> None:
        """Takes what its group laid out for the step. None is a step run only to be measured."""

    def plan(self, rows: Rows) -> AttentionPlan: ...

    def idle_plan(self, size: int, kernels: int) -> AttentionPlan:
        """For no work, and as long as any plan for `size` rows that a graph can run."""

    def words(self, rows: Rows, plan: AttentionPlan, size: int, selected: bool) -> Ints:
        """Its inputs for `rows`, padded to `size` rows. `selected` rows are those for logits."""

    def bind(self, words: Tensor, positions: Tensor, slots: Tensor, plan: AttentionPlan) -> object:
        """What its layers are given, as views of `words`, which are rewritten for a graph."""


class GroupStore(Store, Protocol):
    """A store beside the full pages, which are sized last."""

    unit_bytes: int
    units: Units  # once they are allocated

    def units_within(self, budget: int) -> int:
        """How many it takes of a budget in bytes, leaving the full pages their share."""

    def bytes_for(self, units: int) -> int: ...

    def slots_for(self, units: int) -> int:
        """How many sequences can run."""

    def step_tokens_for(self, units: int) -> int:
        """How many tokens a step can have."""

    def explain(self, units: int) -> str:
        """For the start-up lines."""

    def size(self, units: int) -> GroupSize: ...
