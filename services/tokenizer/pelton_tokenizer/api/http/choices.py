"""What every dialect lets a caller choose: the tools to call, and a schema for the answer."""

import json
from typing import Literal

from pelton.v1.text_pb2 import Chat, ToolChoice
from pelton_tokenizer.api.http.exchange import HttpError
from pelton_tokenizer.chat.grammar.schemas import DOUBTFUL_KEYWORD, loosened, parse_schema

Mode = Literal["auto", "none", "required"]

_CHOICES = {
    "auto": ToolChoice.TOOL_CHOICE_UNSPECIFIED,
    "none": ToolChoice.TOOL_CHOICE_NONE,
    "required": ToolChoice.TOOL_CHOICE_REQUIRED,
}


def choose_tools(chat: Chat, mode: Mode, allowed: list[str] | None = None) -> None:
    if allowed == [] and mode == "required":
        raise HttpError("tool_choice requires a call, but allows no tool", param="tool_choice")
    chat.tool_choice = _CHOICES["none" if allowed == [] else mode]
    chat.allowed_tools.extend(allowed or ())


def force_tool(chat: Chat, name: str, field: str) -> None:
    if not name:
        raise HttpError(f"{field} is empty", param="tool_choice")
    chat.forced_tool = name


def output_schema(kind: str, schema: str | None, strict: bool, field: str) -> str | None:
    """`kind` is OpenAI's type of format. Unless `strict`, what can be enforced is."""
    if kind == "text":
        return None
    if not schema:
        if kind == "json_schema":
            raise HttpError(f"{field} is missing its schema", param=field.partition(".")[0])
        return '{"type": "object"}'
    if strict or not DOUBTFUL_KEYWORD.search(schema):
        return schema
    return json.dumps(loosened(parse_schema(schema, field)), ensure_ascii=False)
