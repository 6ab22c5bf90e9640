"""A parser knows how one family of models writes reasoning and calls."""

import re
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

from pelton_tokenizer.chat.calls.held import Call, Ending, Found, HeldText
from pelton_tokenizer.chat.grammar.builder import Grammar, string
from pelton_tokenizer.chat.splitter import Splitter, Start, Step
from pelton_tokenizer.chat.tools import Function, Offer, Schema

Message = dict[str, Any]  # as a template takes it

PROBE_TOOL = "pelton_probe"
EARLY_TRIES = 8  # each reads all that is held, so after these a call waits for the end
# Unbounded, a model that favours whitespace would never reach the next value.
_FREE_LAYOUT = {"whitespace_pattern": r"[\x20\x0A\x0D\x09]{1,20}"}


class Sample(NamedTuple):
    """What a template makes of a chat with the tool `PROBE_TOOL`."""

    source: str
    prompt: str
    call: str  # the assistant's turn, from where it differs from an answer; "" if calls are dropped


@dataclass(frozen=True, slots=True)
class Thinking:
    opening: str
    closing: str
    tokens: tuple[str, ...]  # the parts of those two that may be tokens of their own
    padding: str = ""  # between the markers and the reasoning
    resuming: str = ""  # what must follow `closing` before the answer can start
    anywhere: bool = False  # its marker is never text, so it opens a thought wherever it stands


THINK_TAGS = Thinking("<think>", "</think>", ("<think>", "</think>"), "\n")


class ReplyParser:
    """Thinking, if the template has it, and then text. Each family's subclass adds its calls."""

    name: ClassVar[str] = ""
    thinks_with: ClassVar[Thinking] = THINK_TAGS
    call_tokens: ClassVar[tuple[str, ...]] = ()
    opening: ClassVar[str] = ""  # of a call
    call_bounds: ClassVar[tuple[str, ...]] = ()  # markers by which a call may be whole
    frames_answers: ClassVar[bool] = False  # an answer has markers around it
    efforts: ClassVar[tuple[str, ...] | None] = None  # if the template would take any word

    def __init__(self, sample: Sample) -> None:
        thinks = any(token in sample.source for token in self.thinks_with.tokens)
        self.thinking = self.thinks_with if thinks else None
        own = self.thinks_with.tokens * thinks + self.call_tokens
        self.markers = tuple(dict.fromkeys(own))

    @staticmethod
    def is_in(sample: Sample) -> bool:
        raise NotImplementedError

    def read(self, reply: Splitter) -> Step[None]:
        thinking, offer = self.thinking, reply.offer
        if thinking and reply.start in (Start.MAY_THINK, Start.THINKING):
            opened = yield from reply.starts_with(thinking.opening)
            if opened or reply.start is Start.THINKING:
                yield from self._read_thought(reply, thinking, thinking.opening * opened)
        if offer.callable and reply.start is not Start.MID_ANSWER:
            first = self.first_openings(offer)
            if (yield from reply.starts_with(*first, keep=True)):
                yield from self._read_calls(reply, "")
        thoughts = (thinking.opening,) if thinking and thinking.anywhere else ()
        while marker := (yield from reply.text_until(*thoughts, *self._openings(offer))):
            if thinking and marker in thoughts:
                reply.apart |= reply.start is Start.ANSWER  # no thinking was asked for
                yield from self._read_thought(reply, thinking, marker)
            else:
                yield from self._read_calls(reply, marker)

    def stray_openings(self, offer: Offer) -> tuple[str, ...]:
        """How a call starts if its opening is left out."""
        return ()

    def first_openings(self, offer: Offer) -> tuple[str, ...]:
        """What opens a call only at the start of the answer."""
        return ()

    def parse(self, held: HeldText, start: int) -> Found:
        """What stands at an opening. Raises ValueError if it is in doubt, or not yet whole."""
        raise NotImplementedError

    def _openings(self, offer: Offer) -> tuple[str, ...]:
        if not offer.callable:
            return ()
        return (self.opening, *self.stray_openings(offer)) if offer.unguarded else (self.opening,)

    def _read_thought(self, reply: Splitter, thinking: Thinking, opening: str) -> Step[None]:
        """A call in it counts only if the model ends its turn there, with the thought open."""
        reply.open_thought(opening)
        openings = self._openings(reply.offer) if reply.offer.unguarded else ()
        marker = yield from reply.thought_until(thinking.closing, *openings)
        if marker in openings:
            rest, closing = yield from reply.hold_until(thinking.closing)
            text, marker, calls = reply.markers.seen(marker) + rest, closing, []
            if not closing and reply.ending is Ending.ENDED:
                held = HeldText(text, reply.markers, reply.offer, reply.ending, is_thought=True)
                calls = _last_calls(self._split(held))
            reply.think(text[: calls[0].start] if calls else text)
            reply.send(calls)
        if marker:
            reply.close_thought(marker)

    def _read_calls(self, reply: Splitter, opening: str) -> Step[None]:
        """Holds the text until it makes a call, which is tried at each marker."""
        markers, offer = reply.markers, reply.offer
        text = markers.seen(opening)
        for tries_left in range(EARLY_TRIES, -1, -1):
            more, marker = yield from reply.hold_until(*self.call_bounds if tries_left else ())
            text += more + markers.seen(marker)
            ending = Ending.OPEN if marker else reply.ending
            held = HeldText(text, markers, offer, ending, is_first=not opening)
            if not marker:
                reply.send(self._split(held))
                return
            with suppress(ValueError, RecursionError):
                pieces, end = self.parse(held, 0)
                if _last_calls(pieces):
                    reply.send(pieces)
                    reply.put_back(text[end:])
                    return

    def _split(self, held: HeldText) -> list[str | Call]:
        """All that follows a call in doubt is text, since it may be part of an argument."""
        openings = re.compile(held.tag(*self._openings(held.offer)))
        pieces: list[str | Call] = []
        at = 0
        with suppress(ValueError, RecursionError):
            while at < len(held.text):
                found, end = self.parse(held, at)
                following = openings.search(held.text, end)
                at = following.start() if following else len(held.text)
                pieces += [*found, held.text[end:at]]
        return [*pieces, held.text[at:]]

    def answer(self, grammar: Grammar, offer: Offer, text: str | None, start: Start) -> str:
        """The rule for all that follows the thinking. `text` is that of a constrained answer."""
        if not offer.callable:
            return text or grammar.text()
        call = self.one_call(grammar, offer)
        if not (offer.required or text):
            return self.text_or_calls(grammar, offer, call, start)
        return grammar.choice(filter(None, [self.calls(grammar, offer, call), text]))

    def guard(self, grammar: Grammar, offer: Offer, start: Start) -> str | None:
        """The rule for a whole reply that is free, but for the form and the name of each call."""
        answer = self.free_answer(grammar, offer, start)
        if self.thinking is None or start not in (Start.MAY_THINK, Start.THINKING):
            return answer
        closing = self.thinking.closing
        thought = f"{grammar.tokens_but(closing)} ({grammar.literal(closing)} {answer})?"
        if start is Start.THINKING:
            return thought
        return f"{grammar.literal(self.thinking.opening)} {thought} | {answer}"

    def free_answer(self, grammar: Grammar, offer: Offer, start: Start) -> str:
        return self.text_or_calls(grammar, offer, self.one_call(grammar, offer), start)

    def calls_amid_text(self, grammar: Grammar, opening: str, call: str, start: Start) -> str:
        """The rule for any text, in which `call` follows each `opening`."""
        if not grammar.all_tokens:
            return f"({grammar.text_until(opening)} {call})* {grammar.text()}"
        thinking = [self.thinking.opening] if self.thinking and start is Start.MAY_THINK else []
        text = grammar.tokens_but(opening, *thinking)
        return f"({text} {grammar.literal(opening)} {call})* {text}"

    def answer_layout(self, offer: Offer) -> Schema:
        return _FREE_LAYOUT

    def one_call(self, grammar: Grammar, offer: Offer) -> str:
        rules = []
        for function in offer.callable.values():
            with grammar.about(f"tool {function.name}"):
                rules.append(grammar.rule(self.call(grammar, function)))
        return grammar.choice(rules)

    def call(self, grammar: Grammar, function: Function) -> str:
        """The rule for one call, after the marker that opens it."""
        raise NotImplementedError

    def calls(self, grammar: Grammar, offer: Offer, call: str) -> str:
        """The rule for an answer that is nothing but calls."""
        raise NotImplementedError

    def text_or_calls(self, grammar: Grammar, offer: Offer, call: str, start: Start) -> str:
        raise NotImplementedError

    def write_call(self, name: str, arguments: str) -> str:
        """An earlier call, for a template that drops them. `arguments` is JSON."""
        return f'{{"name": {string(name)}, "arguments": {arguments}}}'

    def adapt(self, message: Message) -> Message:
        """An earlier message, as this family's templates want it."""
        return message


class TaggedParser(ReplyParser):
    """Calls stand anywhere in the text, each between two tags."""

    closing: ClassVar[str]
    between: ClassVar[str] = "\n"

    def calls(self, grammar: Grammar, offer: Offer, call: str) -> str:
        first = f"{grammar.literal(self.opening)} {call}"
        further = f"({grammar.literal(self.between + self.opening)} {call})*"
        return first if offer.single else f"{first} {further}"

    def text_or_calls(self, grammar: Grammar, offer: Offer, call: str, start: Start) -> str:
        return self.calls_amid_text(grammar, self.opening, call, start)


def _last_calls(pieces: list[str | Call]) -> list[Call]:
    """Those that no text follows."""
    calls: list[Call] = []
    for piece in pieces:
        if isinstance(piece, Call):
            calls.append(piece)
        elif piece.strip():
            calls.clear()
    return calls
