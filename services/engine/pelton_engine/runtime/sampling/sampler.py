"""Each slot's sampling settings, and the state of its logits processors on the device.

Penalties, biases, `min_tokens` and grammar masks are all part of the step's one sampling pass.
"""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from pelton_engine.core.checker import MAX_BIAS_ENTRIES
from pelton_engine.core.plan import Admission, Span
from pelton_engine.grammar.client import Grammars
from pelton_engine.runtime.cache.store import Limits
from pelton_kernels.ops import Ops
from pelton_kernels.transfer import overwrite
from pelton_kernels.types import SAMPLING_ROW, SAMPLING_WORDS, Ints, LogitsProcessors

NO_SETTINGS = np.zeros((0, SAMPLING_WORDS), np.int32)

_MOST_BIASES = 2 * MAX_BIAS_ENTRIES  # with the checkpoint's, and the end tokens of min_tokens
# A late mask costs its row two steps. Waiting for it costs every row, so they share this time.
_MASK_WAIT_NS = 2_000_000


class Sampler:
    """The last slot is scratch: no request owns it."""

    def __init__(self, ops: Ops, grammars: Grammars, limits: Limits, tokenizer_size: int) -> None:
        """Only the first `tokenizer_size` tokens are sampled."""
        slots, bitmasks = limits.slots + 1, grammars.bitmasks
        self.grammars = grammars
        self.last_tokens = torch.zeros(slots, dtype=torch.int32, device=limits.device)
        self._ops, self._tokenizer_size = ops, tokenizer_size
        self._rows = np.zeros(slots, SAMPLING_ROW)
        self._rows["slot"] = range(slots)
        self._request_ids = [0] * slots
        self._ends_from = np.zeros(slots, np.int32)  # the first position that may be an end token
        self._end_biases = np.zeros(slots, np.int32)  # how many biases apply only before it
        self._first_biases = np.zeros(slots, np.int32)  # and how many only to the first token
        self._shared_memory = ops.share(torch.from_numpy(bitmasks.words))
        self._processors = LogitsProcessors(
            self.last_tokens.new_empty(slots, limits.context),
            self.last_tokens.new_empty(slots, _MOST_BIASES, 2),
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

    def settings(self, slots: Ints, positions: Ints, drafted: Sequence[Span]) -> Ints:
        """A `SAMPLING_ROW` for each row at these positions, as int32 words."""
        rows = self._rows[slots]
        rows["position"] = positions + 1
        rows["biases"] += self._end_biases[slots] * (positions + 1 < self._ends_from[slots])
        if self._first_biases.any():
            rows["biases"] += self._first_biases[slots] * (positions + 1 == rows["prompt_tokens"])
        rows["mask_wait_ns"] = _MASK_WAIT_NS // max(1, len(slots))
        if drafted:
            self._follow_drafts(rows, drafted)
        return rows.view(np.int32).reshape(len(slots), SAMPLING_WORDS)

    def padded(self, settings: Ints, rows: int) -> Ints:
        if len(settings) == rows:
            return settings
        padding = self._rows[-1:].view(np.int32)[None].repeat(rows - len(settings), axis=0)
        return np.concatenate([settings, padding])

    def sample(self, logits: Tensor, settings: Tensor, out: Tensor) -> None:
        logits = logits[:, : self._tokenizer_size]
        self._ops.sample(logits, settings, self.last_tokens, out, self._processors)

    def _follow_drafts(self, rows: np.ndarray, drafted: Sequence[Span]) -> None:
        """A row that follows drafted tokens is processed as if they had been sampled."""
        constrained = {}
        for span in drafted:
            if self._rows["has_penalties"][span.slot]:
                history = self._processors.histories[span.slot, span.start + 1 :]
                overwrite(history, [np.asarray(span.tokens[1:], np.int32)])
            if self._rows["has_mask"][span.slot]:
                constrained[self._request_ids[span.slot]] = span
        if not constrained:
            return
        drafts = {request_id: span.tokens[1:] for request_id, span in constrained.items()}
        # The rows of a draft that finds no room for its masks will be LATE.
        for request_id, (first_row, placing) in self.grammars.foresee(drafts).items():
            span = constrained[request_id]
            following = (rows["slot"] == span.slot) & (rows["position"] > span.start + 1)
            rows["mask_row"][following] = first_row + np.arange(following.sum())
            rows["mask_placing"][following] = placing
