"""/v1/chat/completions."""

from collections.abc import Iterator
from typing import Any, Literal

from pelton.v1.common_pb2 import TokenLogprobs
from pelton.v1.text_pb2 import GenerateRequest, GenerateResponse, ToolChoice
from pelton_tokenizer.http.body import JsonObject
from pelton_tokenizer.http.exchange import HttpError
from pelton_tokenizer.http.openai.body import Alternatives, GenerationBody, MaxTokens
from pelton_tokenizer.http.openai.conversation import Conversation, FunctionEntry
from pelton_tokenizer.http.openai.reply import Reply, floored


class ChatBody(GenerationBody, Conversation):
    max_completion_tokens: MaxTokens = None
    logprobs: bool = False
    top_logprobs: Alternatives = 0
    tool_choice: Literal["auto", "none", "required"] | FunctionEntry = "auto"
    parallel_tool_calls: bool = True
    echo: Literal[False] = False
    add_special_tokens: Literal[False] = False

    def requests(self) -> list[GenerateRequest]:
        chat = self.chat()
        chat.single_tool_call = not self.parallel_tool_calls
        if isinstance(self.tool_choice, FunctionEntry):
            if not self.tool_choice.function.name:
                raise HttpError("tool_choice.function.name is empty", param="tool_choice")
            chat.forced_tool = self.tool_choice.function.name
        elif self.tool_choice != "auto":
            chat.tool_choice = ToolChoice.Value(f"TOOL_CHOICE_{self.tool_choice.upper()}")
        request = self._request(chat=chat)
        if self.max_completion_tokens is not None:
            request.params.max_tokens = self.max_completion_tokens
        if self.logprobs:
            request.params.logprobs = self.top_logprobs
        elif self.top_logprobs:
            raise HttpError("top_logprobs needs logprobs to be true", param="top_logprobs")
        return [request]


class ChatReply(Reply):
    id_prefix, whole_object, chunk_object = "chatcmpl", "chat.completion", "chat.completion.chunk"
    _body: ChatBody

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self._calls_sent = [0] * len(self._prompts)

    def chunks(self, pieces: list[GenerateResponse]) -> Iterator[JsonObject]:
        for piece in pieces:
            # The role goes alone: OpenAI's SDK counts a first chunk's log probabilities twice.
            if piece.index not in self._begun:
                first = not self._begun
                [opening] = super().chunks([GenerateResponse(index=piece.index)])
                yield opening | self._prompt_token_ids(0) if first else opening
            yield from super().chunks([piece])

    def whole(self, completions: list[GenerateResponse]) -> JsonObject:
        return super().whole(completions) | self._prompt_token_ids(0)

    def _content(self, piece: GenerateResponse, first: bool) -> JsonObject:
        message: JsonObject = {"role": "assistant"} if first else {}
        if first or piece.text:
            message["content"] = piece.text or (None if piece.tool_calls else "")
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
