"""OpenAI's messages and tools, as a Chat."""

from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from pelton.v1.text_pb2 import Chat
from pelton_tokenizer.http.body import Body, JsonText
from pelton_tokenizer.limits import (
    MAX_MESSAGES,
    MAX_TOOLS,
)


def _joined_text(content: Any) -> Any:
    if not isinstance(content, list):
        return content
    for part in content:
        kind = part.get("type") if isinstance(part, dict) else None
        if kind != "text":
            raise ValueError(f"a part of type {str(kind)[:40]} is not supported: only text is")
        if not isinstance(part.get("text"), str):
            raise ValueError("a text part needs a string in `text`")
    return "\n".join(part["text"] for part in content)


class Function(Body):
    name: str
    description: str = ""
    parameters: JsonText = ""
    arguments: JsonText = ""


class FunctionEntry(Body):
    """A tool, a call of one, or the choice of one."""

    id: str = ""
    type: Literal["function"] = "function"
    function: Function


class Message(Body):
    role: str
    content: Annotated[str, BeforeValidator(_joined_text)] = ""
    name: str = ""
    tool_calls: Annotated[list[FunctionEntry], Field(fail_fast=True)] = []
    tool_call_id: str = ""

    @model_validator(mode="after")
    def _check_content(self) -> Self:
        if self.role != "assistant" and "content" not in self.model_fields_set:
            raise ValueError("content is missing, which only an assistant's may be")
        return self


class Conversation(Body):
    messages: Annotated[list[Message], Field(max_length=MAX_MESSAGES, fail_fast=True)]
    tools: Annotated[list[FunctionEntry], Field(max_length=MAX_TOOLS)] = []
    chat_template_kwargs: JsonText = ""

    def chat(self) -> Chat:
        chat = Chat(template_variables=self.chat_template_kwargs)
        for message in self.messages:
            added = chat.messages.add(
                role="system" if message.role == "developer" else message.role,
                content=message.content,
                name=message.name,
                tool_call_id=message.tool_call_id,
            )
            for call in message.tool_calls:
                function = call.function
                added.tool_calls.add(id=call.id, name=function.name, arguments=function.arguments)
        for tool in self.tools:
            chat.tools.add(**tool.function.model_dump(exclude={"arguments"}))
        return chat
