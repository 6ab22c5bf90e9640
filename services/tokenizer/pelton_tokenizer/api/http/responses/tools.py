"""Function, namespace and custom tools, as the flat list of functions that a Chat has."""

import json
from collections.abc import Iterator
from typing import Annotated, Literal, NamedTuple, Self

from pydantic import Field, model_validator

from pelton.v1.text_pb2 import Tool
from pelton_tokenizer.api.http.body import Body, JsonObject, only
from pelton_tokenizer.chat.grammar.builder import regex
from pelton_tokenizer.chat.tools import INPUT, INPUT_SCHEMA
from pelton_tokenizer.limits import MAX_TOOLS


class InputFormat(Body):
    type: Literal["text", "grammar"]
    syntax: Literal["lark", "regex"] = "lark"
    definition: str = ""

    @model_validator(mode="after")
    def _check_definition(self) -> Self:
        if self.type == "grammar" and not self.definition:
            raise ValueError("definition is missing")
        return self


class ToolEntry(Body):
    type: Annotated[str, only("function", "custom", "namespace")]
    name: str
    description: str = ""
    parameters: JsonObject = {}
    strict: bool = False
    format: InputFormat = InputFormat(type="text")
    tools: Annotated[list["ToolEntry"], Field(max_length=MAX_TOOLS, fail_fast=True)] = []

    def echo(self) -> JsonObject:
        given = self.model_dump(mode="json", exclude_unset=True)
        return {"description": "", **given} if self.type == "namespace" else given


class FlatTool(NamedTuple):
    namespace: str
    entry: ToolEntry
    preface: str  # what is said of the namespace, with its first tool only

    @property
    def name(self) -> str:
        return flat_name(self.namespace, self.entry.name)

    def tool(self) -> Tool:
        entry, format = self.entry, self.entry.format
        notes = [self.preface, entry.description]
        if entry.type != "custom":
            parameters = json.dumps(entry.parameters, ensure_ascii=False) * bool(entry.parameters)
            tool = Tool(parameters=parameters, strict=entry.strict)
        elif format.type == "text":
            tool = Tool(parameters=json.dumps(INPUT_SCHEMA), strict=True)
        else:
            lark = format.definition
            tool = Tool(input_grammar=lark if format.syntax == "lark" else f"start: {regex(lark)}")
            notes.append(f"`{INPUT}` must follow this {format.syntax} grammar:\n{lark}")
        tool.name, tool.description = self.name, "\n\n".join(filter(None, notes))
        return tool


def flat_name(namespace: str, name: str) -> str:
    return f"{namespace}.{name}" if namespace else name


def flatten(entries: list[ToolEntry], namespace: str = "", preface: str = "") -> Iterator[FlatTool]:
    for entry in entries:
        if entry.type == "namespace":
            yield from flatten(entry.tools, flat_name(namespace, entry.name), entry.description)
        else:
            yield FlatTool(namespace, entry, preface)
            preface = ""
