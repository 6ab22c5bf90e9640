"""The body of /v1/responses."""

import json
import re
from functools import cached_property
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from pelton.v1.text_pb2 import Chat, ChatMessage, GenerateRequest
from pelton_tokenizer.api.http.body import Body, JsonText, Uint32, only
from pelton_tokenizer.api.http.choices import Mode, choose_tools, output_schema
from pelton_tokenizer.api.http.dialect import CallBody
from pelton_tokenizer.api.http.exchange import HttpError
from pelton_tokenizer.api.http.hosted import WithTools, without_hosted
from pelton_tokenizer.api.http.parts import ChatDraft, Content, ContentField, WithParts, hosted_step
from pelton_tokenizer.api.http.responses.tools import FlatTool, ToolEntry, flat_name, flatten
from pelton_tokenizer.chat.tools import INPUT
from pelton_tokenizer.limits import MAX_MESSAGES, MAX_TOOL_CALLS, MAX_TOOLS

_CALLS = ("function_call", "custom_tool_call")
_RESULTS = ("function_call_output", "custom_tool_call_output")
_HOSTED_STEP = re.compile(r"\w+_(call|output)|mcp_\w+")
_STATELESS = "pelton keeps no state, so send the whole history in input"


class Item(Body):
    type: Annotated[str, only("message", "reasoning", *_CALLS, *_RESULTS)] = "message"
    role: Literal["user", "assistant", "system", "developer"] | None = None
    content: ContentField = Content()
    summary: ContentField = Content()
    call_id: str = ""
    namespace: str = ""
    name: str = ""
    arguments: JsonText = ""
    input: str = ""
    output: ContentField = Content()

    @model_validator(mode="before")
    @classmethod
    def _show_hosted_step(cls, item: Any) -> Any:
        kind = item.get("type") if isinstance(item, dict) else None
        if isinstance(kind, str) and _HOSTED_STEP.fullmatch(kind) and kind not in _CALLS + _RESULTS:
            return {"role": "assistant", "content": hosted_step(item)}
        return item

    @model_validator(mode="after")
    def _check_role(self) -> Self:
        if self.type == "message" and self.role is None:
            raise ValueError(f"role is missing. If this refers to a stored item: {_STATELESS}")
        return self

    def add_to(self, draft: ChatDraft, place: str) -> None:
        chat = draft.chat
        if self.type in _RESULTS:
            draft.add("tool", self.output.within(f"{place}.output"), tool_call_id=self.call_id)
        elif self.type in _CALLS:
            custom = self.type == "custom_tool_call"
            _turn(chat).tool_calls.add(
                id=self.call_id,
                name=flat_name(self.namespace, self.name),
                arguments=json.dumps({INPUT: self.input}) if custom else self.arguments,
            )
        elif self.type == "reasoning":
            if reasoning := self.content.text or self.summary.text:
                turn = _turn(chat)
                turn.reasoning = "\n".join(filter(None, [turn.reasoning, reasoning]))
        elif self.role == "assistant":
            turn = _turn(chat)
            turn.content = "\n".join(filter(None, [turn.content, draft.text(self.content)]))
        else:
            role = "user" if self.role == "user" else "system"
            draft.add(role, self.content.within(f"{place}.content"))


def _turn(chat: Chat) -> ChatMessage:
    """The assistant's items in a row are one message."""
    if chat.messages and chat.messages[-1].role == "assistant":
        return chat.messages[-1]
    return chat.messages.add(role="assistant")


def _as_items(input: Any) -> Any:
    return [{"role": "user", "content": input}] if isinstance(input, str) else input


class Choice(Body):
    type: Annotated[str, only("function", "custom", "namespace", "allowed_tools")]
    namespace: str = ""
    name: str = ""
    mode: Literal["auto", "required"] = "auto"
    tools: Annotated[
        list["Choice"], Field(max_length=MAX_TOOLS, fail_fast=True), BeforeValidator(without_hosted)
    ] = []

    def names(self, offered: dict[str, FlatTool]) -> list[str]:
        """A name that matches no tool is kept, to be refused."""
        name = flat_name(self.namespace, self.name)
        if name in offered:
            return [name]
        whole_namespace = self.type == "namespace"
        return [
            tool.name
            for tool in offered.values()
            if name == (tool.namespace if whole_namespace else tool.entry.name)
        ] or [name]


class TextFormat(Body):
    type: Literal["text", "json_object", "json_schema"] = "text"
    content: JsonText | None = Field(default=None, alias="schema")
    strict: bool = False


class TextOptions(Body):
    format: TextFormat = TextFormat()


class ReasoningOptions(Body):
    effort: str = ""


class ResponsesBody(CallBody, WithTools, WithParts):
    unsupported = {
        "background": (False,),
        "context_management": ([],),
        "prompt": (),
        "top_logprobs": (0,),
        "truncation": ("disabled",),
    }

    input: Annotated[
        list[Item],
        Field(max_length=MAX_MESSAGES + MAX_TOOL_CALLS, fail_fast=True),
        BeforeValidator(_as_items),
    ] = []
    instructions: str | None = None
    tools: Annotated[list[ToolEntry], Field(max_length=MAX_TOOLS, fail_fast=True)] = []
    tool_choice: Mode | Choice = "auto"
    parallel_tool_calls: bool = True
    text: TextOptions = TextOptions()
    reasoning: ReasoningOptions = ReasoningOptions()
    reasoning_budget: Uint32 | None = None
    max_output_tokens: Uint32 | None = None
    include: Annotated[list[str], Field(fail_fast=True)] = []
    chat_template_kwargs: JsonText = ""
    previous_response_id: Any = None
    conversation: Any = None

    @cached_property
    def offered(self) -> dict[str, FlatTool]:
        return {tool.name: tool for tool in flatten(self.tools)}

    def requests(self) -> list[GenerateRequest]:
        for name in ("previous_response_id", "conversation"):
            if getattr(self, name):
                raise HttpError(f"{name} is not supported: {_STATELESS}", param=name)
        if "message.output_text.logprobs" in self.include:
            raise HttpError("include: only chat completions give logprobs", param="include")
        if not self.input:
            raise HttpError("input is missing or empty", param="input")
        format = self.text.format
        schema = output_schema(format.type, format.content, format.strict, "text.format")
        params = {"max_tokens": self.max_output_tokens, "json_schema": schema}
        request = self._new_request(params, chat=Chat())
        self._fill(request.chat)
        return [request]

    def _fill(self, chat: Chat) -> None:
        chat.MergeFrom(
            Chat(
                tools=[tool.tool() for tool in flatten(self.tools)],
                single_tool_call=not self.parallel_tool_calls,
                template_variables=self.chat_template_kwargs,
                reasoning_effort=self.reasoning.effort,
                reasoning_budget=self.reasoning_budget,
            )
        )
        if self.instructions:
            chat.messages.add(role="system", content=self.instructions)
        draft = ChatDraft(chat, self)
        for index, item in enumerate(self.input):
            item.add_to(draft, f"input[{index}]")
        choice = self.tool_choice
        if isinstance(choice, str):
            choose_tools(chat, choice)
        elif choice.type == "allowed_tools":
            names = [name for tool in choice.tools for name in tool.names(self.offered)]
            choose_tools(chat, choice.mode, names)
        else:
            choose_tools(chat, "required", choice.names(self.offered))
            chat.single_tool_call = True
        draft.finish("input")
