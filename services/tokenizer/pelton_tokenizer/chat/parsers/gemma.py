"""Gemma 4: <|tool_call>call:name{key:<|"|>text<|"|>,other:[1,true]}<tool_call|>.

Keys are bare, and a string stands unescaped between two quote tokens. JSON's own strings are read
too, so a grammar can fall back on JSON for a value that it could not hold otherwise.
"""

import re
from typing import Any

from pelton_tokenizer.chat.calls.held import NAME, Found, HeldText
from pelton_tokenizer.chat.calls.literals import Literals
from pelton_tokenizer.chat.grammar import schemas
from pelton_tokenizer.chat.grammar.arguments import COMPACT, NUMBER, json_value
from pelton_tokenizer.chat.grammar.builder import Grammar, string
from pelton_tokenizer.chat.grammar.embedding import embed
from pelton_tokenizer.chat.parsers.base import Sample, TaggedParser, Thinking
from pelton_tokenizer.chat.tools import Function, Offer, Schema

_QUOTE = '<|"|>'
_NATIVE_DEPTH = 4  # deeper values are JSON, which also ends a recursive schema
_BARE_KEY = re.compile(r"[\w.$-]+")


class Gemma(TaggedParser):
    name = "Gemma 4"
    thinks_with = Thinking(
        "<|channel>thought", "<channel|>", ("<|channel>", "<channel|>"), "\n", anywhere=True
    )
    opening, closing, between = "<|tool_call>", "<tool_call|>", ""
    call_tokens = (opening, closing, _QUOTE)
    call_bounds = (opening, closing)

    @staticmethod
    def is_in(sample: Sample) -> bool:
        return sample.call.startswith("<|tool_call>call:")

    def stray_openings(self, offer: Offer) -> tuple[str, ...]:
        """With a name's first letter, so that prose about a call is not held back."""
        return tuple({f"call:{name[0]}" for name in offer.unguarded})

    def parse(self, held: HeldText, start: int) -> Found:
        opening, closing = held.tag(self.opening), held.tag(self.closing)
        at = held.skip(rf"({opening}\s*)+", start)
        is_opened = at > start
        head = held.match(rf"\s*(?:call)?: ?({NAME})\s*(?=[{{(]|{closing})", at)
        if not is_opened and not (head and held.name(head[1]) in held.offer.unguarded):
            return held.as_text(start, held.skip(r"\s*.?", start))
        if not (head := head or held.match(rf"({NAME})\s*(?=[{{(])", at)):
            raise ValueError("not a name")
        literals = _Literals(held, head.end())
        arguments = {} if held.match(closing, head.end()) else literals.arguments()
        if held.match(rf"[\s}}]*{opening}", literals.at):
            raise ValueError("a quote may be missing, and this an example in a string")
        end = held.after_arguments(arguments, literals.at, closing, opening)
        if not (is_opened or held.match(rf"\s*({closing}|{held.own_end})", literals.at)):
            return held.as_text(start, end)  # an example in prose
        return [held.call(head[1], arguments, start, is_opened=is_opened)], end

    def call(self, grammar: Grammar, function: Function) -> str:
        if function.held:
            arguments = _value(grammar, function, function.schema, _NATIVE_DEPTH)
        else:
            arguments = _any_object(grammar)
        return f"{string(f'call:{function.name}')} {arguments} {grammar.literal(self.closing)}"


class _Literals(Literals):
    def __init__(self, held: HeldText, at: int) -> None:
        super().__init__(held.text, at, held.markers.spelled)
        quote, self._closing = held.tag(_QUOTE), held.tag(Gemma.closing)
        # A string may show a whole call, with its quotes.
        opening = held.tag(Gemma.opening)
        example = rf"{opening}call:{NAME}\{{(?:(?!{opening}).)*?{self._closing}"
        self._quoted = re.compile(rf"{quote}((?:{example}|(?!{quote}).)*+){quote}", re.DOTALL)
        # Larger models often leave out the first quote. No key may stand in what it would enclose.
        self._unopened = re.compile(
            rf"""(?<=:)(?![\[{{("'])((?:(?!{quote}|{opening}|,\s*[\w -]+:).)++){quote}(?=[,}}])""",
            re.DOTALL,
        )
        self._may_repair = True

    def string(self) -> str | None:
        found = self.match(self._quoted)
        if found and found[1].endswith((":", "[", ",")):  # its own last quote may be the lost one
            self._may_repair = False
            if re.search(self._closing, found[1]):
                raise ValueError("a string has run into the next call")
        if not found and self._may_repair:
            found = self.match(self._unopened)
        return self._spelled(found[1]) if found else super().string()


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
