"""Drafts by copying: it finds where a sequence's last tokens stood before, and reads on."""

from array import array
from itertools import accumulate, chain
from operator import mul

from pelton_engine.core.plan import MAX_DRAFTS
from pelton_engine.core.sequence import Sequence

SEARCHED_TOKENS = 65_536  # the last so many; a search through all of them takes about 0.1 ms
_TOKEN_BYTES = array("i").itemsize
# How often a copy is right, by the length of its match. Each sequence then learns its own.
_FIRST_RATES = (0.0, 0.2, 0.35, 0.5, 0.6, 0.7, 0.75, 0.8, 0.85)
_LEARNING_RATE = 0.1
_LONG_MATCH = 3  # it is followed until it fails, with no search for a better one


class Copier:
    """It keeps no index, only a copy of the tokens to search in."""

    def __init__(self, sequence: Sequence) -> None:
        prompt, predicted = sequence.request.prompt_ids, sequence.request.predicted_ids
        # A prediction stands where the output would, and so is what a copy starts with.
        first = chain(prompt, predicted, prompt[-_LONG_MATCH:]) if predicted else prompt
        self._text = bytearray(array("i", first))
        self._seen = len(prompt)  # of the sequence's tokens
        self._source = 0  # the byte that the next token would be copied from
        self._matched = 0  # how many tokens before it equal the last ones seen
        self._rates = list(_FIRST_RATES)
        self._search()

    @property
    def is_copying(self) -> bool:
        return self._matched >= _LONG_MATCH

    def catch_up(self, sequence: Sequence) -> None:
        """It learns from every token, so it notices a copy begin even when nothing is drafted."""
        if self._seen == len(sequence.tokens):
            return
        following = len(self._text)
        self._text += sequence.tokens[self._seen :]
        self._seen = len(sequence.tokens)
        while self._matched and following < len(self._text):
            is_right = self._token_at(self._source) == self._token_at(following)
            kind = min(self._matched, len(self._rates) - 1)
            self._rates[kind] += _LEARNING_RATE * (is_right - self._rates[kind])
            self._matched = self._matched + 1 if is_right else 0
            self._source += _TOKEN_BYTES
            following += _TOKEN_BYTES
        if not self.is_copying:
            self._search()

    def chances(self) -> list[float]:
        """That the draft is right up to each of its tokens."""
        if not self._matched:
            return []
        rates = self._rates[self._matched :] + self._rates[-1:] * MAX_DRAFTS
        return list(accumulate(rates[:MAX_DRAFTS], mul))

    def draft(self) -> list[int]:
        copy = array("i", self._text[self._source : self._source + MAX_DRAFTS * _TOKEN_BYTES])
        return (copy.tolist() * MAX_DRAFTS)[:MAX_DRAFTS]  # at the end, it goes on to copy itself

    def _search(self) -> None:
        """Finds the latest of the longest matches, in one pass from the end."""
        text = self._text
        first, end = max(0, len(text) - SEARCHED_TOKENS * _TOKEN_BYTES), len(text) - _TOKEN_BYTES
        for size in range(1, min(len(self._rates), len(text) // _TOKEN_BYTES)):
            last_tokens = text[-size * _TOKEN_BYTES :]
            while (found := text.rfind(last_tokens, first, end)) > 0 and found % _TOKEN_BYTES:
                end = found + len(last_tokens) - 1  # those bytes lie across two tokens
            if found < 0:
                return
            end = found + len(last_tokens)
            if size > self._matched:
                self._source, self._matched = end, size

    def _token_at(self, byte: int) -> bytearray:
        return self._text[byte : byte + _TOKEN_BYTES]
