"""The bodies of /tokenize and /detokenize."""

from typing import Annotated

from pydantic import Field

from pelton.v1.text_pb2 import Chat, GenerateRequest
from pelton_tokenizer.api.http.body import Body, Ids
from pelton_tokenizer.api.http.exchange import HttpError
from pelton_tokenizer.api.http.openai.body import FOREIGN_FIELDS
from pelton_tokenizer.api.http.openai.conversation import Conversation, Message
from pelton_tokenizer.limits import MAX_MESSAGES


class TokenizeBody(Conversation):
    unsupported = FOREIGN_FIELDS

    prompt: str | None = None
    messages: Annotated[list[Message], Field(max_length=MAX_MESSAGES, fail_fast=True)] = []
    add_special_tokens: bool = True

    def request(self) -> GenerateRequest:
        if (self.prompt is None) == (not self.messages):
            raise HttpError("give either prompt or messages")
        if self.prompt is None:
            request = GenerateRequest(chat=Chat())
            self.fill(request.chat)
            return request
        return GenerateRequest(prompt=self.prompt, no_start_token=not self.add_special_tokens)


class DetokenizeBody(Body):
    unsupported = FOREIGN_FIELDS

    tokens: Ids
    skip_special_tokens: bool = False
