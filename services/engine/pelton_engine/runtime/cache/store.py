"""The device's side of a cache group: its memory, and what its layers are given in a step."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from pelton_engine.core.plan import GroupSize, Span
from pelton_engine.runtime.batch import Rows
from pelton_kernels.ops import Ops
from pelton_kernels.types import Batch, Ints


class Limits(NamedTuple):
    """What a store is sized for."""

    slots: int  # one more, past these, is scratch
    context: int
    step_tokens: int
    cache_tokens: int | None  # of the full pages, if --kv-cache-tokens sets them
    dtype: torch.dtype  # of activations
    kv_dtype: torch.dtype
    device: torch.device


class Store(Protocol):
    """Making one allocates nothing, so that it can also serve an estimate."""

    name: str  # under which its layers find their inputs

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

    def allocate(self, units: int, ops: Ops) -> Mapping[int, Any]:
        """Each of its layers' memory, by index. With no units, enough for `rehearsal`."""

    def rehearsal(self, spans: Sequence[Span]) -> object:
        """In place of the group's `lay_out`, for a step that is run only to be measured."""

    def begin(self, laid_out: Any, rows: Rows) -> None:
        """Takes what the group laid out for the step that is about to run."""

    def words(self, rows: Rows | None, size: int, narrowed: bool) -> Ints:
        """Its inputs for `rows`, padded to `size` rows; their count depends on no other value.

        None stands for padding alone. `narrowed` rows are those of the step that need logits.
        """

    def bind(self, words: Tensor, batch: Batch) -> object:
        """What its layers are given, as views of `words`, which a graph rewrites."""


def bind_all(stores: Sequence[Store], words: Sequence[Tensor], batch: Batch) -> dict[str, Any]:
    return {each.name: each.bind(own, batch) for each, own in zip(stores, words, strict=True)}
