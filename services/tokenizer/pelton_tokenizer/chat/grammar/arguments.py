"""Rules for a call's arguments in JSON."""

from typing import Any

from pelton_tokenizer.chat.grammar.builder import Grammar, string
from pelton_tokenizer.chat.grammar.embedding import embed
from pelton_tokenizer.chat.grammar.schemas import loosened, standing_alone
from pelton_tokenizer.chat.tools import INPUT, Function, Schema

# The layouts that templates show the model, which also leave it no whitespace to loop on.
SPACED = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
COMPACT = {"whitespace_flexible": False, "item_separator": ",", "key_separator": ":"}

NUMBER = r"/-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][+-]?[0-9]+)?/"
_BLANKS = r"[ \t\r\n]{0,40}"
_CHARACTERS = r'([^"\\\x00-\x08\x0B\x0C\x0E-\x1F]|\\["\\\/bfnrt]|\\u[0-9a-fA-F]{4})*'


def json_arguments(grammar: Grammar, function: Function, layout: Schema = SPACED) -> str:
    if function.input_grammar:
        head = string(f'{{"{INPUT}"{layout["key_separator"]}"')
        text = grammar.nested(embed(function.input_grammar, as_json=True, closing='"'))
        return f'{head} {text} "}}"'
    if not function.held:
        return any_object(grammar)
    return grammar.json(function.schema if function.strict else loosened(function.schema), layout)


def any_object(grammar: Grammar) -> str:
    r"""llguidance's own JSON bars \u00e9, \/ and markers in a string, which would change it."""
    text = f'/"{_CHARACTERS}"/'
    if marker := grammar.any_marker():
        text += f' | /"{_CHARACTERS}/ ({marker} /{_CHARACTERS[:-1]}+/?)* {marker} /{_CHARACTERS}"/'
    text, comma = grammar.rule(text), f"/{_BLANKS},{_BLANKS}/"

    def listed(opening: str, item: str, closing: str) -> str:
        items = f"({item} ({comma} {item})*)?"
        return grammar.rule(rf"/\{opening}{_BLANKS}/ {items} /{_BLANKS}\{closing}/")

    def members(value: str) -> str:
        return listed("{", f"{text} /{_BLANKS}:{_BLANKS}/ {value}", "}")

    def any_value(value: str) -> str:
        return (
            f"{text} | {NUMBER} | /true|false|null/ | {listed('[', value, ']')} | {members(value)}"
        )

    return members(grammar.recursive("any_json", any_value))


def json_value(grammar: Grammar, function: Function, schema: Any, layout: Schema = SPACED) -> str:
    """For one part of the function's schema."""
    part = standing_alone(schema, function.schema)
    return grammar.json(part if function.strict else loosened(part), layout)
