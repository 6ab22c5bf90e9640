"""The log probabilities that a step reports, of sampled tokens and of prompts."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from pelton_engine.core.plan import Admission
from pelton_engine.core.request import Sampling
from pelton_kernels.ops import Ops
from pelton_kernels.transfer import upload
from pelton_kernels.types import Flags, Ints, LogProbabilities

_OFF = -1


class LogprobReport(NamedTuple):
    """Log probabilities of some of a step's rows, still on the device."""

    spans: list[int]  # per row: its span's index in the plan
    alternatives: list[int]  # per row: how many were asked for, or -1 for no report
    token_ids: Tensor
    values: LogProbabilities


class Logprobs:
    def __init__(self, ops: Ops, slots: int) -> None:
        self._ops = ops
        self._logprobs = np.full(slots, _OFF, np.int32)
        self._unusual: dict[int, Sampling] = {}  # by slot: with named tokens or a temperature
        self._prompt_logprobs = np.full(slots, _OFF, np.int32)
        self._prompt_lengths = np.zeros(slots, np.int32)
        self._prompts: list[Sequence[int]] = [()] * slots

    def admit(self, admission: Admission) -> None:
        slot, request, sampling = admission.slot, admission.request, admission.request.sampling
        self._logprobs[slot] = _OFF if sampling.logprobs is None else sampling.logprobs
        self._unusual.pop(slot, None)
        is_unusual = sampling.logprob_token_ids or sampling.logprobs_temperature != 1
        if is_unusual and sampling.logprobs is not None:
            self._unusual[slot], self._logprobs[slot] = sampling, _OFF
        scored = sampling.prompt_logprobs is not None
        self._prompt_logprobs[slot] = (sampling.prompt_logprobs or 0) if scored else _OFF
        self._prompts[slot] = request.prompt_ids if scored else ()
        self._prompt_lengths[slot] = len(request.prompt_ids)

    def is_scored(self, slots: Ints, positions: Ints) -> Flags:
        """Per row: whether the prompt already says which token comes next."""
        return positions + 1 < self._prompt_lengths[slots]

    def of_sampled(
        self, logits: Tensor, chosen: Tensor, slots: Ints, spans: Ints
    ) -> list[LogprobReport]:
        reports = self._report(logits, chosen, self._logprobs[slots], spans)
        if self._unusual:
            reports += self._report_unusual(logits, chosen, slots, spans)
        return reports

    def of_prompts(
        self, logits: Tensor, slots: Ints, positions: Ints, spans: Ints
    ) -> list[LogprobReport]:
        rows = zip(slots.tolist(), positions.tolist(), strict=True)
        following = np.array(
            [self._prompts[slot][position + 1] for slot, position in rows], np.int32
        )
        [chosen] = upload([following], logits.device)
        return self._report(logits, chosen, self._prompt_logprobs[slots], spans)

    def _report(
        self, logits: Tensor, chosen: Tensor, alternatives: Ints, spans: Ints
    ) -> list[LogprobReport]:
        """Of all the rows, if any of them wants its own."""
        if (most := int(alternatives.max(initial=_OFF))) == _OFF:
            return []
        values = self._ops.log_probabilities(logits, chosen, min(most, logits.shape[1]))
        return [LogprobReport(spans.tolist(), alternatives.tolist(), chosen, values)]

    def _report_unusual(
        self, logits: Tensor, chosen: Tensor, slots: Ints, spans: Ints
    ) -> Iterator[LogprobReport]:
        """These rows are copied out, so that no other row's path depends on them."""
        by_naming: dict[bool, dict[int, Sampling]] = {}
        for row, slot in enumerate(slots.tolist()):
            if sampling := self._unusual.get(slot):
                by_naming.setdefault(bool(sampling.logprob_token_ids), {})[row] = sampling
        for names_tokens, by_row in by_naming.items():
            rows, samplings = np.array(list(by_row), np.int32), by_row.values()
            counts = [len(each.logprob_token_ids) or each.logprobs or 0 for each in samplings]
            named = np.zeros((len(rows), max(counts) * names_tokens), np.int32)
            for ids, each in zip(named, samplings, strict=True):
                ids[: len(each.logprob_token_ids)] = each.logprob_token_ids
            divisors = np.array([[each.logprobs_temperature] for each in samplings], np.float32)
            indices, bits, token_ids = upload([rows, divisors.view(np.int32), named], logits.device)
            scaled, own = logits[indices] / bits.view(torch.float32), chosen[indices]
            values = self._ops.log_probabilities(scaled, own, 1 if names_tokens else max(counts))
            if names_tokens:
                values = _of_named_tokens(scaled, values, token_ids)
            yield LogprobReport(spans[rows].tolist(), counts, own, values)


def _of_named_tokens(logits: Tensor, best: LogProbabilities, ids: Tensor) -> LogProbabilities:
    """`best` has each row's likeliest token. Reckoning from it gives the kernels' own bits."""
    chosen, best_ids, best_values = best
    below_best = logits.gather(1, ids.long()) - logits.gather(1, best_ids.long())
    return LogProbabilities(chosen, ids, below_best + best_values)
