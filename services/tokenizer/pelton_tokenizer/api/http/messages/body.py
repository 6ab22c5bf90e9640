"""The bodies of /v1/messages and /v1/messages/count_tokens."""

from itertools import groupby
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, model_validator

from pelton.v1.text_pb2 import Chat, GenerateRequest
from pelton_tokenizer.api.http.body import Body, JsonText, Uint32, only
from pelton_tokenizer.api.http.choices import choose_tools, force_tool
from pelton_tokenizer.api.http.dialect import CallBody
from pelton_tokenizer.api.http.hosted import WithTools
from pelton_tokenizer.api.http.messages.errors import ThreadRefusal
from pelton_tokenizer.api.http.parts import (
    ChatDraft,
    Content,
    ContentField,
    WithParts,
    joined,
    said,
)
from pelton_tokenizer.limits import MAX_MESSAGES, MAX_STOPS, MAX_TOOL_CALLS, MAX_TOOLS

_BILLING_HEADER = "x-anthropic-billing-header"  # new in every call, so no prefix would ever match
_FAILED = "[The tool failed.]"
_OWN_BLOCKS = ("text", "thinking", "redacted_thinking", "tool_use", "tool_result")


class Block(Body):
    type: str
    text: str = ""
    thinking: str = ""
    id: str = ""
    name: str = ""
    input: JsonText = ""
    tool_use_id: str = ""
    content: ContentField = Content()
    is_error: bool = False

    @model_validator(mode="before")
    @classmethod
    def _read_as_part(cls, block: Any) -> Any:
        if isinstance(block, dict) and block.get("type") not in _OWN_BLOCKS:
            return {"type": "part", "content": block}
        return block

    def result(self) -> Content:
        """No template has a place for `is_error`."""
        parts = [said(_FAILED)] if self.is_error else []
        return joined([*parts, self.content] if self.content.text else parts)


def _as_blocks(content: Any) -> Any:
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


Blocks = Annotated[
    list[Block], Field(max_length=MAX_TOOL_CALLS, fail_fast=True), BeforeValidator(_as_blocks)
]


class Turn(Body):
    role: Literal["user", "assistant", "system"]
    content: Blocks


def _placed(blocks: list[Block], place: str, is_new: bool = True) -> list[Block]:
    for index, block in enumerate(blocks):
        inner = ".content" if block.type == "tool_result" else ""
        block.content = block.content.within(f"{place}[{index}]{inner}", is_new)
    return blocks


def _add_turn(draft: ChatDraft, role: str, blocks: list[Block]) -> None:
    """Results become messages of their own, before whatever the user says beside them."""
    results = [block for block in blocks if block.type == "tool_result"]
    for result in results:
        draft.add("tool", result.result(), tool_call_id=result.tool_use_id)
    parts = []
    for block in blocks:
        text = block.text
        if role == "system" and text.startswith(_BILLING_HEADER):
            text = text.partition("\n")[2]
        if block.type == "part" or (block.type == "text" and text):
            parts.append(said(text) if text else block.content)
        elif block.type == "redacted_thinking":
            draft.left_out.add(block.type)
    if role != "assistant":
        if parts or (role == "user" and not results):
            draft.add(role, joined(parts))
        return
    reasoning = "\n".join(block.thinking for block in blocks if block.thinking)
    message = draft.add(role, joined(parts), reasoning=reasoning)
    for block in blocks:
        if block.type == "tool_use":
            message.tool_calls.add(id=block.id, name=block.name, arguments=block.input)


class ToolDefinition(Body):
    type: Annotated[str, only("custom")] = "custom"
    name: str
    description: str = ""
    input_schema: JsonText = ""
    strict: bool = False


class ToolUse(Body):
    type: Literal["auto", "any", "tool", "none"]
    name: str = ""
    disable_parallel_tool_use: bool = False


class ThinkingOptions(Body):
    type: Literal["enabled", "adaptive", "between_tools", "disabled"]
    budget_tokens: Uint32 | None = None


class OutputFormat(Body):
    type: Literal["json_schema"]
    content: JsonText = Field(alias="schema")


class OutputOptions(Body):
    effort: str = ""
    format: OutputFormat | None = None


class CountBody(CallBody, WithTools, WithParts):
    unsupported = {"compaction": (), "container": (), "mcp_servers": ([],)}

    messages: Annotated[list[Turn], Field(max_length=MAX_MESSAGES, fail_fast=True)]
    system: Blocks = []
    tools: Annotated[list[ToolDefinition], Field(max_length=MAX_TOOLS, fail_fast=True)] = []
    tool_choice: ToolUse = ToolUse(type="auto")
    thinking: ThinkingOptions | None = None
    output_config: OutputOptions = OutputOptions()
    chat_template_kwargs: JsonText = ""
    thread: Any = None

    def fill(self, chat: Chat) -> None:
        if self.thread:
            raise ThreadRefusal
        choice = self.tool_choice
        chat.MergeFrom(
            Chat(
                single_tool_call=choice.disable_parallel_tool_use,
                template_variables=self.chat_template_kwargs,
                reasoning_effort=self.output_config.effort,
                continue_final_message=bool(self.messages)
                and self.messages[-1].role == "assistant",
            )
        )
        draft = ChatDraft(chat, self)
        _add_turn(draft, "system", _placed(self.system, "system"))
        # Turns of one role are joined, as Anthropic does. One that was refused before does not
        # refuse the last.
        for role, group in groupby(enumerate(self.messages), lambda each: each[1].role):
            turns, blocks = dict(group), []
            last = max(turns)
            for index, turn in turns.items():
                blocks += _placed(turn.content, f"messages[{index}].content", index == last)
            _add_turn(draft, role, blocks)
        for tool in self.tools:
            fields = tool.model_dump(include={"name", "description", "strict"})
            chat.tools.add(parameters=tool.input_schema, **fields)
        if choice.type == "tool":
            force_tool(chat, choice.name, "tool_choice.name")
        else:
            choose_tools(chat, "required" if choice.type == "any" else choice.type)
        if thinking := self.thinking:
            on = thinking.type in ("enabled", "adaptive")
            chat.reasoning_effort = (self.output_config.effort or "auto") if on else "none"
            if thinking.budget_tokens is not None:
                chat.reasoning_budget = thinking.budget_tokens
        draft.finish("messages")

    def requests(self) -> list[GenerateRequest]:
        request = GenerateRequest(chat=Chat())
        self.fill(request.chat)
        return [request]


class MessagesBody(CountBody):
    max_tokens: Uint32
    stop_sequences: Annotated[list[str], Field(max_length=MAX_STOPS)] = []
    output_format: OutputFormat | None = None  # the older place of output_config.format

    def requests(self) -> list[GenerateRequest]:
        format = self.output_config.format or self.output_format
        params = {"max_tokens": self.max_tokens, "json_schema": format.content if format else None}
        request = self._new_request(params, chat=Chat(), stop=self.stop_sequences)
        self.fill(request.chat)
        return [request]
