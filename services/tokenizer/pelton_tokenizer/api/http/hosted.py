"""Tools that a provider runs or defines, such as web search. They are left out."""

import re
from functools import cached_property
from typing import Any

from pydantic import model_validator

from pelton_tokenizer.api.http.body import Body

_KNOWN = re.compile(
    "web_search|web_fetch|file_search|tool_search|code_interpreter|code_execution|image_generation"
    "|computer|local_shell|shell|bash|apply_patch|text_editor|memory|mcp|advisor"
)
_OWN_TYPES = ("function", "custom", "namespace", "allowed_tools")
_DEFINITIONS = {"function", "parameters", "input_schema"}


def is_hosted(tool: Any) -> bool:
    """A tool of an unknown type that brings a schema is more likely misspelt."""
    kind = tool.get("type") if isinstance(tool, dict) else None
    if not isinstance(kind, str) or kind in _OWN_TYPES:
        return False
    return bool(_KNOWN.match(kind)) or not tool.keys() & _DEFINITIONS


def without_hosted(tools: Any) -> Any:
    return [tool for tool in tools if not is_hosted(tool)] if isinstance(tools, list) else tools


class WithTools(Body):
    """A body whose `tools` are only the caller's own."""

    hosted_tools: list[Any] = []

    @model_validator(mode="before")
    @classmethod
    def _set_hosted_aside(cls, fields: Any) -> Any:
        if not isinstance(fields, dict):
            return fields
        tools, choice = fields.get("tools"), fields.get("tool_choice")
        hosted = list(filter(is_hosted, tools)) if isinstance(tools, list) else []
        if isinstance(choice, dict) and isinstance(kind := choice.get("type"), str):
            names = [tool.get("name") for tool in hosted] if kind == "tool" else []
            if _KNOWN.match(kind) or choice.get("name") in names:
                name = str(choice.get("name", kind))[:40]
                raise ValueError(f"tool_choice forces {name!r}, but pelton hosts no tools")
        return (
            fields | ({"tools": without_hosted(tools)} if hosted else {}) | {"hosted_tools": hosted}
        )

    @cached_property
    def left_out(self) -> set[str]:
        """The log never has a caller's own text, so it names only the types that are known."""
        types = (_KNOWN.match(tool["type"]) for tool in self.hosted_tools)
        return {known[0] if known else "hosted_tool" for known in types}
