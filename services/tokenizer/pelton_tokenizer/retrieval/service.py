"""Embed and Rerank, as the gRPC and HTTP adapters call them."""

import struct
from collections.abc import Callable, Iterator

from pelton.v1.engine_pb2 import Pooling
from pelton.v1.retrieval_pb2 import EmbedRequest, Ranked, RerankRequest, RerankResponse
from pelton_common.errors import Code, RequestError
from pelton_common.retrieval import EMBED, RERANK
from pelton_tokenizer.limits import MAX_INPUTS, MAX_SALT_CHARS, check_limit
from pelton_tokenizer.pipeline import Pipeline
from pelton_tokenizer.retrieval.call import Pooled, PoolingCall, packed
from pelton_tokenizer.retrieval.inputs import Input, InputBuilder
from pelton_tokenizer.telemetry.record import CallRecord


async def embed(
    pipeline: Pipeline, request: EmbedRequest, record: CallRecord
) -> tuple[Iterator[bytes], Pooled]:
    """Each vector is little-endian float32."""
    builder = _builder(pipeline, EMBED)
    if request.texts and request.token_ids:
        raise RequestError("the request has both texts and token_ids: give only one")
    count = _check_count("inputs", len(request.texts) or len(request.token_ids))
    if request.token_ids and request.options.WhichOneof("instruction"):
        raise RequestError("token_ids take no prompt: put its tokens before them")

    def shared() -> Pooling:
        skipped = builder.unpooled_tokens(request)
        return Pooling(dimensions=request.dimensions, skipped_tokens=skipped)

    pooled = await _run(pipeline, request, record, lambda n: builder.of_texts(request, n), shared)
    size = len(pooled.values) // count
    return (pooled.values[at : at + size] for at in range(0, count * size, size)), pooled


async def rerank(pipeline: Pipeline, request: RerankRequest, record: CallRecord) -> RerankResponse:
    builder = _builder(pipeline, RERANK)
    count = _check_count("documents", len(request.documents))
    if len(request.queries) not in (1, count):
        raise RequestError(
            f"there are {len(request.queries)} queries for {count} documents: give one for all, "
            "or one for each"
        )
    pooled = await _run(pipeline, request, record, lambda n: builder.of_pairs(request, n), Pooling)
    scores = struct.unpack(f"<{count}f", pooled.values)
    best = sorted(range(count), key=lambda index: -scores[index])[: request.top_n or count]
    results = [Ranked(index=index, score=scores[index]) for index in best]
    return RerankResponse(results=results, usage=pooled.usage, fingerprint=pooled.fingerprint)


def _builder(pipeline: Pipeline, task: str) -> InputBuilder:
    pipeline.require(task)
    assert pipeline.prompts.inputs
    return pipeline.prompts.inputs


def _check_count(what: str, count: int) -> int:
    if not count:
        raise RequestError(f"there are no {what}, but a call needs at least one")
    check_limit(f"the number of {what}", count, MAX_INPUTS)
    return count


async def _run(
    pipeline: Pipeline,
    request: EmbedRequest | RerankRequest,
    record: CallRecord,
    inputs: Callable[[int], Iterator[Input]],
    shared: Callable[[], Pooling],
) -> Pooled:
    """`inputs` takes the model's limit of tokens. Every input is checked before any runs."""
    check_limit("the length of cache_salt", len(request.options.cache_salt), MAX_SALT_CHARS)
    with pipeline.opened(PoolingCall(pipeline.link, record)) as call:
        engine = await pipeline.link.wait_ready()
        if engine.task != pipeline.prompts.task:
            message = f"the engine serves another model, {engine.model}: give both the same --model"
            raise RequestError(message, Code.FAILED_PRECONDITION)
        if isinstance(request, EmbedRequest):
            check_limit("dimensions", request.dimensions, engine.dimensions)
        # A query is copied for each document.
        copies = len(request.documents) if isinstance(request, RerankRequest) else 0
        packs = await pipeline.compute(
            request.ByteSize() + 16 * copies,
            lambda: packed(inputs(engine.max_context), engine.max_texts, shared()),
        )
        return await call.run(packs, request.options)
