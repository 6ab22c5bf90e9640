"""Qwen's XML: <tool_call><function=name><parameter=key>value</parameter></function></tool_call>.

A string is bare text, so only the tool's schema says whether 1234 is one. Under a grammar, any
value that bare text could not be held to, such as a string with a pattern, is written as JSON.
"""

import re
from typing import Any

from pelton.v1.text_pb2 import ToolCall
from pelton_tokenizer.chat.grammar import schemas
from pelton_tokenizer.chat.grammar.arguments import json_value
from pelton_tokenizer.chat.grammar.builder import Grammar, string
from pelton_tokenizer.chat.grammar.embedding import embed
from pelton_tokenizer.chat.parsers.base import Sample, TaggedParser
from pelton_tokenizer.chat.parsers.json_calls import JSON
from pelton_tokenizer.chat.splitter import Splitter
from pelton_tokenizer.chat.tools import Function, Schema, new_call

_FUNCTION = re.compile(r"<function=([^>\n]+)>(.*)</function>", re.DOTALL)
_OPEN_VALUE = re.compile(r"\s*<parameter=([^>\n]*)>\n?")
_CLOSE_VALUE = re.compile(r"\n?</parameter>(?=\s*(?:<parameter=|\Z))")
_END = "\n</parameter>"
_PYTHON_WORDS = {"True": True, "False": False, "None": None}  # as Qwen3-Coder's template has them


class QwenXml(TaggedParser):
    name = "Qwen's XML"
    opening, closing = call_tokens = "<tool_call>", "</tool_call>"

    @staticmethod
    def is_in(sample: Sample) -> bool:
        return bool(re.match(r"\s*<tool_call>\s*<function=[^>]*>\s*<parameter=", sample.call))

    def parse(self, body: str, reply: Splitter) -> list[ToolCall]:
        if not (call := _FUNCTION.fullmatch(reply.markers.spelled(body).strip())):
            raise ValueError("not a function")
        name, text = call[1].strip(), call[2].rstrip()
        function = reply.functions.get(name)
        root = function.schema if function else {}
        objects = schemas.objects(root)
        members = {key: member for each in objects for key, member, _ in schemas.members(each)}
        arguments, at = {}, 0
        while at < len(text):
            opening = _OPEN_VALUE.match(text, at)
            if not opening or not (closing := _CLOSE_VALUE.search(text, opening.end())):
                raise ValueError("not a parameter")
            key, value, at = opening[1], text[opening.end() : closing.start()], closing.end()
            options = schemas.alternatives(members.get(key), root)
            in_json = function and function.held and key in members and not _is_bare(options)
            arguments[key] = JSON.decode(value) if in_json else _typed(value, options)
        return [new_call(name, arguments)]

    def ends_in_value(self, text: str, starts_in_value: bool, reply: Splitter) -> bool:
        opened, closed = text.rfind("<parameter="), text.rfind("</parameter>")
        in_value = starts_in_value if opened == closed else opened > closed
        return in_value and not text.rstrip().endswith("</function>")

    def call(self, grammar: Grammar, function: Function) -> str:
        head = string(f"\n<function={function.name}>\n")
        tail = grammar.literal(f"</function>\n{self.closing}")
        if not function.held:  # a model that forgot an inner closing tag can still end its call
            parameters = rf"/<parameter=[^<>\n]+>\n/ {grammar.tokens_until(self.closing)}"
            return f"{head} {grammar.choice([parameters, tail])}"
        return f"{head} {_parameters(grammar, function)} {tail}"


def _parameters(grammar: Grammar, function: Function) -> str:
    objects = schemas.objects(function.schema)
    further = [keyword for each in objects for keyword in schemas.further_keywords(each)]
    if function.strict and further:
        raise ValueError(f"{further[0]} cannot be enforced on the arguments as a whole")
    if any("properties" not in each for each in objects):
        value = grammar.tokens_until(_END)
        return rf'(/<parameter=[^>\n]+>\n/ {value} "\n")*'
    return grammar.choice(_members(grammar, function, each) or '""' for each in objects)


def _members(grammar: Grammar, function: Function, schema: Schema) -> str:
    rules = []
    for key, member, required in schemas.members(schema):
        head, value = string(f"<parameter={key}>\n"), _value(grammar, function, member)
        rules.append(f'({head} {value} "\\n"){"" if required else "?"}')
    return " ".join(rules)


def _value(grammar: Grammar, function: Function, schema: Any) -> str:
    """Through its closing tag."""
    if function.input_grammar:
        return grammar.nested(embed(function.input_grammar, closing=_END))
    options = schemas.alternatives(schema, function.schema)
    if not _is_bare(options):
        return f"{json_value(grammar, function, schema)} {string(_END)}"
    if {"type": "string"} in options:
        return grammar.tokens_until(_END)
    values = [value for each in options for value in schemas.listed_values(each) or [None]]
    return grammar.choice(string(f"{'null' if v is None else v}{_END}") for v in values)


def _is_bare(options: list[Schema]) -> bool:
    """Whether these are only plain strings, listed strings and null."""
    return all(
        each in ({"type": "string"}, {"type": "null"})
        or (schemas.listed_values(each) and schemas.type_names(each) <= {"string", "null"})
        for each in options
    )


def _typed(text: str, options: list[Schema]) -> Any:
    types = set().union(*map(schemas.type_names, options))
    try:
        word = text.strip()
        value = _PYTHON_WORDS[word] if word in _PYTHON_WORDS else JSON.decode(word)
    except ValueError:
        return text
    fits = "string" not in types or schemas.type_name(value) in types
    return value if fits and not isinstance(value, str) else text
