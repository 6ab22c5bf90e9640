"""OpenAI's messages and tools, as a Chat."""

from typing import Annotated, Literal, Self

from pydantic import AliasChoices, Field, model_validator

from pelton.v1.text_pb2 import Chat
from pelton_tokenizer.api.http.body import Body, JsonText
from pelton_tokenizer.api.http.exchange import HttpError
from pelton_tokenizer.api.http.hosted import WithTools
from pelton_tokenizer.api.http.openai.body import MaxTokens
from pelton_tokenizer.api.http.parts import ChatDraft, Content, ContentField, WithParts
from pelton_tokenizer.limits import MAX_MESSAGES, MAX_TOOLS


class Function(Body):
    name: str
    description: str = ""
    parameters: JsonText = ""
    strict: bool = False
    arguments: JsonText = ""


class FunctionEntry(Body):
    """A tool, a call of one, or the choice of one."""

    id: str = ""
    type: Literal["function"] = "function"
    function: Function


class Message(Body):
    role: str
    content: ContentField = Content()
    reasoning: str = Field("", validation_alias=AliasChoices("reasoning_content", "reasoning"))
    name: str = ""
    tool_calls: Annotated[list[FunctionEntry], Field(fail_fast=True)] = []
    tool_call_id: str = ""

    @model_validator(mode="after")
    def _check_content(self) -> Self:
        if self.role != "assistant" and "content" not in self.model_fields_set:
            raise ValueError("content is missing, which only an assistant's may be")
        return self


class Conversation(WithTools, WithParts):
    messages: Annotated[list[Message], Field(max_length=MAX_MESSAGES, fail_fast=True)]
    tools: Annotated[list[FunctionEntry], Field(max_length=MAX_TOOLS)] = []
    chat_template_kwargs: JsonText = ""
    reasoning_effort: str = ""
    reasoning_budget: MaxTokens = Field(
        None, validation_alias=AliasChoices("reasoning_budget", "thinking_token_budget")
    )
    continue_final_message: bool = False
    add_generation_prompt: bool = True

    def fill(self, chat: Chat) -> None:
        """In place, since a copy of all its images would hold the GIL for long."""
        if not (self.add_generation_prompt or self.continue_final_message):
            problem = "add_generation_prompt can be false only with continue_final_message"
            raise HttpError(problem, param="add_generation_prompt")
        chat.MergeFrom(
            Chat(
                template_variables=self.chat_template_kwargs,
                reasoning_effort=self.reasoning_effort,
                reasoning_budget=self.reasoning_budget,
                continue_final_message=self.continue_final_message,
            )
        )
        draft = ChatDraft(chat, self)
        for index, message in enumerate(self.messages):
            added = draft.add(
                "system" if message.role == "developer" else message.role,
                message.content.within(f"messages[{index}].content"),
                reasoning=message.reasoning,
                name=message.name,
                tool_call_id=message.tool_call_id,
            )
            for call in message.tool_calls:
                function = call.function
                added.tool_calls.add(id=call.id, name=function.name, arguments=function.arguments)
        for tool in self.tools:
            chat.tools.add(**tool.function.model_dump(exclude={"arguments"}))
        draft.finish("messages")
