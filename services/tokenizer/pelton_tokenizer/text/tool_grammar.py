"""The Lark grammar that forces a reply to be tool calls whose arguments fit their schemas."""

import json
from collections.abc import Mapping
from typing import Any

from pelton_tokenizer.text.tool_calls import CLOSE_TAG, OPEN_TAG, CallForm
from pelton_tokenizer.text.vocabulary import Vocabulary

NO_ARGUMENTS = {"type": "object", "properties": {}, "additionalProperties": False}
# The layout that templates show the model, which also leaves it no whitespace to loop on.
_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}


def tool_grammar(
    schemas: Mapping[str, Mapping[str, Any]], form: CallForm, vocabulary: Vocabulary, single: bool
) -> str:
    if form is CallForm.HERMES:
        opening, closing = (_tag(tag, vocabulary) for tag in (OPEN_TAG, CLOSE_TAG))
        rules = [
            "start: tagged" if single else r'start: tagged ("\n" tagged)*',
            rf'tagged: {opening} "\n" call "\n" {closing}',
        ]
    else:
        rules = ["start: call"]  # Llama's template takes one call a turn
    rules.append("call: " + " | ".join(f"call{index}" for index in range(len(schemas))))
    key = "arguments" if form is CallForm.HERMES else "parameters"
    for index, (name, schema) in enumerate(schemas.items()):
        head = json.dumps(f'{{"name": {json.dumps(name)}, "{key}": ')
        arguments = json.dumps({"type": "object", **schema, "x-guidance": _LAYOUT})
        rules.append(f'call{index}: {head} arguments{index} "}}"')
        rules.append(f"arguments{index}: %json {arguments}")
    return "\n".join(rules)


def _tag(text: str, vocabulary: Vocabulary) -> str:
    """A tag that has a token of its own must be asked for by ID."""
    id = vocabulary.token_id(text)
    return json.dumps(text) if id is None else f"<[{id}]>"
