"""A parser knows how one family of models writes reasoning and calls."""

from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar, NamedTuple

from pelton.v1.text_pb2 import ToolCall
from pelton_tokenizer.chat.grammar.builder import Grammar
from pelton_tokenizer.chat.splitter import Splitter, Start, Step
from pelton_tokenizer.chat.tools import Function, Offer, Schema

Message = dict[str, Any]  # as a template takes it

PROBE_TOOL = "pelton_probe"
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


THINK_TAGS = Thinking("<think>", "</think>", ("<think>", "</think>"), "\n")


class ReplyParser:
    """Thinking, if the template has it, and then text. Each family's subclass adds its calls."""

    name: ClassVar[str] = ""
    thinks_with: ClassVar[Thinking] = THINK_TAGS
    call_tokens: ClassVar[tuple[str, ...]] = ()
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
        if self.thinking and reply.start in (Start.MAY_THINK, Start.THINKING):
            opened = yield from reply.starts_with(self.thinking.opening)
            if opened or reply.start is Start.THINKING:
                opening = self.thinking.opening * opened
                yield from reply.reasoning_until(self.thinking.closing, opening)
        if reply.functions:
            yield from self.read_calls(reply)
        yield from reply.text_until()

    def read_calls(self, reply: Splitter) -> Step[None]:
        raise NotImplementedError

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
        raise NotImplementedError

    def adapt(self, message: Message) -> Message:
        """An earlier message, as this family's templates want it."""
        return message


class TaggedParser(ReplyParser):
    """Calls stand anywhere in the text, each between two tags."""

    opening: ClassVar[str]
    closing: ClassVar[str]
    between: ClassVar[str] = "\n"

    def read_calls(self, reply: Splitter) -> Step[None]:
        closing = reply.markers.seen(self.closing)
        while (yield from reply.text_until(self.opening)):
            parts: list[str] = []
            closed, in_value = True, False
            while closed and (in_value or not parts):
                part, closed = yield from reply.hold_until(self.closing)
                parts.append(part)
                in_value = self.ends_in_value(part, in_value, reply)
            body = closing.join(parts)
            text = reply.markers.seen(self.opening) + body + closing * closed
            reply.call(partial(self.parse, body, reply), text)

    def parse(self, body: str, reply: Splitter) -> list[ToolCall]:
        """Raises ValueError if what stands between the tags is no call."""
        raise NotImplementedError

    def ends_in_value(self, text: str, starts_in_value: bool, reply: Splitter) -> bool:
        """If so, a closing tag after this text is part of an argument."""
        raise NotImplementedError

    def calls(self, grammar: Grammar, offer: Offer, call: str) -> str:
        first = f"{grammar.literal(self.opening)} {call}"
        further = f"({grammar.literal(self.between + self.opening)} {call})*"
        return first if offer.single else f"{first} {further}"

    def text_or_calls(self, grammar: Grammar, offer: Offer, call: str, start: Start) -> str:
        return self.calls_amid_text(grammar, self.opening, call, start)
