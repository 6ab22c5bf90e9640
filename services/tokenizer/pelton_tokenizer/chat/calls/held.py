"""Text that is held back because calls may be in it, and what is found there."""

import re
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any, NamedTuple

from pelton.v1.text_pb2 import ToolCall
from pelton_tokenizer.chat.calls.argument_types import ArgumentTypes
from pelton_tokenizer.chat.calls.literals import Literals
from pelton_tokenizer.chat.tools import Offer, new_call
from pelton_tokenizer.text.marker_tokens import MarkerTokens

NAME = r"[\w.:/-]+"
NEVER = "(?!)"
_MORE_ARGUMENTS = re.compile(r"""\s*[,"'\]})]|.*\}\s*\Z""", re.DOTALL)


class Ending(Enum):
    OPEN = auto()  # more may come
    CUT = auto()  # by max_tokens or a stop string
    ENDED = auto()  # by the model


class Call(NamedTuple):
    call: ToolCall
    start: int


Found = tuple[list[str | Call], int]  # calls and the text between them; where they end


@dataclass(frozen=True, slots=True)
class HeldText:
    text: str
    markers: MarkerTokens
    offer: Offer
    ending: Ending
    is_first: bool = False  # the answer starts with it
    is_thought: bool = False
    _types: dict[str, ArgumentTypes] = field(default_factory=dict)

    @property
    def own_end(self) -> str:
        """A pattern for the end of the text, if the model chose to end there."""
        return r"\Z" if self.ending is Ending.ENDED else NEVER

    def tag(self, *markers: str) -> str:
        """A pattern for any of these."""
        return f"(?:{'|'.join(re.escape(self.markers.seen(marker)) for marker in markers)})"

    def match(self, pattern: str, at: int) -> re.Match[str] | None:
        return re.compile(pattern).match(self.text, at)

    def skip(self, pattern: str, at: int) -> int:
        return found.end() if (found := self.match(pattern, at)) else at

    def literals(self, at: int) -> Literals:
        return Literals(self.text, at, self.markers.spelled)

    def as_text(self, start: int, end: int) -> Found:
        return [self.text[start:end]], end

    def name(self, written: str) -> str:
        """Models add the namespace that they know from OpenAI's prompts."""
        bare = written.removeprefix("functions.")
        return (
            bare if written not in self.offer.callable and bare in self.offer.callable else written
        )

    def call(self, name: Any, arguments: Any, start: int, *, is_opened: bool = True) -> Call:
        if not isinstance(name, str):
            raise ValueError("not a name")
        name = self.name(name)
        if (self.is_thought or not is_opened) and name not in self.offer.unguarded:
            raise ValueError("not a tool that may be called here")
        if name not in self.offer.callable and name.startswith(tuple(self.offer.callable)):
            raise ValueError("what follows a tool's name may have run into it")
        types = self.types(name)
        return Call(new_call(name, types.fit(arguments, types.root)), start)

    def types(self, name: str) -> ArgumentTypes:
        """The work grows with the text, whatever the schema, since this runs on the event loop."""
        if name not in self._types:
            schema = self.offer.callable[name].schema if name in self.offer.callable else {}
            self._types[name] = ArgumentTypes(schema, 20_000 + 4 * len(self.text))
        return self._types[name]

    def after_arguments(self, arguments: Any, at: int, closing: str, opening: str) -> int:
        """Where a call ends. A sentence may follow it, but nothing that looks like more of it."""
        if is_flat(arguments):
            at = self.skip(r"(\s*\})+", at)
        if closed := self.match(rf"(\s*{closing})+", at):
            return closed.end()
        following = re.compile(opening).search(self.text, at)
        rest = self.text[at : following.start() if following else None]
        if _MORE_ARGUMENTS.match(self.markers.spoken(rest)) or re.search(closing, rest):
            raise ValueError("the arguments may go on")
        if following and "{" in rest:
            raise ValueError("the next opening may be in the argument of a call that has none")
        if not following and self.ending is Ending.OPEN:
            raise ValueError("it is too early to say")
        return at


def is_flat(arguments: Any) -> bool:
    """If so, a brace too many or too few can belong only at the end."""
    return isinstance(arguments, dict) and not any(isinstance(v, dict) for v in arguments.values())
