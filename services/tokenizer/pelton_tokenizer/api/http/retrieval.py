"""The bodies and replies of OpenAI's embeddings, Cohere's and Jina's rerank, and vLLM's score."""

import base64
import struct
import time
from collections.abc import Iterator
from typing import Annotated, Any, ClassVar, Literal

from pydantic import AliasChoices, BeforeValidator, Field

from pelton.v1.retrieval_pb2 import (
    EmbedRequest,
    RerankRequest,
    RerankResponse,
    RetrievalOptions,
    RetrievalUsage,
)
from pelton.v1.text_pb2 import TokenIds
from pelton_common.retrieval import EMBED, RERANK
from pelton_tokenizer.api.http.body import Body, Ids, JsonObject
from pelton_tokenizer.api.http.exchange import HttpError
from pelton_tokenizer.limits import MAX_INPUTS
from pelton_tokenizer.pipeline import Pipeline
from pelton_tokenizer.retrieval import service
from pelton_tokenizer.telemetry.record import CallRecord

Count = Annotated[int, Field(ge=1, lt=2**32)]
_LIMITED = Field(max_length=MAX_INPUTS, fail_fast=True)
_PROMPT_NAMES = {"query": "query", "search_query": "query"}
_PROMPT_NAMES |= dict.fromkeys(("document", "passage", "search_document"), "document")


def _as_texts(given: Any) -> Any:
    """One text stands for a list of one, and an object with a `text` for that text."""
    texts = given if isinstance(given, list) else [given]
    return [each.get("text", each) if isinstance(each, dict) else each for each in texts]


def _as_inputs(given: Any) -> Any:
    if isinstance(given, list) and any(isinstance(each, int | list) for each in given[:1]):
        raise ValueError(
            "token IDs are not taken here, since LangChain sends those of another vocabulary. Give "
            "it check_embedding_ctx_length=False, or send this model's own IDs as token_ids"
        )
    return _as_texts(given)


def _as_lists(given: Any) -> Any:
    return [given] if isinstance(given, list) and given and isinstance(given[0], int) else given


Texts = Annotated[list[str], _LIMITED, BeforeValidator(_as_texts)]


class RetrievalBody(Body):
    task: ClassVar[str] = RERANK
    unsupported = {
        "messages": (),
        "add_special_tokens": (True,),
        "truncation_side": ("right",),
        "truncation_direction": ("right", "Right"),
        "normalize": (),
        "use_activation": (),
        "raw_scores": (),
        "embed_dtype": ("float32",),
        "endianness": ("little", "native"),
        "embedding_type": ("float",),
        "late_chunking": (False,),
        "rank_fields": (["text"],),
        "max_chunks_per_doc": (1,),
    }

    model: str = ""
    prompt_name: str | None = None
    instruction: str | None = None
    truncate: Annotated[
        Literal[True, False, "END", "NONE"],
        Field(validation_alias=AliasChoices("truncate", "truncation")),
    ] = False
    truncate_prompt_tokens: Annotated[int, Field(ge=-1, lt=2**32)] = 0
    priority: Annotated[int, Field(ge=-(2**63), lt=2**63)] = 0
    cache_salt: str = ""

    async def answer(self, pipeline: Pipeline, size: int, record: CallRecord) -> JsonObject:
        """`size` is that of the body."""
        raise NotImplementedError

    def _options(self, implied_name: str | None = None) -> RetrievalOptions:
        if self.prompt_name is not None and self.instruction is not None:
            raise HttpError("give only one of prompt_name and instruction", param="instruction")
        options = RetrievalOptions(
            truncate=self.truncate in (True, "END") or self.truncate_prompt_tokens == -1,
            max_tokens=max(0, self.truncate_prompt_tokens),
            priority=self.priority,
            cache_salt=self.cache_salt,
        )
        if self.instruction is not None:
            options.prompt = self.instruction
        elif name := self.prompt_name or implied_name:
            options.prompt_name = name
        return options


class EmbeddingsBody(RetrievalBody):
    task = EMBED

    input: Annotated[list[str], _LIMITED, BeforeValidator(_as_inputs)] = []
    token_ids: Annotated[list[Ids], _LIMITED, BeforeValidator(_as_lists)] = []
    input_type: (
        Literal["query", "search_query", "document", "passage", "search_document"] | None
    ) = None
    dimensions: Count | None = None
    encoding_format: Literal["float", "base64"] = "float"

    async def answer(self, pipeline: Pipeline, size: int, record: CallRecord) -> JsonObject:
        request = await pipeline.parse(size, self._request)
        vectors, pooled = await service.embed(pipeline, request, record)
        return {
            "object": "list",
            "data": self._data(vectors),
            "usage": _usage(pooled.usage),
            "system_fingerprint": pooled.fingerprint,
        }

    def _request(self) -> EmbedRequest:
        return EmbedRequest(
            texts=self.input,
            token_ids=[TokenIds(ids=ids) for ids in self.token_ids],
            dimensions=self.dimensions or 0,
            options=self._options(_PROMPT_NAMES.get(self.input_type or "")),
        )

    def _data(self, vectors: Iterator[bytes]) -> Iterator[JsonObject]:
        for index, vector in enumerate(vectors):
            if self.encoding_format == "base64":
                embedding: object = base64.b64encode(vector).decode()
            else:
                embedding = struct.unpack(f"<{len(vector) // 4}f", vector)
            yield {"object": "embedding", "index": index, "embedding": embedding}


class RerankBody(RetrievalBody):
    query: str
    documents: Texts
    top_n: Annotated[int, Field(ge=0, lt=2**32)] = 0
    max_tokens_per_doc: Count | None = None
    return_documents: bool = True

    async def answer(self, pipeline: Pipeline, size: int, record: CallRecord) -> JsonObject:
        options = self._options()
        options.truncate |= self.max_tokens_per_doc is not None
        request = RerankRequest(
            queries=[self.query],
            documents=self.documents,
            top_n=self.top_n,
            max_document_tokens=self.max_tokens_per_doc or 0,
            options=options,
        )
        response = await service.rerank(pipeline, request, record)
        results = (
            {"index": each.index, "relevance_score": each.score}
            | ({"document": {"text": self.documents[each.index]}} if self.return_documents else {})
            for each in response.results
        )
        return {"results": results, **_facts(response)}


class RerankV2Body(RerankBody):
    return_documents: bool = False


class ScoreBody(RetrievalBody):
    text_1: Annotated[Texts, Field(validation_alias=AliasChoices("text_1", "queries", "data_1"))]
    text_2: Annotated[Texts, Field(validation_alias=AliasChoices("text_2", "documents", "data_2"))]

    async def answer(self, pipeline: Pipeline, size: int, record: CallRecord) -> JsonObject:
        request = RerankRequest(queries=self.text_1, documents=self.text_2, options=self._options())
        response = await service.rerank(pipeline, request, record)
        results = sorted(response.results, key=lambda each: each.index)
        data = ({"object": "score", "index": each.index, "score": each.score} for each in results)
        return {"object": "list", "created": int(time.time()), "data": data, **_facts(response)}


ROUTES: dict[str, type[RetrievalBody]] = {
    "/v1/embeddings": EmbeddingsBody,
    "/rerank": RerankBody,
    "/v1/rerank": RerankBody,
    "/v2/rerank": RerankV2Body,
    "/score": ScoreBody,
    "/v1/score": ScoreBody,
}


def _facts(response: RerankResponse) -> JsonObject:
    return {"usage": _usage(response.usage), "system_fingerprint": response.fingerprint}


def _usage(usage: RetrievalUsage) -> JsonObject:
    return {
        "prompt_tokens": usage.prompt_tokens,
        "total_tokens": usage.prompt_tokens,
        "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
    }
