"""The engine's requests for one call of Embed or Rerank."""

import asyncio
from array import array
from collections import deque
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from pelton.v1.common_pb2 import SamplingParams
from pelton.v1.engine_pb2 import Command, Pooling
from pelton.v1.retrieval_pb2 import RetrievalOptions, RetrievalUsage
from pelton_common.errors import RequestError
from pelton_tokenizer.engine_client.job import Call, Job
from pelton_tokenizer.engine_client.link import EngineLink
from pelton_tokenizer.limits import MAX_RETRIEVAL_TOKENS
from pelton_tokenizer.retrieval.inputs import Input
from pelton_tokenizer.telemetry.record import CallRecord

_PACK_TOKENS = 8192
_OPEN_JOBS = 256  # of a call, so that it takes only a small part of the engine's queue


@dataclass(slots=True)
class Pack:
    """Texts that share a request. A request each would cost more than an encoder's GPU takes."""

    ids: "array[int]" = field(default_factory=lambda: array("I"))
    pooling: Pooling = field(default_factory=Pooling)


class Pooled(NamedTuple):
    values: bytes  # little-endian float32, text after text
    usage: RetrievalUsage
    fingerprint: str


def packed(inputs: Iterable[Input], max_texts: int, shared: Pooling) -> list[Pack]:
    packs: list[Pack] = []
    tokens = 0
    for ids, second_start in inputs:
        if (tokens := tokens + len(ids)) > MAX_RETRIEVAL_TOKENS:
            raise RequestError(
                f"the inputs have more than the limit of {MAX_RETRIEVAL_TOKENS} tokens in all: "
                "send them in several calls"
            )
        is_full = packs and len(packs[-1].pooling.lengths) == max_texts
        if not packs or is_full or len(packs[-1].ids) + len(ids) > _PACK_TOKENS:
            packs.append(Pack())
            packs[-1].pooling.CopyFrom(shared)
        packs[-1].ids.fromlist(ids)
        packs[-1].pooling.lengths.append(len(ids))
        packs[-1].pooling.second_starts.append(second_start)
    return packs


class PoolingCall:
    def __init__(self, link: EngineLink, record: CallRecord) -> None:
        self._link, self._record = link, record
        self._jobs: deque[Job] = deque()
        self._news = asyncio.Event()
        self._failure: RequestError | None = None

    async def run(self, packs: Sequence[Pack], options: RetrievalOptions) -> Pooled:
        call = Call("", options.cache_salt, self._record.traceparent)
        params = SamplingParams(priority=options.priority)
        waiting, parts, usage = deque(packs), [], RetrievalUsage()
        while waiting or self._jobs:
            if self._failure:
                raise self._failure
            while waiting and len(self._jobs) < _OPEN_JOBS:
                job = _PoolingJob(waiting.popleft(), params, call, self._news)
                self._jobs.append(job)
                self._record.add(job.times)
                self._link.start(job)
            self._news.clear()
            if (output := self._jobs[0].take()) is None:
                await self._news.wait()
                continue
            tokens = len(self._jobs.popleft().prompt_ids)
            self._record.started(tokens, output.cached_tokens, output.queue_seconds)
            usage.prompt_tokens += tokens
            usage.cached_tokens += output.cached_tokens
            parts.append(output.vectors)
        assert call.weights
        return Pooled(b"".join(parts), usage, call.weights.fingerprint)

    def fail(self, error: RequestError) -> None:
        self._failure = error
        self._news.set()

    def close(self) -> None:
        while self._jobs:
            self._link.cancel(self._jobs.pop())


class _PoolingJob(Job):
    def __init__(self, pack: Pack, params: SamplingParams, call: Call, news: asyncio.Event) -> None:
        super().__init__(pack.ids, params, 0, call, news.set)
        self._pooling = pack.pooling

    def start_command(self) -> Command:
        command = super().start_command()
        command.start.pooling.CopyFrom(self._pooling)
        return command
