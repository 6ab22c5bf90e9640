"""Hermes: <tool_call>{"name": ..., "arguments": {...}}</tool_call>, anywhere in the text."""

import re

from pelton_tokenizer.chat.calls.held import Found, HeldText
from pelton_tokenizer.chat.calls.json_calls import (
    json_openings,
    read_json_calls,
    read_unopened_json,
)
from pelton_tokenizer.chat.calls.xml_calls import XML_OPENING, read_xml_calls
from pelton_tokenizer.chat.grammar.arguments import json_arguments
from pelton_tokenizer.chat.grammar.builder import Grammar, string
from pelton_tokenizer.chat.parsers.base import Sample, TaggedParser
from pelton_tokenizer.chat.tools import Function, Offer

_LISTING = ("<tools>", "</tools>")  # Qwen2.5-Coder takes these from its prompt


class Hermes(TaggedParser):
    name = "Hermes"
    opening, closing = call_tokens = call_bounds = "<tool_call>", "</tool_call>"

    @staticmethod
    def is_in(sample: Sample) -> bool:
        if sample.call:
            return bool(re.search(r"<tool_call>\s*\{", sample.call))
        return "<tool_call>" in sample.prompt and not re.search("<function=|<arg_", sample.prompt)

    def stray_openings(self, offer: Offer) -> tuple[str, ...]:
        return (XML_OPENING, *json_openings(offer, "\n"), _LISTING[0])

    def first_openings(self, offer: Offer) -> tuple[str, ...]:
        return json_openings(offer)

    def parse(self, held: HeldText, start: int) -> Found:
        """Qwen's models write JSON and XML between these tags, whichever their template has."""
        opening, closing = held.tag(self.opening), held.tag(self.closing)
        at = held.skip(rf"({opening}\s*)+", start)
        if held.match("<function[= ]", at):
            return read_xml_calls(held, start)
        if at == start:
            at, closing = held.skip(_LISTING[0], at), held.tag(self.closing, _LISTING[1])
            return read_unopened_json(held, start, at, closing, opening)
        if "\n" not in held.text[start:at] and held.match(r"[^{\[<`]|`(?!``)", at):
            return held.as_text(start, at)  # prose that mentions the tag
        return read_json_calls(held, start, at, closing, opening)

    def call(self, grammar: Grammar, function: Function) -> str:
        head = string(f'\n{{"name": "{function.name}", "arguments": ')
        tail = grammar.literal("}\n" + self.closing)
        return f"{head} {json_arguments(grammar, function)} {tail}"

    def write_call(self, name: str, arguments: str) -> str:
        return f"{self.opening}\n{super().write_call(name, arguments)}\n{self.closing}"
