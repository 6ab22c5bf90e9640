"""The one machine that splits a reply into reasoning, text and calls, as its text arrives.

A parser's `read` says what comes after what, in terms of the steps here. A step yields when it
needs more text, so what comes out does not depend on how the text was cut.
"""

from collections.abc import Callable, Generator, Iterable, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import TypeVar

from pelton.v1.text_pb2 import ToolCall
from pelton_tokenizer.chat.calls.held import Call, Ending
from pelton_tokenizer.chat.tools import Offer
from pelton_tokenizer.text.marker_tokens import MarkerTokens
from pelton_tokenizer.text.markers import MarkerScanner

T = TypeVar("T")
Step = Generator[None, None, T]


class Start(Enum):
    """Where the prompt leaves the model."""

    MAY_THINK = auto()
    THINKING = auto()
    ANSWER = auto()
    MID_ANSWER = auto()  # it continues a message


@dataclass(slots=True)
class Parts:
    reasoning: str = ""
    text: str = ""
    calls: list[ToolCall] = field(default_factory=list)


class Splitter:
    def __init__(
        self,
        read: Callable[["Splitter"], Step[None]],
        markers: MarkerTokens,
        start: Start,
        offer: Offer,
        apart: bool,
    ) -> None:
        """Unless `apart`, reasoning stays in the text."""
        self.markers, self.start, self.offer, self.apart = markers, start, offer, apart
        self.thinking = start is Start.THINKING
        self.holding = False
        self.ending = Ending.OPEN
        self._unread = ""
        self._parts = Parts()
        # White space between the parts belongs to none, so it waits for what follows it.
        self._newlines: str | None = None  # of reasoning; None until that has begun
        self._blanks = ""  # of text
        self._skipped = ""  # the characters to drop from the start of the next text
        self._called = self._spoke = self._final = False
        self._steps = read(self)

    def feed(self, text: str, ending: Ending) -> Parts:
        self._unread += text
        self.ending, self._final = ending, ending is not Ending.OPEN
        next(self._steps, None)
        parts, self._parts = self._parts, Parts()
        if self._final and not self._called:
            parts.text += self._blanks
        return parts

    def starts_with(self, *markers: str, keep: bool = False) -> Step[bool]:
        """Whether one comes next, after white space. If so both are passed, unless `keep`."""
        possible = list(map(self.markers.seen, markers))
        while True:
            text = self._unread.lstrip()
            for marker in possible:
                if text.startswith(marker):
                    self._unread = self._unread if keep else text[len(marker) :]
                    return True
            possible = [marker for marker in possible if marker.startswith(text)]
            if self._final or not possible:
                return False
            yield

    def text_until(self, *markers: str) -> Step[str]:
        """Pass text on. This step and the next two return the marker that ended it, if any."""
        return self._until(markers, self.say)

    def thought_until(self, *markers: str) -> Step[str]:
        return self._until(markers, self.think)

    def hold_until(self, *markers: str) -> Step[tuple[str, str]]:
        held: list[str] = []
        self.holding = True
        marker = yield from self._until(markers, held.append)
        self.holding = False
        return "".join(held), marker

    def put_back(self, text: str) -> None:
        self._unread = text + self._unread

    def open_thought(self, opening: str) -> None:
        """`opening` is the marker that has been read, if any."""
        self.thinking = True
        if not self.apart:
            self.say(opening)

    def close_thought(self, closing: str) -> None:
        self.thinking = False
        if self.apart:
            self._newlines, self._skipped = None, "\n"
        else:
            self.say(closing)

    def think(self, text: str) -> None:
        if not self.apart:
            self.say(text)
            return
        text = self.markers.spoken(text)
        text = text.lstrip("\n") if self._newlines is None else self._newlines + text
        if text:
            body = text.rstrip("\n")
            self._parts.reasoning += body
            self._newlines = text[len(body) :]

    def say(self, text: str) -> None:
        if not (text := self.markers.spoken(text).lstrip(self._skipped)):
            return
        self._skipped = ""
        if body := text.rstrip() if self.offer.callable else text:
            self._parts.text += self._blanks + body
            self._blanks, self._spoke = text[len(body) :], True
        else:
            self._blanks += text

    def send(self, pieces: Iterable[str | Call]) -> None:
        for piece in pieces:
            if isinstance(piece, str):
                self.say(piece)
            else:
                self._parts.calls.append(piece.call)
                self._called, self._skipped = True, " \t\r\n"
                self._blanks *= self._spoke

    def _until(self, markers: Sequence[str], take: Callable[[str], None]) -> Step[str]:
        by_look = {self.markers.seen(marker): marker for marker in markers}
        scanner = MarkerScanner(list(by_look))
        while True:
            before, after = scanner.split(self._unread, self._final)
            self._unread = after or ""
            take(before)
            if after is not None:
                return by_look[scanner.found]
            if self._final:
                return ""
            yield
