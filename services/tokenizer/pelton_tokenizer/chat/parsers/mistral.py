"""Mistral: [TOOL_CALLS]name[ARGS]{...} for each call; in older versions, one JSON list of calls."""

import hashlib
import re

from pelton_tokenizer.chat.calls.held import NAME, NEVER, Found, HeldText
from pelton_tokenizer.chat.calls.json_calls import read_json_calls
from pelton_tokenizer.chat.grammar.arguments import json_arguments
from pelton_tokenizer.chat.grammar.builder import Grammar, string
from pelton_tokenizer.chat.parsers.base import Message, ReplyParser, Sample, Thinking
from pelton_tokenizer.chat.splitter import Start
from pelton_tokenizer.chat.tools import Function, Offer

_CALLS, _ID, _ARGUMENTS = "[TOOL_CALLS]", "[CALL_ID]", "[ARGS]"
_ID_PATTERN = "[A-Za-z0-9]{9}"


class Mistral(ReplyParser):
    name = "Mistral"
    thinks_with = Thinking("[THINK]", "[/THINK]", ("[THINK]", "[/THINK]"))
    opening = _CALLS
    call_tokens = call_bounds = (_CALLS,)

    def __init__(self, sample: Sample) -> None:
        super().__init__(sample)
        self.markers += tuple(marker for marker in (_ID, _ARGUMENTS) if marker in sample.call)

    @staticmethod
    def is_in(sample: Sample) -> bool:
        return sample.call.lstrip().startswith(_CALLS)

    def first_openings(self, offer: Offer) -> tuple[str, ...]:
        return tuple(f"{name}{_ARGUMENTS}" for name in offer.unguarded)

    def parse(self, held: HeldText, start: int) -> Found:
        opening = held.tag(_CALLS)
        at = held.skip(rf"({opening}\s*)+", start)
        if held.match(r"[\[{]", at):
            return read_json_calls(held, start, at, NEVER, opening)
        id, marker = rf"({held.tag(_ID)}\w*)?", rf"({held.tag(_ARGUMENTS)})?"
        if not (head := held.match(rf"\s*({NAME})\s*{id}{marker}\s*", at)):
            raise ValueError("not a name")
        literals = held.literals(head.end())
        takes_none = head[3] and held.match(f"{opening}|{held.own_end}", head.end())
        arguments = {} if takes_none else literals.arguments()
        end = held.after_arguments(arguments, literals.at, NEVER, opening)
        return [held.call(head[1], arguments, start, is_opened=at > start)], end

    def call(self, grammar: Grammar, function: Function) -> str:
        arguments = json_arguments(grammar, function)
        if _ARGUMENTS not in self.markers:
            head = string(f'{{"name": "{function.name}", "arguments": ')
            return f'{head} {arguments} "}}"'
        id = f"({grammar.literal(_ID)} /{_ID_PATTERN}/)?" if _ID in self.markers else ""
        return f"{string(function.name)} {id} {grammar.literal(_ARGUMENTS)} {arguments}"

    def calls(self, grammar: Grammar, offer: Offer, call: str) -> str:
        return f"{grammar.literal(_CALLS)} {self._after_marker(grammar, offer, call)}"

    def text_or_calls(self, grammar: Grammar, offer: Offer, call: str, start: Start) -> str:
        calls = call if _ARGUMENTS in self.markers else self._after_marker(grammar, offer, call)
        return self.calls_amid_text(grammar, _CALLS, calls, start)

    def adapt(self, message: Message) -> Message:
        for call in message.get("tool_calls", ()):
            call["id"] = _short_id(call["id"])
        if "tool_call_id" in message:
            message["tool_call_id"] = _short_id(message["tool_call_id"])
        return message

    def _after_marker(self, grammar: Grammar, offer: Offer, call: str) -> str:
        listed = _ARGUMENTS not in self.markers
        further = f"({grammar.literal(', ' if listed else _CALLS)} {call})*"
        calls = call if offer.single else f"{call} {further}"
        return rf'/ ?\[/ {calls} "]"' if listed else calls


def _short_id(id: str) -> str:
    """Some versions' templates refuse an ID that is not nine letters and digits."""
    return id if re.fullmatch(_ID_PATTERN, id) else hashlib.sha256(id.encode()).hexdigest()[:9]
