"""Gemma 4: <|tool_call>call:name{key:<|"|>text<|"|>,other:[1,true]}<tool_call|>.

Keys are bare, and a string stands unescaped between two quote tokens. JSON's own strings are read
too, so a grammar can fall back on JSON for a value that it could not hold otherwise.
"""

import re
from typing import Any

from pelton.v1.text_pb2 import ToolCall
from pelton_tokenizer.chat.grammar import schemas
from pelton_tokenizer.chat.grammar.arguments import COMPACT, NUMBER, json_value
from pelton_tokenizer.chat.grammar.builder import Grammar, string
from pelton_tokenizer.chat.grammar.embedding import embed
from pelton_tokenizer.chat.parsers.base import Sample, TaggedParser, Thinking
from pelton_tokenizer.chat.parsers.json_calls import JSON
from pelton_tokenizer.chat.splitter import Splitter
from pelton_tokenizer.chat.tools import Function, Schema, new_call

_QUOTE = '<|"|>'
_CALL = re.compile(r"call:([^{\s]+)\s*(\{.*)", re.DOTALL)
_NATIVE_DEPTH = 4  # deeper values are JSON, which also ends a recursive schema
_BARE_KEY = re.compile(r"[\w.$-]+")


class Gemma(TaggedParser):
    name = "Gemma 4"
    thinks_with = Thinking("<|channel>thought", "<channel|>", ("<|channel>", "<channel|>"), "\n")
    opening, closing, between = "<|tool_call>", "<tool_call|>", ""
    call_tokens = (opening, closing, _QUOTE)

    @staticmethod
    def is_in(sample: Sample) -> bool:
        return sample.call.startswith("<|tool_call>call:")

    def parse(self, body: str, reply: Splitter) -> list[ToolCall]:
        if not (call := _CALL.fullmatch(body.strip())):
            raise ValueError("not a call")
        quote = re.escape(reply.markers.seen(_QUOTE))
        token = rf"""{quote}(?P<text>.*?){quote} | "(?:\\.|[^"\\])*+"?
            | (?<=[{{,])\s*+(?P<key>(?:(?!{quote})[^:{{}}\[\],"])++): | (?P<none>None)"""

        def to_json(found: re.Match[str]) -> str:
            if found["text"] is not None:
                return string(found["text"])
            if found["key"] is not None:
                return f"{string(found['key'].rstrip())}:"
            return "null" if found["none"] else found[0]

        text = re.sub(token, to_json, call[2], flags=re.DOTALL | re.VERBOSE)
        return [new_call(call[1], JSON.decode(reply.markers.spoken(text)))]

    def ends_in_value(self, text: str, starts_in_value: bool, reply: Splitter) -> bool:
        return (starts_in_value + text.count(reply.markers.seen(_QUOTE))) % 2 == 1

    def call(self, grammar: Grammar, function: Function) -> str:
        if function.held:
            arguments = _value(grammar, function, function.schema, _NATIVE_DEPTH)
        else:
            arguments = _any_object(grammar)
        return f"{string(f'call:{function.name}')} {arguments} {grammar.literal(self.closing)}"


def _any_object(grammar: Grammar) -> str:
    text = grammar.rule(f"{grammar.literal(_QUOTE)} {grammar.tokens_until(_QUOTE)}")

    def members(value: str) -> str:
        pair = grammar.rule(rf'(/[\w$@#.\/-][\w$@#.\/ -]*/ | {text}) ":" {value}')
        return grammar.rule(f'"{{" ({pair} ("," {pair})*)? "}}"')

    def any_value(value: str) -> str:
        items = f'"[" ({value} ("," {value})*)? "]"'
        return f"{text} | {NUMBER} | /true|false|null|None/ | {items} | {members(value)}"

    return members(grammar.recursive("any_value", any_value))


def _value(grammar: Grammar, function: Function, schema: Any, depth: int) -> str:
    options = schemas.alternatives(schema, function.schema)
    rules = [_native(grammar, function, option, depth) for option in options]
    return grammar.choice(
        rule or json_value(grammar, function, option, COMPACT)
        for rule, option in zip(rules, options, strict=True)
    )


def _native(grammar: Grammar, function: Function, schema: Schema, depth: int) -> str | None:
    quote = grammar.literal(_QUOTE)
    if schema == {"type": "string"}:
        if function.input_grammar:
            return f"{quote} {grammar.nested(embed(function.input_grammar))} {quote}"
        return f"{quote} {grammar.text_until(_QUOTE)}"
    if (values := schemas.listed_values(schema)) and schemas.type_names(schema) == {"string"}:
        return " | ".join(grammar.literal(f"{_QUOTE}{value}{_QUOTE}") for value in values)
    match schema:
        case {"type": "array", "items": items, **rest} if depth and not rest:
            item = _value(grammar, function, items, depth - 1)
            return f'"[" ({item} ("," {item})*)? "]"'
        case {"type": "object", "properties": _} if depth and not schemas.further_keywords(schema):
            return f'"{{" {_members(grammar, function, schema, depth - 1)} "}}"'
    return None


def _members(grammar: Grammar, function: Function, schema: Schema, depth: int) -> str:
    """In the template's order, which is the alphabet's. Built from the last, for the commas."""
    first = further = ""  # the members from here on: with none before them, and with some
    ordered = sorted(schemas.members(schema), key=lambda member: member[0].lower())
    for key, member, required in reversed(ordered):
        head = string(f"{key if _BARE_KEY.fullmatch(key) else string(key)}:")
        pair = f"{head} {_value(grammar, function, member, depth)}"
        skipped = "" if required else f" | {first or string('')}"
        first = grammar.rule(f"{pair} {further}{skipped}")
        further = grammar.rule(f'("," {pair}){"" if required else "?"} {further}')
    return first
