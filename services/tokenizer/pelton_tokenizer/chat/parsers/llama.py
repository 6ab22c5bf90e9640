"""Llama 3: the whole answer is {"name": ..., "parameters": {...}}, after an optional tag."""

import re

from pelton_tokenizer.chat.calls.held import NEVER, Call, Found, HeldText
from pelton_tokenizer.chat.calls.json_calls import (
    json_openings,
    read_json_calls,
    read_unopened_json,
)
from pelton_tokenizer.chat.calls.xml_calls import XML_OPENING, read_xml_calls
from pelton_tokenizer.chat.grammar.arguments import SPACED, json_arguments
from pelton_tokenizer.chat.grammar.builder import Grammar, string
from pelton_tokenizer.chat.parsers.base import PROBE_TOOL, ReplyParser, Sample
from pelton_tokenizer.chat.splitter import Start
from pelton_tokenizer.chat.tools import Function, Offer, Schema

_TAG = "<|python_tag|>"


class Llama(ReplyParser):
    name = "Llama 3"
    opening, call_tokens = _TAG, (_TAG,)

    @staticmethod
    def is_in(sample: Sample) -> bool:
        if sample.call:
            call = sample.call.strip().removeprefix(_TAG)
            return bool(re.match(rf'\{{\s*"name":\s*"{PROBE_TOOL}"', call))
        return '"parameters"' in sample.source and "<tool_call>" not in sample.prompt

    def stray_openings(self, offer: Offer) -> tuple[str, ...]:
        return (XML_OPENING, *json_openings(offer, "\n"))

    def first_openings(self, offer: Offer) -> tuple[str, ...]:
        return ("{", "[{")

    def parse(self, held: HeldText, start: int) -> Found:
        tag = held.tag(_TAG)
        at = held.skip(rf"\s*{tag}\s*", start)
        if held.match(XML_OPENING, at):
            return read_xml_calls(held, start)
        if at == start and not (held.is_first and start == 0):
            return read_unopened_json(held, start, at, NEVER, tag)
        pieces, end = read_json_calls(held, start, at, NEVER, tag)
        # With no tag to go by, only a tool's name tells a call from an answer in JSON.
        if any(isinstance(p, Call) and p.call.name not in held.offer.callable for p in pieces):
            raise ValueError("not a tool's name")
        return pieces, end

    def answer_layout(self, offer: Offer) -> Schema:
        """An answer and a call start alike, and llguidance can follow both only in one layout."""
        return SPACED if offer.callable else super().answer_layout(offer)

    def call(self, grammar: Grammar, function: Function) -> str:
        lexemes = ["{", '"name"', ": ", f'"{function.name}"', ", ", '"parameters"', ": "]
        return f'{" ".join(map(string, lexemes))} {json_arguments(grammar, function)} "}}"'

    def calls(self, grammar: Grammar, offer: Offer, call: str) -> str:
        """One, which is all that Llama's template takes in a turn."""
        return f"{grammar.literal(_TAG)}? {call}" if grammar.has_token(_TAG) else call

    def free_answer(self, grammar: Grammar, offer: Offer, start: Start) -> str:
        """Without the tag, a call cannot be told from an answer in JSON as it opens."""
        return self.calls_amid_text(grammar, _TAG, self.one_call(grammar, offer), start)

    def text_or_calls(self, grammar: Grammar, offer: Offer, call: str, start: Start) -> str:
        return grammar.choice([self.calls(grammar, offer, call), r"/\s*([^{\s](?s:.*))?/"])

    def write_call(self, name: str, arguments: str) -> str:
        return f'{{"name": {string(name)}, "parameters": {arguments}}}'
