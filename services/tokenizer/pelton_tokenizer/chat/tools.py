"""A chat's tools: what the template is shown, and what the reply may or must call."""

import json
import re
import secrets
from dataclasses import dataclass
from typing import Any

from pelton.v1.text_pb2 import Chat, Tool, ToolCall, ToolChoice
from pelton_common.errors import RequestError
from pelton_common.json_text import parse_json
from pelton_tokenizer.limits import MAX_CONVERTED_CHARS, check_limit

Schema = dict[str, Any]

INPUT = "input"  # the one argument of a tool that takes free-form text
INPUT_SCHEMA = {
    "type": "object",
    "properties": {INPUT: {"type": "string"}},
    "required": [INPUT],
    "additionalProperties": False,
}
_NO_ARGUMENTS = {"type": "object", "properties": {}, "additionalProperties": False}
_NAME = re.compile(r"[\w.:/-]{1,128}", re.ASCII)


@dataclass(frozen=True, slots=True)
class Function:
    name: str
    description: str
    parameters: Schema  # as given, so possibly empty
    strict: bool  # a keyword that cannot be enforced is refused, not passed over
    held: bool  # a grammar holds its arguments to the schema
    input_grammar: str

    @property
    def schema(self) -> Schema:
        return {"type": "object", **(self.parameters or _NO_ARGUMENTS)}


@dataclass(frozen=True, slots=True)
class Offer:
    shown: list[Function]
    callable: dict[str, Function]
    required: bool
    single: bool
    # Those that may be called where no grammar looks: in a thought, or without the opening tag.
    unguarded: frozenset[str]

    @property
    def needs_grammar(self) -> bool:
        narrowed = 0 < len(self.callable) < len(self.shown)
        return narrowed or any(function.held for function in self.callable.values())


def read_offer(chat: Chat, is_constrained: bool) -> Offer:
    if chat.tool_choice not in ToolChoice.values():
        raise RequestError(f"tool_choice is {chat.tool_choice}, which is no ToolChoice")
    required = bool(chat.forced_tool) or chat.tool_choice == ToolChoice.TOOL_CHOICE_REQUIRED
    functions: dict[str, Function] = {}
    for index, tool in enumerate(chat.tools):
        if not _NAME.fullmatch(tool.name) or tool.name in functions:
            raise RequestError(
                f"tools[{index}].name is {tool.name[:130]!r}, but must be unique "
                "and have 1 to 128 letters, digits or _ . : / -"
            )
        functions[tool.name] = _function(tool, index, required)

    names = [chat.forced_tool] if chat.forced_tool else chat.allowed_tools or functions
    if chat.tool_choice == ToolChoice.TOOL_CHOICE_NONE and not required:
        names = []
    if required and not names:
        raise RequestError("tool_choice requires a call, but tools is empty")
    for name in names:
        if name not in functions:
            kind = "forced" if chat.forced_tool else "allowed"
            raise RequestError(f"the {kind} tool {name[:130]!r} is not among tools")
        if functions[name].held and functions[name].schema["type"] != "object":
            raise RequestError(f"the parameters of tool {name} must be a schema of type object")
    single = chat.single_tool_call or bool(chat.forced_tool)
    callable = {name: functions[name] for name in names}
    unguarded = frozenset(name for name in names if not (is_constrained or callable[name].held))
    return Offer([*functions.values()], callable, required, single, unguarded)


def new_call(name: str, arguments: Any) -> ToolCall:
    """Raises ValueError unless these make a call."""
    if not name or not isinstance(arguments, dict):
        raise ValueError("not a call")
    text = json.dumps(arguments, ensure_ascii=False, allow_nan=False)
    return ToolCall(
        id=f"call_{secrets.token_hex(12)}",
        name=name,
        arguments=text.encode(errors="backslashreplace").decode(),  # half a character stays escaped
    )


def parse_object(text: str, field: str, max_depth: int = 64) -> dict[str, Any]:
    try:
        value = parse_json(text or "{}", max_depth)
    except ValueError as error:
        raise RequestError(f"{field} is {error}") from None
    if not isinstance(value, dict):
        raise RequestError(f"{field} must be a JSON object")
    return value


def _function(tool: Tool, index: int, required: bool) -> Function:
    if tool.input_grammar and tool.parameters:
        raise RequestError(f"tools[{index}] has both parameters and input_grammar: give one")
    what = f"the length of tools[{index}].input_grammar"
    check_limit(what, len(tool.input_grammar), MAX_CONVERTED_CHARS)
    given = parse_object(tool.parameters, f"tools[{index}].parameters")
    parameters = INPUT_SCHEMA if tool.input_grammar else given
    held = required or tool.strict or bool(tool.input_grammar)
    return Function(tool.name, tool.description, parameters, tool.strict, held, tool.input_grammar)
