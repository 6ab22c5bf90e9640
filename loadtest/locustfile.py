"""Users who chat through TextService."""

import random
from collections.abc import Generator

import grpc

from loadtest.user import METADATA, PeltonUser, Refused, channels
from pelton.v1 import common_pb2, text_pb2, text_pb2_grpc


class TextUser(PeltonUser):
    host = "127.0.0.1:50051"

    def begin_conversation(self, system_prompt: str) -> None:
        self.stub = text_pb2_grpc.TextServiceStub(random.choice(channels(self.host)))
        self.chat = text_pb2.Chat()
        if system_prompt:
            self.chat.messages.add(role="system", content=system_prompt)

    def ask(self, question: str, params: common_pb2.SamplingParams) -> Generator[int, None, None]:
        self.chat.messages.add(role="user", content=question)
        request = text_pb2.GenerateRequest(chat=self.chat, params=params)
        call = self.stub.Generate(request, metadata=METADATA)
        pieces = []
        try:
            for response in call:
                pieces.append(response.text)
                yield len(response.token_ids)
        except grpc.RpcError as error:
            raise Refused(error.code().name) from None
        finally:
            call.cancel()
        self.chat.messages.add(role="assistant", content="".join(pieces))
