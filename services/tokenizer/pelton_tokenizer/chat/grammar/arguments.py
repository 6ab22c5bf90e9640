"""Rules for a call's arguments in JSON."""

from typing import Any

from pelton_tokenizer.chat.grammar.builder import Grammar, string
from pelton_tokenizer.chat.grammar.embedding import embed
from pelton_tokenizer.chat.grammar.schemas import loosened, standing_alone
from pelton_tokenizer.chat.tools import INPUT, Function, Schema

# The layouts that templates show the model, which also leave it no whitespace to loop on.
SPACED = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
COMPACT = {"whitespace_flexible": False, "item_separator": ",", "key_separator": ":"}


def json_arguments(grammar: Grammar, function: Function, layout: Schema = SPACED) -> str:
    if function.input_grammar:
        head = string(f'{{"{INPUT}"{layout["key_separator"]}"')
        text = grammar.nested(embed(function.input_grammar, as_json=True, closing='"'))
        return f'{head} {text} "}}"'
    if not function.held:
        return grammar.json({"type": "object"}, layout)
    return grammar.json(function.schema if function.strict else loosened(function.schema), layout)


def json_value(grammar: Grammar, function: Function, schema: Any, layout: Schema = SPACED) -> str:
    """For one part of the function's schema."""
    part = standing_alone(schema, function.schema)
    return grammar.json(part if function.strict else loosened(part), layout)
