"""Tools' schemas, written out for a template that follows neither references nor unions."""

import json
from collections.abc import Callable
from typing import Any

from pelton_tokenizer.chat.capabilities import Capabilities
from pelton_tokenizer.chat.grammar.schemas import follow, given_values, type_name
from pelton_tokenizer.chat.tools import Schema
from pelton_tokenizer.limits import MAX_WRITTEN_OUT_CHARS

_MAX_DEPTH = 32
_UNIONS = ("anyOf", "oneOf")
_DEFINITIONS = ("$defs", "definitions")


class SchemaWriter:
    """For the tools of one request, which share the limit."""

    def __init__(self, capabilities: Capabilities) -> None:
        self._capabilities = capabilities
        self._room = MAX_WRITTEN_OUT_CHARS
        self.is_whole = True

    def write(self, root: Schema) -> tuple[Schema, str]:
        """The parameters, and what must be said of them in the tool's description."""
        whole = self._inlined(root, root, ("#",), 0)
        options, note = _options(whole), ""
        shown = _without(whole, *_UNIONS) | {"type": "object"}
        if options:
            note = _note(whole)
            shown = _merged([*(_without(option, "required") for option in options), shown])
        if isinstance(properties := shown.get("properties"), dict):
            shown["properties"] = {key: self._parameter(each) for key, each in properties.items()}
        return shown, note

    def _parameter(self, schema: Schema) -> Schema:
        shown = self._plain(schema)
        text = json.dumps(_without(shown, "description"))
        hides = '"description": "' in text or ('"items": {' in text and '"properties": {' in text)
        if hides and not self._capabilities.shows_nested_schemas:
            shown["description"] = _described(schema, _note(schema))
        if shown.get("enum") and not isinstance(shown.get("default", ""), str):
            shown["default"] = json.dumps(shown["default"])  # gpt-oss's template adds it to text
        return shown

    def _plain(self, schema: Schema) -> Schema:
        """With one type, if it can be. What a template would then not show is described."""
        options = union = _options(schema)
        rest = _without(schema, *_UNIONS)
        if not union and isinstance(names := schema.get("type"), list):
            options, rest = [{"type": name} for name in names], _without(rest, "type")
        others = [option for option in options if option.get("type") != "null"]
        if others and len(others) < len(options):
            rest["nullable"] = True
        if others and all(given_values(option) for option in others):
            values = [value for option in others for value in given_values(option)]
            is_annotated = any("description" in option for option in others)
            others = others if is_annotated else [{"enum": values}]
        if len(others) == 1:
            return self._plain(_merged([others[0], rest]))
        notes = [_note({"anyOf": union})] if union else []
        if values := given_values(rest):
            rest = _without(rest, "const") | {"enum": values}
        names = [option.get("type") for option in options] or list(map(type_name, values))
        if "type" not in rest and names and all(isinstance(name, str) for name in names):
            names = list(dict.fromkeys(names))
            rest["type"] = names if names[1:] else names[0]
        if values and rest.get("type") != "string":
            notes.append(f"One of {_compact(values)}.")
        if rest.get("nullable") and not self._capabilities.shows_nullable:
            notes.append("May be null.")
        if notes or "description" in rest:
            rest["description"] = _described(rest, *notes)
        return _with_parts(rest, self._plain)

    def _inlined(self, schema: Any, root: Schema, within: tuple[str, ...], depth: int) -> Schema:
        """Without `$ref` and `allOf`. `within` are the references that led here."""
        if not isinstance(schema, dict):
            return {}

        def inline(part: Any) -> Schema:
            return self._inlined(part, root, within, depth + 1)

        parts = []
        if isinstance(path := schema.get("$ref"), str):
            parts.append(self._referred(path, root, within, depth))
        if isinstance(schema.get("allOf"), list):
            parts += map(inline, schema["allOf"])
        own = _with_parts(_without(schema, "$ref", "allOf", *_DEFINITIONS), inline)
        for keyword in _UNIONS:
            if isinstance(own.get(keyword), list):
                own[keyword] = list(map(inline, own[keyword]))
        return _merged([*parts, own])

    def _referred(self, path: str, root: Schema, within: tuple[str, ...], depth: int) -> Schema:
        if not isinstance(target := follow(path, root), dict):
            return {}
        stub = {"type": target["type"]} if isinstance(target.get("type"), str) else {}
        if path in within:
            return stub | {"description": "Has the same form as the value that it is part of."}
        if self._room > 0:
            self._room -= len(json.dumps(target))
        if self._room <= 0 or depth > _MAX_DEPTH:
            self.is_whole = False
            return stub
        return _without(self._inlined(target, root, (*within, path), depth + 1), "title")


def _with_parts(schema: Schema, convert: Callable[[Any], Schema]) -> Schema:
    converted = dict(schema)
    if isinstance(properties := schema.get("properties"), dict):
        converted["properties"] = {key: convert(each) for key, each in properties.items()}
    for keyword in ("items", "additionalProperties"):
        if isinstance(schema.get(keyword), dict):
            converted[keyword] = convert(schema[keyword])
    return converted


def _merged(parts: list[Schema]) -> Schema:
    """A later part's keyword wins, but members add up."""
    merged: Schema = {}
    for part in parts:
        for keyword, value in part.items():
            earlier = merged.get(keyword)
            if keyword == "properties" and isinstance(earlier, dict) and isinstance(value, dict):
                earlier.update({k: _merged([earlier.get(k, {}), v]) for k, v in value.items()})
            elif keyword == "required" and isinstance(earlier, list) and isinstance(value, list):
                earlier += value
            else:
                merged[keyword] = value.copy() if isinstance(value, dict | list) else value
    return merged


def _options(schema: Schema) -> list[Schema]:
    unions = (schema.get(keyword) for keyword in _UNIONS)
    return [option for union in unions if isinstance(union, list) for option in union]


def _without(schema: Schema, *keywords: str) -> Schema:
    return {keyword: value for keyword, value in schema.items() if keyword not in keywords}


def _described(schema: Schema, *notes: str) -> str:
    return " ".join(filter(None, [str(schema.get("description") or ""), *notes]))


def _note(schema: Schema) -> str:
    return f"Schema: {_compact(_without(schema, 'description', 'title'))}"


def _compact(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, separators=(",", ":"))
