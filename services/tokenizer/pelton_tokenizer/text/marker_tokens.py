"""Lets a parser's markers be found in a reply's text even where they are silent control tokens."""

import re
from collections.abc import Iterable

from pelton_tokenizer.text.vocabulary import Vocabulary

_FIRST_STAND_IN = 0xD800  # half a character, which decoding never gives
_HIDDEN = re.compile("\udffe.*?\udfff", re.DOTALL)


def hidden(control_token: str) -> str:
    """Any other control token is part of a call's argument, but of no text."""
    return f"\udffe{control_token}\udfff"


class MarkerTokens:
    """A marker that is a control token has a stand-in, so the same text spelt out stays text.

    With `exact`, so has every marker with a token of its own: a grammar goes by the token alone.
    """

    def __init__(self, vocabulary: Vocabulary, markers: Iterable[str], exact: bool) -> None:
        self.exact = exact
        self.stand_ins: dict[int | None, str] = {}  # by token ID
        self._spellings: dict[int, str] = {}  # these two by the stand-in's code point
        self._sounds: dict[int, str] = {}
        for point, marker in enumerate(markers, _FIRST_STAND_IN):
            if (id := vocabulary.token_id(marker)) is not None:
                silent = not vocabulary.text_bytes((id,))
                if silent or exact:
                    self.stand_ins[id] = chr(point)
                    self._spellings[point] = marker
                    self._sounds[point] = "" if silent else marker

    def seen(self, markers: str) -> str:
        """How these markers look in the text that a parser reads."""
        for point, marker in self._spellings.items():
            markers = markers.replace(marker, chr(point))
        return markers

    def spelled(self, text: str) -> str:
        """With each marker as its own text."""
        return text.translate(self._spellings).replace("\udffe", "").replace("\udfff", "")

    def spoken(self, text: str) -> str:
        """As a completion's text, which holds no control token."""
        text = _HIDDEN.sub("", text) if "\udffe" in text else text
        return text.translate(self._sounds) if self._sounds else text
