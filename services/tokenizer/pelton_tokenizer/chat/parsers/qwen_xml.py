"""Qwen's XML: <tool_call><function=name><parameter=key>value</parameter></function></tool_call>.

A string is bare text, so only the tool's schema says whether 1234 is one. Under a grammar, any
value that bare text could not be held to, such as a string with a pattern, is written as JSON.
"""

import re
from typing import Any

from pelton_tokenizer.chat.grammar import schemas
from pelton_tokenizer.chat.grammar.arguments import json_value
from pelton_tokenizer.chat.grammar.builder import Grammar, string
from pelton_tokenizer.chat.grammar.embedding import embed
from pelton_tokenizer.chat.parsers.base import Sample
from pelton_tokenizer.chat.parsers.hermes import Hermes
from pelton_tokenizer.chat.splitter import Start
from pelton_tokenizer.chat.tools import Function, Offer, Schema

_END = "\n</parameter>"
_PARAMETER = r"/<parameter=[^>\n]+>\n/"


class QwenXml(Hermes):
    name = "Qwen's XML"

    @staticmethod
    def is_in(sample: Sample) -> bool:
        return bool(re.match(r"\s*<tool_call>\s*<function=[^>]*>\s*<parameter=", sample.call))

    def free_answer(self, grammar: Grammar, offer: Offer, start: Start) -> str:
        """After a value has shown a call, nothing is held: a later example must keep its name."""
        opening, closing = grammar.literal(self.opening), grammar.literal(self.closing)
        head = grammar.choice(map(_head, offer.callable))
        values = grammar.rule(f"{_PARAMETER} {grammar.tokens_but(self.opening, self.closing)}")
        call = f"{head} ({values} {closing} | {self._tail(grammar)})"
        shows_call = f"{opening} {head} {values} {opening} {grammar.tokens_but()}"
        return f"{self.calls_amid_text(grammar, self.opening, call, start)} ({shows_call})?"

    def call(self, grammar: Grammar, function: Function) -> str:
        head, tail = _head(function.name), self._tail(grammar)
        if not function.held:  # a model that forgot an inner closing tag can still end its call
            return f"{head} ({_PARAMETER} {grammar.tokens_until(self.closing)} | {tail})"
        return f"{head} {_parameters(grammar, function)} {tail}"

    def _tail(self, grammar: Grammar) -> str:
        return grammar.literal(f"</function>\n{self.closing}")


def _head(name: str) -> str:
    return string(f"\n<function={name}>\n")


def _parameters(grammar: Grammar, function: Function) -> str:
    objects = schemas.objects(function.schema)
    further = [keyword for each in objects for keyword in schemas.further_keywords(each)]
    if function.strict and further:
        raise ValueError(f"{further[0]} cannot be enforced on the arguments as a whole")
    if any("properties" not in each for each in objects):
        value = grammar.tokens_until(_END)
        return rf'({_PARAMETER} {value} "\n")*'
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
    if not schemas.is_plain_text(options):
        return f"{json_value(grammar, function, schema)} {string(_END)}"
    if {"type": "string"} in options:
        return grammar.tokens_until(_END)
    values = [value for each in options for value in schemas.listed_values(each) or [None]]
    return grammar.choice(string(f"{'null' if v is None else v}{_END}") for v in values)
