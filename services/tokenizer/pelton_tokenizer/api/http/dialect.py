"""What a dialect gives the routes: a body that makes requests, and a reply made of pieces."""

from collections.abc import Iterable
from typing import Annotated, Any

from pydantic import Field

from pelton.v1.common_pb2 import SamplingParams
from pelton.v1.text_pb2 import GenerateRequest, GenerateResponse
from pelton_common.errors import RequestError
from pelton_tokenizer.api.http.body import Body, Float32, JsonObject
from pelton_tokenizer.generation import Generation
from pelton_tokenizer.text.vocabulary import Vocabulary


class CallBody(Body):
    model: str = ""
    stream: bool = False
    cache_salt: str = ""
    priority: Annotated[int, Field(ge=-(2**63), lt=2**63)] = 0
    temperature: Float32 | None = None
    top_p: Float32 | None = None
    top_k: Annotated[int, Field(ge=-1, lt=2**32)] | None = None
    seed: Annotated[int, Field(ge=-(2**63), lt=2**64)] | None = None

    def requests(self) -> list[GenerateRequest]:
        raise NotImplementedError

    def _new_request(self, params: JsonObject, **fields: Any) -> GenerateRequest:
        params = params | {
            "priority": self.priority,
            "temperature": self.temperature,
            "top_p": self.top_p,
            "top_k": None if self.top_k is None else max(0, self.top_k),
            "seed": None if self.seed is None else self.seed % 2**64,
        }
        return GenerateRequest(
            params=SamplingParams(**params), cache_salt=self.cache_salt, **fields
        )


class Reply:
    def __init__(
        self, body: Any, id: str, model: str, vocabulary: Vocabulary, generation: Generation
    ) -> None:
        self._body, self._id, self._model = body, id, model
        self._vocabulary, self._generation = vocabulary, generation

    def whole(self, completions: list[GenerateResponse]) -> JsonObject:
        raise NotImplementedError

    def chunks(self, pieces: list[GenerateResponse]) -> Iterable[JsonObject]:
        raise NotImplementedError

    def last_chunks(self) -> Iterable[JsonObject]:
        return ()

    def idle_chunk(self, index: int) -> JsonObject:
        """Says nothing, but shows clients and proxies that this completion is still being made."""
        raise NotImplementedError

    def failure_chunks(self, error: RequestError, body: JsonObject) -> Iterable[JsonObject]:
        """`body` is what an unstreamed reply would have been."""
        return [body]
