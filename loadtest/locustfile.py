"""Users who chat through TextService, or embed or rerank through RetrievalService."""

import random
from collections.abc import Generator

import grpc

from loadtest.user import METADATA, PeltonUser, Refused, channels
from pelton.v1 import common_pb2, retrieval_pb2, retrieval_pb2_grpc, text_pb2, text_pb2_grpc

_QUERY_WORDS = 12


class TextUser(PeltonUser):
    host = "127.0.0.1:50051"

    def begin_conversation(self, system_prompt: str) -> None:
        channel = random.choice(channels(self.host))
        self.stub = text_pb2_grpc.TextServiceStub(channel)
        self.retrieval = retrieval_pb2_grpc.RetrievalServiceStub(channel)
        self.chat = text_pb2.Chat()
        if system_prompt:
            self.chat.messages.add(role="system", content=system_prompt)

    def ask(self, question: str, params: common_pb2.SamplingParams) -> Generator[int, None, None]:
        try:
            if self.scenario.task == "generate":
                yield from self._chat(question, params)
            else:
                yield self._retrieve(question).prompt_tokens
        except grpc.RpcError as error:
            raise Refused(error.code().name) from None

    def _retrieve(self, question: str) -> retrieval_pb2.RetrievalUsage:
        texts = [self.scenario.question() for _ in range(self.scenario.texts)]
        options = retrieval_pb2.RetrievalOptions(truncate=True)
        if self.scenario.task == "embed":
            request = retrieval_pb2.EmbedRequest(texts=texts, options=options)
            return self.retrieval.Embed(request, metadata=METADATA).usage
        query = " ".join(question.split()[:_QUERY_WORDS])
        pairs = retrieval_pb2.RerankRequest(queries=[query], documents=texts, options=options)
        return self.retrieval.Rerank(pairs, metadata=METADATA).usage

    def _chat(self, question: str, params: common_pb2.SamplingParams) -> Generator[int, None, None]:
        self.chat.messages.add(role="user", content=question)
        request = text_pb2.GenerateRequest(chat=self.chat, params=params)
        call = self.stub.Generate(request, metadata=METADATA)
        pieces = []
        try:
            for response in call:
                pieces.append(response.text)
                yield len(response.token_ids)
        finally:
            call.cancel()
        self.chat.messages.add(role="assistant", content="".join(pieces))
