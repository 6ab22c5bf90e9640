"""Each slot's sampling settings, and the state of its logits processors on the device.

Penalties, biases, `min_tokens` and grammar masks are all part of the step's one sampling pass.
"""

import math
from collections.abc import Sequence
from itertools import compress

import numpy as np
import torch
from torch import Tensor

from pelton_engine.core.checker import MAX_BIAS_ENTRIES
from pelton_engine.core.plan import PENDING, Admission, Span
from pelton_engine.grammar.client import Grammars
from pelton_engine.model.step import resolve_tokens
from pelton_engine.runtime.cache.store import Limits, Rows
from pelton_engine.runtime.pending import PendingTokens
from pelton_kernels.ops import Ops
from pelton_kernels.transfer import overwrite, upload
from pelton_kernels.types import SAMPLING_ROW, SAMPLING_WORDS, Ints, LogitsProcessors

NO_SETTINGS = np.zeros((0, SAMPLING_WORDS), np.int32)

_MOST_BIASES = 2 * MAX_BIAS_ENTRIES  # with the checkpoint's, and the end tokens of min_tokens
# A late mask costs its row two steps. Waiting for it costs every row, so they share this time.
_MASK_WAIT_NS = 2_000_000


class Sampler:
    """The last slot is scratch: no request owns it."""

    def __init__(
        self, ops: Ops, grammars: Grammars, limits: Limits, tokenizer_size: int, rows: int
    ) -> None:
        """Only the first `tokenizer_size` tokens are sampled, for so many `rows` at a time."""
        slots, bitmasks = limits.slots + 1, grammars.bitmasks
        self.grammars = grammars
        self.pending = PendingTokens(limits.slots, rows, limits.device)
        self._last_drafts = torch.empty_like(self.pending.last)  # which nothing reads
        self._ops, self._tokenizer_size = ops, tokenizer_size
        self._rows = np.zeros(slots, SAMPLING_ROW)
        self._rows["slot"] = range(slots)
        self._request_ids = [0] * slots
        self._ends_from = np.zeros(slots, np.int32)  # the first position that may be an end token
        self._end_biases = np.zeros(slots, np.int32)  # how many biases apply only before it
        self._first_biases = np.zeros(slots, np.int32)  # and how many only to the first token
        self._shared_memory = ops.share(torch.from_numpy(bitmasks.words))
        self._processors = LogitsProcessors(
            self.pending.all.new_empty(slots, limits.context),
            self.pending.all.new_empty(slots, _MOST_BIASES, 2),
            torch.from_numpy(bitmasks.stamps),
            torch.from_numpy(bitmasks.masks),
        )

    def admit(self, admission: Admission) -> None:
        slot, request, sampling = admission.slot, admission.request, admission.request.sampling
        self._rows[slot] = tuple(getattr(sampling, name, 0) for name in SAMPLING_ROW.names or ())
        row = self._rows[slot]
        row["slot"], row["prompt_tokens"] = slot, len(request.prompt_ids)
        self._request_ids[slot] = request.id
        if sampling.has_penalties:
            history = [
                np.asarray(ids, np.int32) for ids in (request.prompt_ids, admission.output_ids)
            ]
            overwrite(self._processors.histories[slot], history)
        if request.constraint:
            row["has_mask"] = True
            row["mask_row"], row["mask_placing"] = self.grammars.place(request.id, slot)
        # A grammar's mask takes care of min_tokens.
        ends = request.end_ids if sampling.min_tokens and not request.constraint else ()
        self._ends_from[slot] = len(request.prompt_ids) + sampling.min_tokens
        self._end_biases[slot], row["biases"] = len(ends), len(sampling.logit_bias)
        self._first_biases[slot], banned = (
            len(sampling.banned_first),
            [*ends, *sampling.banned_first],
        )
        if biases := [*sampling.logit_bias.items(), *((token, -math.inf) for token in banned)]:
            entries = np.array(biases, [("token", np.int32), ("bias", np.float32)])
            overwrite(self._processors.biases[slot].view(-1), [entries.view(np.int32)])

    def settings(self, slots: Ints, positions: Ints) -> Ints:
        """A `SAMPLING_ROW` for each row at these positions, as int32 words."""
        rows = self._rows[slots]
        rows["position"] = positions + 1
        rows["biases"] += self._end_biases[slots] * (positions + 1 < self._ends_from[slots])
        if self._first_biases.any():
            rows["biases"] += self._first_biases[slots] * (positions + 1 == rows["prompt_tokens"])
        rows["mask_wait_ns"] = _MASK_WAIT_NS // max(1, len(slots))
        return rows.view(np.int32).reshape(len(slots), SAMPLING_WORDS)

    def padded(self, settings: Ints, rows: int) -> Ints:
        if len(settings) == rows:
            return settings
        padding = self._rows[-1:].view(np.int32)[None].repeat(rows - len(settings), axis=0)
        return np.concatenate([settings, padding])

    def sample(self, logits: Tensor, settings: Tensor, out: Tensor) -> None:
        logits = logits[:, : self._tokenizer_size]
        self._ops.sample(logits, settings, self.pending.last, out, self._processors)

    def draft_settings(self, slots: Ints, positions: Ints) -> Ints:
        """No grammar has a mask for a draft yet."""
        settings = self.settings(slots, positions)
        settings.view(SAMPLING_ROW)["has_mask"] = False
        return settings

    def sample_drafts(self, logits: Tensor, settings: Tensor, out: Tensor) -> None:
        logits = logits[:, : self._tokenizer_size]
        self._ops.sample(logits, settings, self._last_drafts, out, self._processors)

    def follow_drafts(self, settings: Ints, drafted: Sequence[Span], rows: Rows) -> None:
        """A row that follows drafted tokens is processed as if they had been sampled."""
        slots = np.array([span.slot for span in drafted])
        if (penalized := slots[self._rows["has_penalties"][slots] != 0]).size:
            self._enter_drafts(penalized, rows)
        if constrained := list(compress(drafted, self._rows["has_mask"][slots])):
            self._foresee_masks(settings.view(SAMPLING_ROW)[:, 0], constrained)

    def _enter_drafts(self, slots: Ints, rows: Rows) -> None:
        """In those slots' histories."""
        starts = rows.spans.starts.repeat(rows.spans.lengths)
        drafts = np.isin(rows.slots, slots) & (rows.positions > starts)
        columns = [each[drafts] for each in (rows.slots, rows.positions, rows.tokens)]
        of_slots, positions, tokens = upload(columns, self.pending.all.device)
        self._processors.histories[of_slots, positions] = resolve_tokens(tokens, self.pending.all)

    def _foresee_masks(self, rows: np.ndarray, drafted: Sequence[Span]) -> None:
        """A grammar needs its drafts on the host, so this may wait for the drafter."""
        spans, drafts = {}, {}
        for span in drafted:
            request_id, tokens = self._request_ids[span.slot], span.tokens[1:]
            if tokens[0] == PENDING and self.pending.proposed:
                tokens = self.pending.proposed.by_slot[span.slot][: len(tokens)]
            spans[request_id], drafts[request_id] = span, tokens
        # The rows of a draft that finds no room for its masks will be LATE.
        for request_id, (first_row, placing) in self.grammars.foresee(drafts).items():
            span = spans[request_id]
            following = (rows["slot"] == span.slot) & (rows["position"] > span.start + 1)
            rows["mask_row"][following] = first_row + np.arange(following.sum())
            rows["mask_placing"][following] = placing
