"""The tokens that later work takes straight from the device, before the host has read them."""

from collections.abc import Mapping, Sequence
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from pelton_engine.runtime.cache.store import Rows
from pelton_kernels.transfer import Download
from pelton_kernels.types import Ints


class Proposed:
    """A drafter's latest drafts, on their way to the host. All first drafts come first."""

    def __init__(self, slots: Sequence[int], drafts: Tensor) -> None:
        self.slots = slots
        self._download = Download([drafts])

    @cached_property
    def by_slot(self) -> Mapping[int, list[int]]:
        """This waits for the drafter. A row that sampled nothing is taken as token 0."""
        drafts = [max(token, 0) for token in self._download.wait()[0]]
        return {slot: drafts[index :: len(self.slots)] for index, slot in enumerate(self.slots)}


class PendingTokens:
    """Among a step's tokens, a negative t refers to `all[~t]`."""

    def __init__(self, slots: int, rows: int, device: torch.device) -> None:
        self.all = torch.zeros(slots + 2 + 2 * rows, dtype=torch.int32, device=device)
        # Each slot's latest sample; the last step's, by row; the drafter's, as `proposed` says.
        # A zero ends them.
        self.last, self.sampled, self.drafts, _ = self.all.split_with_sizes(
            [slots + 1, rows, rows, 1]
        )
        self.sampled_at, self.drafts_at = slots + 1, slots + 1 + rows
        self.proposed: Proposed | None = None
        self._places = np.zeros(slots + 1, np.int32)  # of each slot among the proposed

    def hold_drafts(self, slots: Ints, count: int) -> None:
        """The drafter has been launched, and writes so many drafts for each of these slots."""
        self._places[slots] = np.arange(len(slots))
        self.proposed = Proposed(slots.tolist(), self.drafts[: len(slots) * count])

    def references(self, rows: Rows, has_drafts: bool) -> Ints:
        """The rows' tokens, with a reference in place of each that is PENDING."""
        places = rows.slots
        if has_drafts and self.proposed:
            depths = rows.positions - rows.spans.starts.repeat(rows.spans.lengths)
            of_drafts = self.drafts_at + (depths - 1) * len(self.proposed.slots)
            places = np.where(depths > 0, of_drafts + self._places[rows.slots], places)
        return np.where(rows.tokens < 0, ~places, rows.tokens)
