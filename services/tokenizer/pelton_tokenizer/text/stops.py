"""End a completion's text at a stop string.

A stop may name control tokens, which add no text. While the text is scanned, each of those stands
in it as a lone surrogate, a character that no decoded text holds.
"""

from collections.abc import Mapping, Sequence
from functools import lru_cache

from pelton_tokenizer.text.markers import MarkerScanner
from pelton_tokenizer.text.vocabulary import Vocabulary

_SURROGATES = range(0xD800, 0xE000)


class StopScanner:
    def __init__(self, vocabulary: Vocabulary, stops: Sequence[str], keep: bool) -> None:
        """With `keep`, the text ends after the stop string and not before it."""
        self._keep = keep
        self.found = ""  # the stop string that was met
        markers, self._stand_ins, self._spelled = _with_stand_ins(vocabulary, tuple(stops))
        self._scanner = MarkerScanner(markers)

    def split(self, id: int | None, text: str, final: bool) -> tuple[str, bool]:
        """Take a token and its text. Return the text to pass on, and whether a stop ended it."""
        text, after_stop = self._scanner.split(text or self._stand_ins.get(id, ""), final)
        if self._spelled and not text.isascii():
            text = "".join(char for char in text if ord(char) not in _SURROGATES)
        if after_stop is not None:
            self.found = self._scanner.found.translate(self._spelled)
            text += self.found * self._keep
        return text, after_stop is not None


@lru_cache(maxsize=16)  # the completions of a call share one search of the control tokens
def _with_stand_ins(
    vocabulary: Vocabulary, stops: tuple[str, ...]
) -> tuple[Sequence[str], Mapping[int | None, str], Mapping[int, str]]:
    """Return what to scan for, each named token's stand-in, and each stand-in's text."""
    joined, variants = "\0".join(stops), list(stops)
    named = ((id, text) for id, text in vocabulary.control_tokens.items() if text in joined)
    stand_ins: dict[int | None, str] = {}
    spelled = {}
    for (id, text), code in zip(named, _SURROGATES, strict=False):
        stand_ins[id], spelled[code] = chr(code), text
        variants = [stop.replace(text, chr(code)) for stop in variants]
    return list({*stops, *variants}), stand_ins, spelled
