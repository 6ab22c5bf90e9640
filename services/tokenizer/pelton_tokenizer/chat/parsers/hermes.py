"""Hermes: <tool_call>{"name": ..., "arguments": {...}}</tool_call>, anywhere in the text."""

import re

from pelton.v1.text_pb2 import ToolCall
from pelton_tokenizer.chat.grammar.arguments import json_arguments
from pelton_tokenizer.chat.grammar.builder import Grammar, string
from pelton_tokenizer.chat.parsers.base import Sample, TaggedParser
from pelton_tokenizer.chat.parsers.json_calls import parse_calls
from pelton_tokenizer.chat.splitter import Splitter
from pelton_tokenizer.chat.tools import Function

_ESCAPE = re.compile(r"\\.")


class Hermes(TaggedParser):
    name = "Hermes"
    opening, closing = call_tokens = "<tool_call>", "</tool_call>"

    @staticmethod
    def is_in(sample: Sample) -> bool:
        if sample.call:
            return bool(re.search(r"<tool_call>\s*\{", sample.call))
        return "<tool_call>" in sample.prompt and not re.search("<function=|<arg_", sample.prompt)

    def parse(self, body: str, reply: Splitter) -> list[ToolCall]:
        return parse_calls(reply.markers.spelled(body))

    def ends_in_value(self, text: str, starts_in_value: bool, reply: Splitter) -> bool:
        return (starts_in_value + _ESCAPE.sub("", text).count('"')) % 2 == 1

    def call(self, grammar: Grammar, function: Function) -> str:
        head = string(f'\n{{"name": "{function.name}", "arguments": ')
        tail = grammar.literal("}\n" + self.closing)
        return f"{head} {json_arguments(grammar, function)} {tail}"

    def write_call(self, name: str, arguments: str) -> str:
        body = f'{{"name": {string(name)}, "arguments": {arguments}}}'
        return f"{self.opening}\n{body}\n{self.closing}"
