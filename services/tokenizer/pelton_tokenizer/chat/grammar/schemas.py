"""What a JSON Schema says of a value, for the parsers whose arguments are not JSON."""

import json
import re
from collections.abc import Iterator
from typing import Any
from urllib.parse import unquote

from pelton_tokenizer.chat.tools import Schema, parse_object

_MAX_DEPTH = 100  # as the engine has it
_MAX_OPTIONS = 1024  # a longer union or list is not looked into, but left to llguidance
_ANNOTATIONS = {
    *("title", "description", "default", "examples", "deprecated", "readOnly", "writeOnly"),
    *("discriminator", "$comment", "$schema", "$id", "$defs", "definitions"),
}
_OBJECT_KEYWORDS = {"type", "properties", "required", "additionalProperties"}
_TYPE_NAMES: dict[type, str] = {
    str: "string",
    bool: "boolean",
    int: "integer",
    float: "number",
    list: "array",
    dict: "object",
    type(None): "null",
}
# Look-arounds, word boundaries and back-references, which no automaton can follow.
_IRREGULAR = re.compile(r"\(\?<?[=!]|\\[bBk1-9]")
# Keywords that llguidance refuses, always or for some values.
DOUBTFUL_KEYWORD = re.compile(
    r'"(oneOf|not|if|then|else|format|pattern|uniqueItems|propertyNames|contains'
    r'|m(in|ax)(Contains|Properties)|dependen\w+|unevaluated\w+)"'
)


def parse_schema(text: str, field: str) -> Schema:
    return {} if text.strip() == "true" else parse_object(text or "null", field, _MAX_DEPTH)


def loosened(schema: Schema) -> Schema:
    """The schema, to be enforced as far as llguidance can."""
    options = schema.get("x-guidance")
    options = {**(options if isinstance(options, dict) else {}), "lenient": True}
    return {**_without_irregular_patterns(schema), "x-guidance": options}


def alternatives(schema: Any, root: Schema) -> list[Schema]:
    """The schemas that a value may fit, without references, unions or annotations."""
    found: list[Schema] = []
    waiting, followed = [schema], set()
    for entry in waiting:  # which grows
        if len(waiting) + len(found) > _MAX_OPTIONS:
            return [{"allOf": [schema]}]
        entry = entry if isinstance(entry, dict) else {}
        entry = {keyword: v for keyword, v in entry.items() if keyword not in _ANNOTATIONS}
        match entry:
            case {"$ref": str(path), **rest} if not rest and (target := follow(path, root)):
                waiting += [target] * (path not in followed)
                followed.add(path)
            case {"anyOf": [*options], **rest} | {"oneOf": [*options], **rest} if not rest:
                waiting += options
            case {"type": [*names]} if "enum" not in entry:
                found += [entry | {"type": name} for name in names]
            case _:
                found.append(entry)
    return found or [{}]


def objects(root: Schema) -> list[Schema]:
    """The alternatives for a function's arguments, which are an object whatever else is said."""
    return alternatives({keyword: v for keyword, v in root.items() if keyword != "type"}, root)


def type_name(value: Any) -> str:
    return _TYPE_NAMES[type(value)]


def type_names(schema: Schema) -> set[str]:
    """Of one alternative. Empty if it does not say."""
    if (values := listed_values(schema)) is not None:
        return set(map(type_name, values))
    name = schema.get("type")
    return {name, "integer" if name == "number" else name} if isinstance(name, str) else set()


def given_values(schema: Schema) -> list[Any]:
    """Its `const` or `enum`."""
    values = [schema["const"]] if "const" in schema else schema.get("enum")
    return values if isinstance(values, list) else []


def listed_values(schema: Schema) -> list[Any] | None:
    """The values of an alternative that is only a list of them."""
    match schema:
        case {"const": value, **rest} if rest.keys() <= {"type"}:
            return [value]
        case {"enum": [*values], **rest} if rest.keys() <= {"type"}:
            return values if 0 < len(values) <= _MAX_OPTIONS else None
    return None


def is_plain_text(options: list[Schema]) -> bool:
    """Whether these alternatives are only plain strings, listed strings and null."""
    return all(
        each in ({"type": "string"}, {"type": "null"})
        or (listed_values(each) and type_names(each) <= {"string", "null"})
        for each in options
    )


def further_keywords(schema: Schema) -> list[str]:
    """What an object's schema demands besides its members."""
    further = schema.keys() - _OBJECT_KEYWORDS
    properties, required = schema.get("properties", {}), schema.get("required", [])
    if not isinstance(properties, dict):
        further.add("properties")
    elif not isinstance(required, list) or any(str(name) not in properties for name in required):
        further.add("required")
    return sorted(further)


def members(schema: Schema) -> Iterator[tuple[str, Any, bool]]:
    """An object's properties, each with its schema and whether it is required."""
    properties, required = schema.get("properties"), schema.get("required")
    required = set(map(str, required)) if isinstance(required, list) else set()
    for name, member in properties.items() if isinstance(properties, dict) else ():
        yield name, member, name in required


def standing_alone(schema: Any, root: Schema) -> Schema:
    """A part of `root`, with what it refers to."""
    part: Schema = {"allOf": [schema]}
    if '"$ref": "#' in json.dumps(schema):
        text = json.dumps(part | {"$defs": {"root": root}})
        part = json.loads(text.replace('"$ref": "#', '"$ref": "#/$defs/root'))
    return part


def follow(path: str, root: Schema) -> Any:
    """What a `$ref` points at, or None."""
    target: Any = {"#": root}
    for part in path.split("/"):
        key = unquote(part).replace("~1", "/").replace("~0", "~")
        if isinstance(target, list) and re.fullmatch("[0-9]{1,6}", key):
            target = target[int(key)] if int(key) < len(target) else None
        else:
            target = target.get(key) if isinstance(target, dict) else None
    return target


def _without_irregular_patterns(value: Any) -> Any:
    if isinstance(value, list):
        return list(map(_without_irregular_patterns, value))
    if not isinstance(value, dict):
        return value
    return {
        key: _without_irregular_patterns(item)
        for key, item in value.items()
        if not (key == "pattern" and isinstance(item, str) and _IRREGULAR.search(item))
    }
