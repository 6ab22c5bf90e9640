"""Builds the requests of `embed` and `rerank`, and sends many texts in several calls."""

from collections.abc import Awaitable, Callable, Iterable, Sequence
from typing import Any, TypedDict

import grpc

from pelton.errors import Error
from pelton.many import side_by_side
from pelton.requests import given_options
from pelton.retries import Retries
from pelton.v1.retrieval_pb2 import EmbedRequest, EmbedResponse, RerankRequest, RetrievalOptions

Text = str | Sequence[int]  # IDs are taken as they are
Vector = list[float]  # each value is exactly a float32

CONCURRENCY = 8  # calls
_CALL_TEXTS = 128
_CALL_SIZE = 128 << 10  # characters, or IDs


class _Options(TypedDict, total=False):
    """The fields of RetrievalOptions. None leaves one unset."""

    prompt_name: str | None
    prompt: str | None
    truncate: bool | None
    max_tokens: int | None
    priority: int | None
    cache_salt: str | None
    timeout: float | None  # each call's deadline, in seconds


class EmbedOptions(_Options, total=False):
    dimensions: int | None
    progress: bool  # whether texts that take several calls show a bar


class RerankOptions(_Options, total=False):
    top_n: int | None
    max_document_tokens: int | None


def embed_requests(texts: Iterable[Text], options: EmbedOptions) -> list[EmbedRequest]:
    fields = given_options(options, EmbedOptions)
    fields.pop("progress", None)
    dimensions, shared = fields.pop("dimensions", 0), _shared(fields)
    requests: list[EmbedRequest] = []
    size = 0
    for index, text in enumerate(_not_one(texts)):
        if not hasattr(text, "__len__"):
            raise TypeError(f"input {index} is {text!r:.40}, but must be a string or a list of IDs")
        size += len(text)
        if not requests or index - requests[-1].first_index == _CALL_TEXTS or size > _CALL_SIZE:
            requests.append(EmbedRequest(dimensions=dimensions, options=shared, first_index=index))
            size = len(text)
        if isinstance(text, str):
            requests[-1].texts.append(text)
        else:
            requests[-1].token_ids.add(ids=text)
    return requests


def rerank_request(query: str, documents: Iterable[str], options: RerankOptions) -> RerankRequest:
    fields = given_options(options, RerankOptions)
    own = {name: fields.pop(name, 0) for name in ("top_n", "max_document_tokens")}
    return RerankRequest(
        queries=[query], documents=_not_one(documents), options=_shared(fields), **own
    )


def vectors_in(response: EmbedResponse) -> list[Vector]:
    return [embedding.values[:] for embedding in response.embeddings]


async def embed_many(
    requests: Sequence[EmbedRequest],
    sends: Sequence[Callable[[EmbedRequest], Awaitable[EmbedResponse]]],
    retries: Retries,
    progress: bool,
) -> list[Vector]:
    """The first failure raises, since an index with a gap is of no use."""
    from tqdm.auto import tqdm  # slow to import

    last = requests[-1]
    vectors: list[Vector] = [[]] * (last.first_index + len(last.texts) + len(last.token_ids))
    fingerprints = set()

    async def run(number: int) -> None:
        request = requests[number]
        response = await retries.call(lambda: sends[number % len(sends)](request))
        fingerprints.add(response.fingerprint)
        if len(fingerprints) > 1:
            message = "servers with different weights or settings answered, so the vectors differ"
            raise Error(grpc.StatusCode.UNAVAILABLE, message)
        first, count = request.first_index, len(response.embeddings)
        vectors[first : first + count] = vectors_in(response)
        bar.update(count)

    with tqdm(total=len(vectors), unit="text", disable=not progress) as bar:
        await side_by_side(run, range(len(requests)), CONCURRENCY)
    return vectors


def _shared(fields: dict[str, Any]) -> RetrievalOptions:
    if fields.keys() >= {"prompt", "prompt_name"}:
        raise ValueError("give only one of prompt and prompt_name")
    return RetrievalOptions(**fields)


def _not_one(texts: Iterable[Any]) -> Iterable[Any]:
    if isinstance(texts, str):
        raise TypeError("give a list of texts, not one string")
    return texts
