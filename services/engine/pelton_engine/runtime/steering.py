"""Samples again the rows whose requests have penalties, a bias, min_tokens or a grammar.

The plain sample is part of the recorded step, so a step without such rows pays nothing here.
"""

import math
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from pelton_engine.core.plan import Admission
from pelton_engine.grammar.client import Grammars, Pairs
from pelton_engine.grammar.messages import mask_words
from pelton_engine.runtime.penalties import Penalties
from pelton_engine.runtime.transfer import Download, upload
from pelton_kernels.ops import Ops
from pelton_kernels.types import SAMPLING_ROW, Ints

_NO_GRAMMAR = -1


class _Bias(NamedTuple):
    """Each table is [2, entries]: token IDs, and the bits of the float32 to add to them."""

    early: Ints  # which also forbids the end tokens
    late: Ints
    late_from: int  # the first position that min_tokens allows an end token at


class Steering:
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
        self._tickets = np.full(slots, _NO_GRAMMAR)
        self._steered_until = np.zeros(slots, np.int32)  # a position
        self._max_context = max_context
        self._unconsumed: tuple[list[int], Download] | None = None  # tickets and their tokens

    def admit(self, admission: Admission) -> None:
        slot, request, sampling = admission.slot, admission.request, admission.request.sampling
        self._penalties.admit(admission)
        self._tickets[slot] = (
            self._grammars.ticket(request.id) if request.constraint else _NO_GRAMMAR
        )
        # A grammar's mask takes care of min_tokens.
        holds_back = sampling.min_tokens and request.end_ids and not request.constraint
        late_from = len(request.prompt_ids) + sampling.min_tokens if holds_back else 0
        self._biases.pop(slot, None)
        if holds_back or sampling.logit_bias:
            early = {**sampling.logit_bias, **dict.fromkeys(request.end_ids, -math.inf)}
            self._biases[slot] = _Bias(_table(early), _table(sampling.logit_bias), late_from)
        always = sampling.has_penalties or sampling.logit_bias or request.constraint
        self._steered_until[slot] = self._max_context if always else late_from

    def look_ahead(self) -> None:
        """If the last step's tokens are in already, starts on masks for the same rows again."""
        if self._unconsumed and self._unconsumed[1].has_arrived():
            self._advance(_grammar_rows(self._unconsumed[0]))

    def resample(self, logits: Tensor, slots: Ints, settings: Ints, chosen: Tensor) -> None:
        """Replaces `chosen` where needed. `logits`, which may be padded, is left as it is."""
        positions = settings.view(SAMPLING_ROW)["position"][:, 0]
        steered = positions < self._steered_until[slots]
        if not steered.any():
            return
        rows = np.flatnonzero(steered).astype(np.int32)
        slots, positions = slots[rows], positions[rows]
        device_rows, device_settings = upload([rows, settings[rows]], logits.device)
        is_subset = len(rows) < len(logits)
        logits = self._adjust(logits[device_rows] if is_subset else logits, slots, positions)
        tokens = torch.empty_like(device_rows) if is_subset else chosen
        tickets = self._tickets[slots].tolist()
        allowed = self._allowed(tickets, logits.device)
        logits = logits[:, : self._vocab_size]
        self._ops.sample(logits, device_settings, self._last_tokens, tokens, allowed)
        if allowed is not None:
            self._unconsumed = (tickets, Download([tokens]))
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

    def _allowed(self, tickets: list[int], device: torch.device) -> Tensor | None:
        """The one place that waits for the previous step, while this one's forward pass runs."""
        rows = _grammar_rows(tickets)
        if not rows:
            return None
        self._advance(rows)
        masks = self._grammars.masks(rows)
        if masks is None:
            masks = np.zeros((len(tickets), mask_words(self._vocab_size)), np.int32)
        if len(rows) < len(tickets):
            masks[[row for row, ticket in enumerate(tickets) if ticket == _NO_GRAMMAR]] = -1
        return upload([masks[: len(tickets)]], device)[0]

    def _advance(self, rows: Pairs) -> None:
        if self._unconsumed:
            (tickets, download), self._unconsumed = self._unconsumed, None
            self._grammars.advance(list(zip(tickets, download.wait()[0], strict=True)), rows)


def _grammar_rows(tickets: list[int]) -> Pairs:
    return [(ticket, row) for row, ticket in enumerate(tickets) if ticket != _NO_GRAMMAR]


def _table(bias: Mapping[int, float]) -> Ints:
    values = np.array(list(bias.values()), np.float32)
    return np.stack([np.array(list(bias), np.int32), values.view(np.int32)])
