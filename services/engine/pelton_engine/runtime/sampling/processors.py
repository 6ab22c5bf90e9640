"""Samples again the rows whose requests have penalties, a bias, min_tokens or a grammar.

The plain sample is part of the graph, so a step without such rows pays nothing here.
"""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from pelton_engine.core.plan import LATE, Admission, Span
from pelton_engine.grammar.client import Grammars
from pelton_engine.runtime.sampling.penalties import Penalties
from pelton_engine.runtime.transfer import upload
from pelton_kernels.ops import Ops
from pelton_kernels.types import SAMPLING_ROW, BitmaskBuffer, Ints

# A late mask costs its row two steps. Waiting for it costs every row, so they share this time.
_MASK_WAIT_SECONDS = 0.002


class _Bias(NamedTuple):
    """Each table is [2, entries]: token IDs, and the bits of the float32 to add to them."""

    early: Ints  # which also forbids the end tokens
    late: Ints
    late_from: int  # the first position that min_tokens allows an end token at


class LogitsProcessors:
    def __init__(
        self,
        ops: Ops,
        grammars: Grammars,
        last_tokens: Tensor,
        vocab_size: int,
        max_context: int,
    ) -> None:
        slots = len(last_tokens)
        self._ops = ops
        self._grammars = grammars
        self._last_tokens = last_tokens
        self._vocab_size = vocab_size
        self._penalties = Penalties(slots, max_context, last_tokens.device)
        self._biases: dict[int, _Bias] = {}
        self._has_grammar = np.zeros(slots, np.bool_)
        self._masks = np.zeros((slots, 3), np.int32)  # a row of the bitmask buffer, and a stamp
        self._request_ids = [0] * slots
        self._foreseen: dict[int, tuple[int, int, int]] = {}  # by slot: a position, row and placing
        self._processed_until = np.zeros(slots, np.int32)  # a position
        self._max_context = max_context
        bitmasks = grammars.bitmasks
        bitmasks.masks[-1] = -1  # for requests with no grammar, the spare row allows everything
        self._open_mask = (len(bitmasks.masks) - 1, *bitmasks.stamp(-1))
        self._shared_memory = ops.share(torch.from_numpy(bitmasks.words))
        self._bitmasks = BitmaskBuffer(
            torch.from_numpy(bitmasks.stamps), torch.from_numpy(bitmasks.masks)
        )

    def admit(self, admission: Admission) -> None:
        slot, request, sampling = admission.slot, admission.request, admission.request.sampling
        self._penalties.admit(admission)
        self._has_grammar[slot] = request.constraint is not None
        self._request_ids[slot] = request.id
        self._masks[slot] = self._open_mask
        if request.constraint:
            self._masks[slot, :2] = self._grammars.place(request.id, slot)
        # A grammar's mask takes care of min_tokens.
        holds_back = sampling.min_tokens and request.end_ids and not request.constraint
        late_from = len(request.prompt_ids) + sampling.min_tokens if holds_back else 0
        self._biases.pop(slot, None)
        if holds_back or sampling.logit_bias:
            early = {**sampling.logit_bias, **dict.fromkeys(request.end_ids, -math.inf)}
            self._biases[slot] = _Bias(_table(early), _table(sampling.logit_bias), late_from)
        always = sampling.has_penalties or sampling.logit_bias or request.constraint
        self._processed_until[slot] = self._max_context if always else late_from

    def expect(self, drafted: Sequence[Span]) -> None:
        """A row that follows drafted tokens is steered as if they had been sampled."""
        self._foreseen.clear()
        for span in drafted:
            self._penalties.drafted_token(span)
        if spans := {self._request_ids[s.slot]: s for s in drafted if self._has_grammar[s.slot]}:
            found = self._grammars.foresee({key: span.tokens[1:] for key, span in spans.items()})
            for key, (row, placing) in found.items():
                self._foreseen[spans[key].slot] = (spans[key].start + 2, row, placing)

    def resample(self, logits: Tensor, slots: Ints, settings: Ints, chosen: Tensor) -> None:
        """Replaces `chosen` where needed. `logits`, which may be padded, is left as it is."""
        positions = settings.view(SAMPLING_ROW)["position"][:, 0]
        processed = positions < self._processed_until[slots]
        if not processed.any():
            return
        rows = np.flatnonzero(processed).astype(np.int32)
        slots, positions = slots[rows], positions[rows]
        masks, has_grammar = self._masks[slots], self._has_grammar[slots]
        masks[has_grammar, 2] = positions[has_grammar]
        for slot, (first, row, placing) in self._foreseen.items():  # any others will be LATE
            drafted = (slots == slot) & (positions >= first)
            masks[drafted, 0], masks[drafted, 1] = row + positions[drafted] - first, placing
        device_rows, device_settings, wanted = upload([rows, settings[rows], masks], logits.device)
        is_subset, patience = len(rows) < len(logits), _MASK_WAIT_SECONDS / len(logits)
        logits = self._adjust(logits[device_rows] if is_subset else logits, slots, positions)
        logits = logits[:, : self._vocab_size]
        tokens = torch.empty_like(device_rows) if is_subset else chosen
        if not has_grammar.any():
            self._ops.sample(logits, device_settings, self._last_tokens, tokens)
        else:
            allowed, missed = self._ops.fetch_masks(self._bitmasks, wanted, patience)
            self._ops.sample(logits, device_settings, self._last_tokens, tokens, allowed)
            tokens.masked_fill_(missed, LATE)
        self._penalties.record(tokens, slots, positions)
        if is_subset:
            chosen[device_rows] = tokens

    def _adjust(self, logits: Tensor, slots: Ints, positions: Ints) -> Tensor:
        tables = {
            row: bias.early if position < bias.late_from else bias.late
            for row, (slot, position) in enumerate(zip(slots.tolist(), positions, strict=True))
            if (bias := self._biases.get(slot))
        }
        if not tables and not self._penalties.wanted[slots].any():
            return logits
        logits = logits.to(torch.float32, copy=True)
        self._penalties.apply(logits, slots, positions)
        if tables:
            sizes = [table.shape[1] for table in tables.values()]
            rows = np.array(list(tables), np.int32).repeat(sizes)
            entries = np.concatenate(list(tables.values()), axis=1)
            row, token, bits = upload([rows, *entries], logits.device)
            logits[row, token] += bits.view(torch.float32)
        return logits


def _table(bias: Mapping[int, float]) -> Ints:
    values = np.array(list(bias.values()), np.float32)
    return np.stack([np.array(list(bias), np.int32), values.view(np.int32)])
