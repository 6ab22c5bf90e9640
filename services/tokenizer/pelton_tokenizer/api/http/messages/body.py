"""The bodies of /v1/messages and /v1/messages/count_tokens."""

from functools import partial
from itertools import groupby
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from pelton.v1.text_pb2 import Chat, GenerateRequest
from pelton_tokenizer.api.http.body import Body, JsonText, Uint32, joined_text, only
from pelton_tokenizer.api.http.choices import choose_tools, force_tool
from pelton_tokenizer.api.http.dialect import CallBody
from pelton_tokenizer.api.http.messages.errors import ThreadRefusal
from pelton_tokenizer.limits import MAX_MESSAGES, MAX_STOPS, MAX_TOOL_CALLS, MAX_TOOLS

_BILLING_HEADER = "x-anthropic-billing-header"  # new in every call, so no prefix would ever match
_BLOCK_TYPES = ("text", "thinking", "redacted_thinking", "tool_use", "tool_result")


class Block(Body):
    type: Annotated[str, only(*_BLOCK_TYPES)]
    text: str = ""
    thinking: str = ""
    id: str = ""
    name: str = ""
    input: JsonText = ""
    tool_use_id: str = ""
    content: Annotated[str, BeforeValidator(partial(joined_text, kinds=("text",)))] = ""


def _as_blocks(content: Any) -> Any:
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


Blocks = Annotated[
    list[Block], Field(max_length=MAX_TOOL_CALLS, fail_fast=True), BeforeValidator(_as_blocks)
]


class Turn(Body):
    role: Literal["user", "assistant", "system"]
    content: Blocks


def _add_turn(chat: Chat, role: str, blocks: list[Block]) -> None:
    """Results become messages of their own, before whatever the user says beside them."""
    results = [block for block in blocks if block.type == "tool_result"]
    for result in results:
        chat.messages.add(role="tool", content=result.content, tool_call_id=result.tool_use_id)
    texts = [block.text for block in blocks if block.type == "text"]
    if role == "system":
        texts = [t.partition("\n")[2] if t.startswith(_BILLING_HEADER) else t for t in texts]
    text = "\n".join(filter(None, texts))
    if role != "assistant":
        if text or (role == "user" and not results):
            chat.messages.add(role=role, content=text)
        return
    reasoning = "\n".join(block.thinking for block in blocks if block.thinking)
    message = chat.messages.add(role=role, content=text, reasoning=reasoning)
    for block in blocks:
        if block.type == "tool_use":
            message.tool_calls.add(id=block.id, name=block.name, arguments=block.input)


class ToolDefinition(Body):
    type: Annotated[str, only("custom", why="pelton has no built-in tools")] = "custom"
    name: str
    description: str = ""
    input_schema: JsonText = ""
    strict: bool = False


class ToolUse(Body):
    type: Literal["auto", "any", "tool", "none"]
    name: str = ""
    disable_parallel_tool_use: bool = False


class ThinkingOptions(Body):
    type: Literal["enabled", "adaptive", "disabled"]
    budget_tokens: Uint32 | None = None


class OutputFormat(Body):
    type: Literal["json_schema"]
    content: JsonText = Field(alias="schema")


class OutputOptions(Body):
    effort: str = ""
    format: OutputFormat | None = None


class CountBody(CallBody):
    unsupported = {"compaction": (), "container": (), "mcp_servers": ([],)}

    messages: Annotated[list[Turn], Field(max_length=MAX_MESSAGES, fail_fast=True)]
    system: Blocks = []
    tools: Annotated[list[ToolDefinition], Field(max_length=MAX_TOOLS, fail_fast=True)] = []
    tool_choice: ToolUse = ToolUse(type="auto")
    thinking: ThinkingOptions | None = None
    output_config: OutputOptions = OutputOptions()
    chat_template_kwargs: JsonText = ""
    thread: Any = None

    def chat(self) -> Chat:
        if self.thread:
            raise ThreadRefusal
        choice = self.tool_choice
        chat = Chat(
            single_tool_call=choice.disable_parallel_tool_use,
            template_variables=self.chat_template_kwargs,
            reasoning_effort=self.output_config.effort,
            continue_final_message=bool(self.messages) and self.messages[-1].role == "assistant",
        )
        _add_turn(chat, "system", self.system)
        for role, turns in groupby(
            self.messages, lambda turn: turn.role
        ):  # as Anthropic joins them
            _add_turn(chat, role, [block for turn in turns for block in turn.content])
        for tool in self.tools:
            fields = tool.model_dump(include={"name", "description", "strict"})
            chat.tools.add(parameters=tool.input_schema, **fields)
        if choice.type == "tool":
            force_tool(chat, choice.name, "tool_choice.name")
        else:
            choose_tools(chat, "required" if choice.type == "any" else choice.type)
        if thinking := self.thinking:
            on = thinking.type != "disabled"
            chat.reasoning_effort = (self.output_config.effort or "auto") if on else "none"
            if thinking.budget_tokens is not None:
                chat.reasoning_budget = thinking.budget_tokens
        return chat


class MessagesBody(CountBody):
    max_tokens: Uint32
    stop_sequences: Annotated[list[str], Field(max_length=MAX_STOPS)] = []
    output_format: OutputFormat | None = None  # the older place of output_config.format

    def requests(self) -> list[GenerateRequest]:
        format = self.output_config.format or self.output_format
        params = {"max_tokens": self.max_tokens, "json_schema": format.content if format else None}
        return [self._new_request(params, chat=self.chat(), stop=self.stop_sequences)]
