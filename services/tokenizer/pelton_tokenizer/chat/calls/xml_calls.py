"""Calls written as <function=name><parameter=key>value</parameter></function>.

Nothing in a value is escaped, so a file can show these very tags. A value ends at the tag that
balances its own. Only if there is none is it taken as left open.
"""

import re
from typing import Any

from pelton_tokenizer.chat.calls.argument_types import BareText
from pelton_tokenizer.chat.calls.held import NAME, Call, Ending, Found, HeldText
from pelton_tokenizer.chat.calls.literals import whole_value
from pelton_tokenizer.chat.grammar import schemas
from pelton_tokenizer.chat.tools import Function

XML_OPENING = "<function="
_CALL_TAGS = ("<tool_call>", "</tool_call>")
_FUNCTION = rf"""<function(?:=| name=) ?["']?({NAME})["']? ?(?:>|(?=\n))"""
_PARAMETER = r"<parameter(?:=| name=)(?:[^<>\n]+>|\w+(?=\n))"
_END = "</parameter>"
_CALL_START = rf"{_FUNCTION}\s*(?:{_PARAMETER}|</function>|{_END}|\{{)"
_BRACKETS = re.compile(f"{_PARAMETER}|{_END}")


def read_xml_calls(held: HeldText, start: int) -> Found:
    """All from here on, since only the reply's end shows that no value goes on."""
    return _Reader(held, start).read()


class _Reader:
    def __init__(self, held: HeldText, start: int) -> None:
        self._held, self._text, self._start = held, held.text, start
        self._opening, self._closing = opening, closing = tuple(map(held.tag, _CALL_TAGS))
        self._next_call = rf"\s*(?:{opening}|<function[= ])"
        self._after_value = rf"\s*(?:{_PARAMETER}|</function>|{closing}|\Z)|{self._next_call}"
        self._value_ends = re.compile(
            rf"(?P<closed>{_END}(?={self._after_value}))|(?P<parameter>{_PARAMETER})"
            rf"|(?P<call>{_CALL_START})"
            rf"|</function>(?=\s*(?:{closing}|<function[= ]|{held.own_end}))"
            rf"|{closing}(?={self._next_call}|\s*{held.own_end})"
        )

    def read(self) -> Found:
        held, text, at = self._held, self._text, self._start
        if held.ending is Ending.OPEN:
            return self._read_first()
        self._balance()
        pieces: list[str | Call] = []
        heads = re.compile(
            rf"(?P<opened>(?:{self._opening}\s*+)++)?(?={_CALL_START})|{self._opening}\s*<"
        )
        while head := heads.search(text, at):
            try:
                piece, end = self._call(head.start(), head.end(), bool(head["opened"]))
            except ValueError:
                break
            pieces += [text[at : head.start()], piece]
            at = end
        pieces.append(text[at:])
        called = False
        for piece in pieces:
            if isinstance(piece, Call):
                called = True
            elif called and piece.count(_END) > len(re.findall(_PARAMETER, piece)):
                raise ValueError("a value went on after what looked like its end")
        return pieces, len(text)

    def _read_first(self) -> Found:
        """If only one call is wanted, the start of a second is taken as the reply's end."""
        held = self._held
        at = held.skip(rf"{self._opening}\s*", self._start)
        if held.offer.single and at > self._start:
            self._balance()
            call, end = self._call(self._start, at, True)
            if held.match(rf"\s*{self._opening}\Z", end):
                return [call], end
        raise ValueError("it is too early to say")

    def _balance(self) -> None:
        self._closings: dict[int, int] = {}  # by where the value starts
        waiting = []
        for tag in _BRACKETS.finditer(self._text, self._start):
            if tag[0] != _END:
                waiting.append(tag.end())
            elif waiting:
                self._closings[waiting.pop()] = tag.start()

    def _call(self, start: int, at: int, is_opened: bool) -> tuple[str | Call, int]:
        held = self._held
        if not (head := held.match(_FUNCTION, at)):
            raise ValueError("not a function")
        name = held.name(head[1])
        arguments, at = self._arguments(held.offer.callable.get(name), head.end())
        inner = held.skip(r"(\s*</function>)+", at)
        end = held.skip(rf"(\s*{self._closing})+", inner)
        is_last = held.match(rf"{self._next_call}|\s*{held.own_end}", end)
        if end == at and not is_last:
            raise ValueError("the function is left open")
        if not is_opened and not (name in held.offer.unguarded and (end > inner or is_last)):
            return self._text[start:end], end  # an example in prose
        return held.call(name, arguments, start), end

    def _arguments(self, function: Function | None, at: int) -> tuple[Any, int]:
        held = self._held
        if held.match(r"\s*\{", at):
            literals = held.literals(at)
            return literals.value(), literals.at
        values: dict[str, str] = {}
        while tag := held.match(rf"\s*({_PARAMETER})", at):
            key = _key(tag[1])
            end, at = self._value_end(function, tag.end())
            value = self._text[tag.end() : end].removeprefix("\n").removesuffix("\n")
            self._check(value)
            if values.setdefault(key, value) != value:
                raise ValueError("a parameter has two values")
        if not values:
            at = held.skip(rf"\s*{_END}", at)
        spelled = {key: held.markers.spelled(value) for key, value in values.items()}
        return _as_arguments(function, spelled), at

    def _check(self, value: str) -> None:
        """A closing tag too many would have balanced one too few."""
        opened = len(re.findall("<parameter[^<>\n]*>", value))
        if value.endswith(f"\n{_END}") and value.count(_END) > opened:
            raise ValueError("the closing tag may be doubled, or part of the value")
        depth = 0  # of the examples in it
        next_call = re.compile(rf"(\s*+({self._closing}|{self._opening}))*+\s*+{_CALL_START}")
        for tag in re.finditer(f"(?={_CALL_START})<|</function>", value):
            if tag[0] == "</function>" and not depth and next_call.match(value, tag.end()):
                raise ValueError("the value has run into the next call")
            depth = max(0, depth - 1) if tag[0] == "</function>" else depth + 1

    def _value_end(self, function: Function | None, start: int) -> tuple[int, int]:
        """Where the value ends, and where its closing tag does."""
        end = self._closings.get(start)
        if end is not None and self._held.match(self._after_value, end + len(_END)):
            return end, end + len(_END)
        for tag in self._value_ends.finditer(self._text, start):
            if tag["closed"]:
                return tag.start(), tag.end()
            if tag["call"]:
                raise ValueError("this may be an example in the value, or the next call")
            if tag["parameter"]:
                ends_it = self._is_next_parameter(function, start, tag)
            else:  # a value on lines of its own ends with a line
                ends_it = self._text[start] != "\n" or self._text[tag.start() - 1] == "\n"
            if ends_it and self._held.ending is not Ending.ENDED:
                raise ValueError("the value's own closing tag may be yet to come")
            if ends_it:
                return tag.start(), tag.start()
        raise ValueError("the value never ends")

    def _is_next_parameter(self, function: Function | None, start: int, tag: re.Match[str]) -> bool:
        if function and function.held:  # a grammar has seen to it that every value is closed
            return False
        types = self._held.types(function.name if function else "")
        is_declared = types.declares(_key(tag[0]))
        is_on_own_line = self._text[tag.start() - 1] == "\n" or self._text.startswith(
            "\n", tag.end()
        )
        if is_on_own_line and not is_declared and types.root.get("properties"):
            raise ValueError("this may be a parameter, or text in the value")
        return is_on_own_line or (is_declared and self._text[start] != "\n")


def _key(tag: str) -> str:
    return tag.partition("=")[2].removesuffix(">").strip().strip("\"'")


def _as_arguments(function: Function | None, values: dict[str, str]) -> dict[str, Any]:
    root = function.schema if function else {}
    for key, _, required in schemas.members(root) if function else ():
        tag = f"<parameter={key}>"
        if required and key not in values and any(tag in value for value in values.values()):
            raise ValueError("a value has swallowed a parameter")
    in_json = set()
    if function and function.held:
        members = (member for each in schemas.objects(root) for member in schemas.members(each))
        in_json = {
            key
            for key, member, _ in members
            if key in values and not schemas.is_plain_text(schemas.alternatives(member, root))
        }
    return {k: whole_value(v) if k in in_json else BareText(v) for k, v in values.items()}
