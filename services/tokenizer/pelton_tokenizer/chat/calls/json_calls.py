"""Calls written as JSON objects: {"name": ..., "arguments": {...}}."""

from contextlib import suppress
from typing import Any

from pelton_tokenizer.chat.calls.held import NAME, Call, Found, HeldText, is_flat
from pelton_tokenizer.chat.calls.literals import Bare, whole_value
from pelton_tokenizer.chat.tools import Offer

_ARGUMENT_KEYS = ("arguments", "parameters", "args", "input")
_FENCE = "```"


def json_openings(offer: Offer, before: str = "") -> tuple[str, ...]:
    """With the first letters of each name, so that other JSON is seldom held back."""
    return tuple({f'{before}{{"name": "{name[:2]}' for name in offer.unguarded})


def read_json_calls(held: HeldText, start: int, at: int, closing: str, opening: str) -> Found:
    """One or several, from `at` on. `closing` and `opening` are patterns for the tags."""
    found, end = _objects(held, at, closing, opening)
    return [held.call(name, arguments, start) for name, arguments in found], end


def read_unopened_json(held: HeldText, start: int, at: int, closing: str, opening: str) -> Found:
    """With no tag before it, a call that prose follows is only an example."""
    head = held.match(rf'\s*\{{"name":\s*"({NAME})",\s*"({"|".join(_ARGUMENT_KEYS)})"', at)
    if not head or held.name(head[1]) not in held.offer.unguarded:
        return held.as_text(start, held.skip(r"\s*.?", start))
    with suppress(ValueError):  # if it is damaged, what follows decides
        (example := held.literals(at)).value()
        if held.match(rf"\s*+(?![{{}};,\"']|{closing}|{opening}).", example.at):
            return held.as_text(start, example.at)
    found, end = _objects(held, at, closing, opening)
    closed = held.text[:end].rstrip()[-1] not in "}]"
    if not (closed or held.match(rf"\s*({opening}|{held.own_end})", end)):
        return held.as_text(start, end)
    calls: list[str | Call] = [held.call(*each, start, is_opened=False) for each in found]
    return calls, end


def _objects(
    held: HeldText, at: int, closing: str, opening: str
) -> tuple[list[tuple[Any, Any]], int]:
    fenced = held.match(rf"\s*{_FENCE}\w*", at)
    at = held.skip(r"\s*\[", fenced.end() if fenced else at)
    found = []
    while True:
        literals = held.literals(held.skip(r"\s*\{(?=\{)", at))  # Qwen2.5's prompt doubles it
        is_doubled = literals.at > at
        if not literals.take("{"):
            raise ValueError("not an object")
        name, arguments = _name_and_arguments(held, literals.members("}", may_stay_open=True))
        is_over = held.match(rf"\s*({closing}|{held.own_end})", literals.at)
        if not (literals.take("}") or (is_over and arguments and is_flat(arguments))):
            raise ValueError("the object is left open")
        if is_doubled:
            literals.take("}")
        found.append((name, arguments))
        if not (gap := held.match(r"[\s;,]*(?=\{)", literals.at)):
            break
        at = gap.end()
    at = held.skip(r"\s*;|,?\s*\]", literals.at)
    if fenced:
        at = held.skip(rf"\s*{_FENCE}", at)
    return found, held.after_arguments(arguments, at, closing, opening)


def _name_and_arguments(held: HeldText, call: dict[str, Any]) -> tuple[Any, Any]:
    """Small models copy the shape in which they were shown the tool, with its `function`."""
    match call.pop("function", None):
        case dict(inner):
            call |= inner
        case str(name):
            call.setdefault("name", name)
    name = call.pop("name", None)
    if key := next((key for key in _ARGUMENT_KEYS if key in call), None):
        arguments = call.pop(key)
        if call.keys() - {"id", "type"}:
            raise ValueError("an argument may be outside the others")
        if isinstance(arguments, Bare):
            arguments = arguments.value
        if isinstance(arguments, str):
            arguments = whole_value(arguments or "{}")
        return name, {} if arguments in (None, []) else arguments
    # The arguments stand beside the name, which must then not be one of them.
    if call.get("type") == "function":
        del call["type"]
    types = held.types(held.name(str(name)))
    if call and (types.declares("name") or not all(map(types.declares, call))):
        raise ValueError("these are not the tool's arguments")
    return name, call
