"""Drafts by copying: it finds where a sequence's last tokens stood before, and reads on."""

from array import array
from collections.abc import Iterator, Mapping
from itertools import chain, count
from weakref import WeakKeyDictionary

from pelton_engine.core.sequence import Sequence

_SIZES = (3, 2, 1)  # of the n-grams that are looked up, the longest first
# How often a copy is right, by the length of its match. Each sequence then learns its own.
_FIRST_RATES = (0.0, 0.2, 0.35, 0.5, 0.6, 0.7, 0.75, 0.8, 0.85)
_LEARNING_RATE = 0.1
_FOLLOWED_TOKENS = 16  # a longer backlog, such as the prompt, is indexed in bulk
_BULK_TOKENS = 2048  # at a time, so that a long prompt holds up no step


class _Copier:
    def __init__(self, sequence: Sequence) -> None:
        prompt, predicted = sequence.request.prompt_ids, sequence.request.predicted_ids
        self.text = sequence.tokens  # what it copies from, which ends as the sequence does
        if predicted:  # it stands where the output would, and so is what a copy starts with
            self.text = array("i", chain(prompt, predicted, prompt[-max(_SIZES) :]))
        self._inserted = len(self.text) - len(prompt) if predicted else 0
        self.seen = 0
        self.source = 0  # the position that the next token would be copied from
        self.matched = 0  # how many tokens before it equal the last ones seen
        self.rates = list(_FIRST_RATES)
        self._followers: dict[tuple[int, ...], int] = {}  # the position after each n-gram

    def catch_up(self, sequence: Sequence) -> bool:
        """Whether it has now seen every token."""
        tokens = self.text
        if self._inserted:
            tokens += sequence.tokens[len(tokens) - self._inserted :]
        if len(tokens) - self.seen > _FOLLOWED_TOKENS + 1:
            self._index(tokens, min(len(tokens) - _FOLLOWED_TOKENS, self.seen + _BULK_TOKENS))
            if len(tokens) - self.seen > _FOLLOWED_TOKENS:
                return False
        while self.seen < len(tokens):
            self._follow(tokens)
        return True

    def _index(self, tokens: "array[int]", end: int) -> None:
        for size in _SIZES:
            first = max(0, self.seen - size + 1)
            grams = zip(*(tokens[first + shift : end] for shift in range(size)), strict=False)
            self._followers.update(zip(grams, count(first + size)))
        self.seen, self.matched = end, 0

    def _follow(self, tokens: "array[int]") -> None:
        """It learns from every token, so it notices a copy begin even when nothing is drafted."""
        if self.matched:
            right = tokens[self.source] == tokens[self.seen]
            kind = min(self.matched, len(self.rates) - 1)
            self.rates[kind] += _LEARNING_RATE * (right - self.rates[kind])
            self.source, self.matched = self.source + 1, self.matched + 1 if right else 0
        self.seen += 1
        for size in _SIZES[-self.seen :]:
            gram = tuple(tokens[self.seen - size : self.seen])
            if size > self.matched and gram in self._followers:
                self.source, self.matched = self._followers[gram], size
            self._followers[gram] = self.seen


class NgramDrafter:
    cost = 0.0

    def __init__(self) -> None:
        self._copiers: WeakKeyDictionary[Sequence, _Copier] = WeakKeyDictionary()

    def chances(self, sequence: Sequence) -> Iterator[float]:
        copier = self._copiers.get(sequence) or self._copiers.setdefault(
            sequence, _Copier(sequence)
        )
        if copier.catch_up(sequence) and copier.matched:
            for matched in count(copier.matched):
                yield copier.rates[min(matched, len(copier.rates) - 1)]

    def draft(self, lengths: Mapping[Sequence, int]) -> dict[Sequence, list[int]]:
        drafts = {}
        for sequence, length in lengths.items():
            copier = self._copiers[sequence]
            copy = copier.text[copier.source : copier.source + length].tolist()
            drafts[sequence] = (copy * length)[:length]  # at the end, it goes on to copy itself
        return drafts
