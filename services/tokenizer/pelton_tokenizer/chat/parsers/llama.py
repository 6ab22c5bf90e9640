"""Llama 3: the whole answer is {"name": ..., "parameters": {...}}, after an optional tag."""

import re

from pelton.v1.text_pb2 import ToolCall
from pelton_tokenizer.chat.grammar.arguments import SPACED, json_arguments
from pelton_tokenizer.chat.grammar.builder import Grammar, string
from pelton_tokenizer.chat.parsers.base import PROBE_TOOL, ReplyParser, Sample
from pelton_tokenizer.chat.parsers.json_calls import parse_calls
from pelton_tokenizer.chat.splitter import Splitter, Start, Step
from pelton_tokenizer.chat.tools import Function, Offer, Schema

_TAG = "<|python_tag|>"


class Llama(ReplyParser):
    name = "Llama 3"
    call_tokens = (_TAG,)

    @staticmethod
    def is_in(sample: Sample) -> bool:
        if sample.call:
            call = sample.call.strip().removeprefix(_TAG)
            return bool(re.match(rf'\{{\s*"name":\s*"{PROBE_TOOL}"', call))
        return '"parameters"' in sample.source and "<tool_call>" not in sample.prompt

    def read_calls(self, reply: Splitter) -> Step[None]:
        def parse() -> list[ToolCall]:
            # With no tag to go by, only a tool's name tells a call from an answer in JSON.
            calls = parse_calls(reply.markers.spoken(body))
            return calls if all(call.name in reply.functions for call in calls) else []

        if reply.start is not Start.MID_ANSWER:
            yield from reply.starts_with(_TAG)
            if (yield from reply.starts_with("{", keep=True)):
                body, _ = yield from reply.hold_until()
                reply.call(parse, body)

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
