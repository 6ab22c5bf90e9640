"""Drafts with a small model, which runs as an engine of its own inside the loop.

Each draft is a short request to it. Its prefix cache carries a sequence from one draft to the
next, so it computes nothing for sequences that are not being drafted for.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from itertools import repeat
from operator import attrgetter
from weakref import WeakKeyDictionary

from pelton_engine.core.plan import Capacity
from pelton_engine.core.request import Request
from pelton_engine.core.sequence import Sequence
from pelton_engine.core.speculative.speculator import MAX_DRAFT_TOKENS
from pelton_engine.loop import Loop

_FIRST_RATE = 0.75
_LEARNING_RATE = 0.05
_FORGETTING_RATE = 0.01  # a step, so that a sequence that was given up on is tried again


@dataclass(slots=True)
class _Record:
    rate: float = _FIRST_RATE  # how often a drafted token is right
    draft: list[int] = field(default_factory=list)  # not yet learned from
    position: int = 0  # of its first token


class ModelDrafter:
    def __init__(self, loop: Loop, capacity: Capacity, cost: float) -> None:
        self.cost = cost
        self._loop = loop
        self._room = capacity.max_context
        # In a cache group, a sequence holds what it goes on from as well as what it writes.
        self._most = max(1, capacity.slots // 2) if capacity.groups else capacity.slots
        self._records: WeakKeyDictionary[Sequence, _Record] = WeakKeyDictionary()

    def chances(self, sequence: Sequence) -> Iterable[float]:
        record = self._records.get(sequence) or self._records.setdefault(sequence, _Record())
        record.rate += _FORGETTING_RATE * (_FIRST_RATE - record.rate)
        outcome = sequence.tokens[record.position : record.position + len(record.draft)]
        for drafted_token, token in zip(record.draft, outcome, strict=False):
            record.rate += _LEARNING_RATE * ((drafted_token == token) - record.rate)
        record.draft = []
        fits = len(sequence.tokens) + MAX_DRAFT_TOKENS <= self._room
        return repeat(record.rate) if fits else ()

    def draft(self, lengths: Mapping[Sequence, int]) -> dict[Sequence, list[int]]:
        self._loop.abandon()  # in case the last draft was interrupted
        sequences, room = sorted(lengths, key=attrgetter("order"))[: self._most], self._room
        for index, sequence in enumerate(sequences):
            size = len(sequence.tokens) + lengths[sequence]
            if size > room:  # it would evict the others, and each be computed afresh every step
                continue
            room -= size
            # With the request's own seed, both models get the same noise and tend to agree.
            sampling = replace(
                sequence.request.sampling, logprobs=None, prompt_logprobs=None, min_tokens=0
            )
            tokens, salt = sequence.tokens[:], sequence.request.cache_salt
            self._loop.add(Request(index, tokens, lengths[sequence], sampling, cache_salt=salt))
            self._records[sequence].position = len(sequence.tokens)
        while not self._loop.idle:
            for output in self._loop.step():
                self._records[sequences[output.request_id]].draft += output.token_ids
        return {sequence: self._records[sequence].draft for sequence in sequences}
