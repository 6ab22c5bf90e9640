"""The one machine that splits a reply into reasoning, text and calls, as its text arrives.

A form's `read` says what comes after what, in terms of the steps here. A step yields when it needs
more text, so what comes out does not depend on how the text was cut.
"""

from collections.abc import Callable, Generator, Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import TypeVar

from pelton.v1.text_pb2 import ToolCall
from pelton_tokenizer.chat.tools import Function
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
        functions: Mapping[str, Function],
        apart: bool,
    ) -> None:
        """With no `functions`, nothing is a call. Unless `apart`, reasoning stays in the text."""
        self.markers, self.start, self.functions, self.apart = markers, start, functions, apart
        self.thinking = start is Start.THINKING
        self._unread, self._final = "", False
        self._parts = Parts()
        # White space between the parts belongs to none, so it waits for what follows it.
        self._newlines: str | None = None  # of reasoning; None until that has begun
        self._blanks = ""  # of text
        self._skipped = ""  # the characters to drop from the start of the next text
        self._called = self._spoke = False
        self._steps = read(self)

    def feed(self, text: str, final: bool) -> Parts:
        self._unread += text
        self._final = final
        next(self._steps, None)
        parts, self._parts = self._parts, Parts()
        if final and not self._called:
            parts.text += self._blanks
        return parts

    def starts_with(self, marker: str, *, keep: bool = False) -> Step[bool]:
        """Whether this comes next, after white space. If so both are passed, unless `keep`."""
        marker = self.markers.seen(marker)
        while len(text := self._unread.lstrip()) < len(marker):
            if self._final or not marker.startswith(text):
                return False
            yield
        if (found := text.startswith(marker)) and not keep:
            self._unread = text[len(marker) :]
        return found

    def text_until(self, *markers: str) -> Step[bool]:
        """Pass text on. This step and the next two return whether a marker ended it."""
        return self._until(markers, self.say)

    def hold_until(self, *markers: str) -> Step[tuple[str, bool]]:
        held: list[str] = []
        found = yield from self._until(markers, held.append)
        return "".join(held), found

    def reasoning_until(self, closing: str, opening: str) -> Step[bool]:
        """Pass reasoning on. `opening` is the marker that has been read, if any."""
        self.thinking = True
        if self.apart:
            found = yield from self._until([closing], self._think)
            self._newlines, self._skipped = None, "\n"
        else:
            self.say(opening)
            found = yield from self._until([closing], self.say)
            self.say(closing * found)
        self.thinking = not found
        return found

    def say(self, text: str) -> None:
        if not (text := self.markers.spoken(text).lstrip(self._skipped)):
            return
        self._skipped = ""
        if body := text.rstrip() if self.functions else text:
            self._parts.text += self._blanks + body
            self._blanks, self._spoke = text[len(body) :], True
        else:
            self._blanks += text

    def call(self, parse: Callable[[], Sequence[ToolCall]], otherwise: str) -> None:
        """Pass on the calls that `parse` gives. What only looked like a call is text."""
        try:
            calls = parse() if self.functions else ()
        except (ValueError, RecursionError):
            calls = ()
        if calls:
            self._parts.calls += calls
            self._called, self._skipped = True, " \t\r\n"
            self._blanks *= self._spoke
        else:
            self.say(otherwise)

    def _think(self, text: str) -> None:
        text = self.markers.spoken(text)
        text = text.lstrip("\n") if self._newlines is None else self._newlines + text
        if text:
            body = text.rstrip("\n")
            self._parts.reasoning += body
            self._newlines = text[len(body) :]

    def _until(self, markers: Sequence[str], take: Callable[[str], None]) -> Step[bool]:
        scanner = MarkerScanner([self.markers.seen(marker) for marker in markers])
        while True:
            before, after = scanner.split(self._unread, self._final)
            self._unread = after or ""
            take(before)
            if after is not None or self._final:
                return after is not None
            yield
