"""Gives arguments the types that their schema declares, however it is composed."""

import json
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any, TypeVar

from pelton_tokenizer.chat.calls.literals import Bare, whole_value
from pelton_tokenizer.chat.grammar.schemas import follow, given_values, type_name
from pelton_tokenizer.chat.tools import Schema

T = TypeVar("T")

_ENOUGH_VALUES = 64  # of an enum, to show its types
_OF_STRINGS = {"pattern", "minLength", "maxLength"}


class BareText(str):
    """A value that was written without quotes, so that only the schema can say what it is."""


class ArgumentTypes:
    def __init__(self, root: Schema, visits: int) -> None:
        """After so many `visits` to parts of the schema, values keep their own types."""
        self.root, self._visits_left = root, visits

    def fit(self, value: Any, schema: Any) -> Any:
        """A value changes its type only where the schema bars its own, and nothing is lost."""
        names = self._names(schema)
        if isinstance(value, str):
            value = _read(value, names)
        if isinstance(value, Bare):
            own = value.value
            wants_text = "string" in names and own is not None and not _is_among(own, names)
            return value.spelling if wants_text else own
        if isinstance(value, dict):
            return {k: self.fit(item, self._member(schema, k, value)) for k, item in value.items()}
        if isinstance(value, list):
            return [self.fit(item, self._item(schema, at)) for at, item in enumerate(value)]
        return value

    def declares(self, key: str) -> bool:
        return self._member(self.root, key, {}) is not None

    def _member(self, schema: Any, key: str, others: Mapping[str, Any]) -> Any:
        """None if nothing is said of it. The `others` may choose among a union's options."""

        def own(entry: Schema) -> Any:
            if key in (properties := _mapping(entry, "properties")):
                return properties[key]
            # A caller's pattern is never run, so any of them may be the one.
            further = [*_mapping(entry, "patternProperties").values()]
            further += filter(None, [_mapping(entry, "additionalProperties")])
            return _any_of(further)

        return self._fold(schema, own, _all_of, _any_of, others)

    def _item(self, schema: Any, index: int) -> Any:
        def own(entry: Schema) -> Any:
            first = entry.get("prefixItems", entry.get("items"))
            if isinstance(first, list) and index < len(first):
                return first[index]
            return _mapping(entry, "items") or None

        return self._fold(schema, own, _all_of, _any_of, {})

    def _names(self, schema: Any) -> set[str]:
        """Empty if the schema does not say."""
        return (
            self._fold(schema, _declared, _common, _either, {})
            or self._fold(schema, _implied, _common, _either, {})
            or set()
        )

    def _fold(
        self,
        schema: Any,
        own: Callable[[Schema], T | None],
        all_of: Callable[[list[T]], T],
        any_of: Callable[[list[T | None]], T | None],
        others: Mapping[str, Any],
    ) -> T | None:
        """Joins what each part of a schema says by itself. None is for saying nothing."""
        known: dict[int, T | None] = {}

        def visit(entry: Any) -> T | None:
            self._visits_left -= 1
            if not isinstance(entry, dict) or self._visits_left < 0:
                return None
            if id(entry) not in known:
                known[id(entry)] = None  # which ends a cycle
                parts = filter(None, [self._target(entry), *self._listed(entry, "allOf")])
                said = [own(entry), *map(visit, parts)]
                branches = [entry.get("then"), entry.get("else")] if "if" in entry else []
                for options in self._listed(entry, "anyOf"), self._listed(entry, "oneOf"), branches:
                    chosen = [each for each in options if self._may_hold(each, others)]
                    said.append(any_of([*map(visit, chosen or options)]) if options else None)
                found = [each for each in said if each is not None]
                known[id(entry)] = all_of(found) if found else None
            return known[id(entry)]

        return visit(schema)

    def _may_hold(self, option: Any, members: Mapping[str, Any]) -> bool:
        """False if a member's text is not the one by which this option of a union is known."""
        self._visits_left -= len(members)
        if not isinstance(option, dict) or self._visits_left < 0:
            return True
        properties = _mapping(self._target(option) or option, "properties")
        for key, value in members.items():
            listed = given_values(_mapping(properties, key))
            is_tag = len(listed) == 1 and isinstance(listed[0], str)
            if is_tag and isinstance(value, str) and value != listed[0]:
                return False
        return True

    def _listed(self, entry: Schema, keyword: str) -> list[Any]:
        parts = entry.get(keyword)
        return parts[: max(0, self._visits_left)] if isinstance(parts, list) else []

    def _target(self, entry: Schema) -> Schema | None:
        target = follow(path, self.root) if isinstance(path := entry.get("$ref"), str) else None
        return target if isinstance(target, dict) else None


def _read(text: str, names: set[str]) -> Any:
    """What this text spells, if that is what the schema wants."""
    is_bare = isinstance(text, BareText)
    with suppress(ValueError):
        if names and "string" not in names:
            value = whole_value(text)
            if is_bare and isinstance(value, str):
                return _read(value, names)
            if is_bare or _is_among(_plain(value), names):
                return value
        elif is_bare and names != {"string"}:
            # Text would do too, so it takes JSON, or a word as Qwen3-Coder's template has it.
            word = text.strip()
            own = Bare(word).value if word in ("True", "False", "None") else json.loads(word)
            if not isinstance(own, str) and (not names or _is_among(own, names)):
                return whole_value(text)
    return str(text)


def _plain(value: Any) -> Any:
    return value.value if isinstance(value, Bare) else value


def _is_among(value: Any, names: set[str]) -> bool:
    is_whole = isinstance(value, float) and value.is_integer()
    return type_name(value) in names or (is_whole and "integer" in names)


def _declared(entry: Schema) -> set[str] | None:
    given = entry.get("type")
    names = {str(name).lower() for name in (given if isinstance(given, list) else [given]) if name}
    names = names or set(map(type_name, given_values(entry)[:_ENOUGH_VALUES]))
    if "number" in names:
        names.add("integer")
    if names and entry.get("nullable") is True:
        names.add("null")
    return names or None


def _implied(entry: Schema) -> set[str] | None:
    return _declared(entry) or ({"string"} if entry.keys() & _OF_STRINGS else None)


def _mapping(entry: Schema, keyword: str) -> Schema:
    return value if isinstance(value := entry.get(keyword), dict) else {}


def _common(names: list[set[str]]) -> set[str]:
    return set.intersection(*names)


def _either(names: list[set[str] | None]) -> set[str] | None:
    return None if None in names else set().union(*filter(None, names))


def _all_of(schemas: list[Any]) -> Any:
    return schemas[0] if len(schemas) == 1 else {"allOf": schemas}


def _any_of(schemas: list[Any]) -> Any:
    """An option that lacks the member cannot be the one that is meant."""
    said = [each for each in schemas if each is not None]
    return {"anyOf": said} if said else None
