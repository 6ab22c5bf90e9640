"""/v1/chat/completions."""

from collections.abc import Iterator
from itertools import chain
from typing import Annotated, Any, Literal

from pydantic import Field

from pelton.v1.common_pb2 import TokenLogprobs
from pelton.v1.text_pb2 import Chat, GenerateRequest, GenerateResponse
from pelton_tokenizer.api.http.body import Body, JsonObject
from pelton_tokenizer.api.http.choices import Mode, choose_tools, force_tool
from pelton_tokenizer.api.http.exchange import HttpError
from pelton_tokenizer.api.http.openai.body import Alternatives, GenerationBody, MaxTokens
from pelton_tokenizer.api.http.openai.conversation import Conversation, FunctionEntry
from pelton_tokenizer.api.http.openai.reply import ChoicesReply, floored
from pelton_tokenizer.limits import MAX_TOOLS


class AllowedTools(Body):
    mode: Literal["auto", "required"] = "auto"
    tools: Annotated[list[FunctionEntry], Field(max_length=MAX_TOOLS, fail_fast=True)]


class AllowedChoice(Body):
    type: Literal["allowed_tools"]
    allowed_tools: AllowedTools


class PredictedPart(Body):
    text: str


class Prediction(Body):
    content: str | Annotated[list[PredictedPart], Field(fail_fast=True)]

    def text(self) -> str:
        content = self.content
        return content if isinstance(content, str) else "".join(part.text for part in content)


class ChatBody(GenerationBody, Conversation):
    max_completion_tokens: MaxTokens = None
    logprobs: bool = False
    top_logprobs: Alternatives = 0
    tool_choice: Mode | FunctionEntry | AllowedChoice = "auto"
    reasoning_format: Literal["auto", "deepseek", "parsed", "none", "raw"] | None = None
    parallel_tool_calls: bool = True
    prediction: Prediction | None = None
    echo: Literal[False] = False
    add_special_tokens: Literal[False] = False

    def requests(self) -> list[GenerateRequest]:
        request = self._request(chat=Chat())
        self.fill(chat := request.chat)
        chat.single_tool_call = not self.parallel_tool_calls
        if self.reasoning_format is not None:
            chat.split_reasoning = self.reasoning_format not in ("none", "raw")
        match self.tool_choice:
            case FunctionEntry(function=function):
                force_tool(chat, function.name, "tool_choice.function.name")
            case AllowedChoice(allowed_tools=allowed):
                choose_tools(chat, allowed.mode, [tool.function.name for tool in allowed.tools])
            case mode:
                choose_tools(chat, mode)
        if self.max_completion_tokens is not None:
            request.params.max_tokens = self.max_completion_tokens
        if self.prediction:
            request.prediction = self.prediction.text()
        if self.logprobs:
            request.params.logprobs = self.top_logprobs
        elif self.top_logprobs:
            raise HttpError("top_logprobs needs logprobs to be true", param="top_logprobs")
        return [request]


class ChatReply(ChoicesReply):
    id_prefix, whole_object, chunk_object = "chatcmpl", "chat.completion", "chat.completion.chunk"
    _body: ChatBody

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self._calls_sent = [0] * len(self._prompts)

    def chunks(self, pieces: list[GenerateResponse]) -> Iterator[JsonObject]:
        chunks = super().chunks(pieces)
        return (
            chunks if len(self._begun) == len(self._prompts) else chain(self._roles(pieces), chunks)
        )

    def _roles(self, pieces: list[GenerateResponse]) -> Iterator[JsonObject]:
        """A role goes alone: OpenAI's SDK counts a first chunk's log probabilities twice."""
        for piece in pieces:
            if piece.index not in self._begun:
                ids = {} if self._begun else self._prompt_token_ids(0)
                [opening] = super().chunks([GenerateResponse(index=piece.index)])
                yield opening | ids

    def whole(self, completions: list[GenerateResponse]) -> JsonObject:
        return super().whole(completions) | self._prompt_token_ids(0)

    def _content(self, piece: GenerateResponse, first: bool) -> JsonObject:
        message: JsonObject = {"role": "assistant"} if first else {}
        if first or piece.text:
            message["content"] = piece.text or (None if piece.tool_calls else "")
        if piece.reasoning:
            message["reasoning_content"] = piece.reasoning
        for call in piece.tool_calls:
            function = {"name": call.name, "arguments": call.arguments}
            entry: JsonObject = {"id": call.id, "type": "function", "function": function}
            if self._body.stream:
                entry["index"] = self._calls_sent[piece.index]
                self._calls_sent[piece.index] += 1
            message.setdefault("tool_calls", []).append(entry)
        logprobs = None
        if self._body.logprobs:
            logprobs = {"content": map(self._position, piece.logprobs)}
        return {"delta" if self._body.stream else "message": message, "logprobs": logprobs}

    def _position(self, position: TokenLogprobs) -> JsonObject:
        top = list(map(self._token, position.top_token_ids, position.top_logprobs))
        return {**self._token(position.token_id, position.logprob), "top_logprobs": top}

    def _token(self, id: int, logprob: float) -> JsonObject:
        spelling = list(self._vocabulary.token_bytes(id))
        return {"token": self._token_name(id), "logprob": floored(logprob), "bytes": spelling}
