"""One GenerateTokens stream, carrying all of this worker's jobs on one engine."""

import asyncio
import logging
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress

import grpc

from pelton.v1.common_pb2 import FinishReason
from pelton.v1.engine_pb2 import (
    Cancel,
    Command,
    GenerateTokensRequest,
    GenerateTokensResponse,
    GetEngineInfoResponse,
    Output,
)
from pelton_common.errors import Code, RequestError
from pelton_tokenizer.engine_client.job import Job, other_weights
from pelton_tokenizer.engine_client.pixels import PixelSupply
from pelton_tokenizer.limits import MAX_UNREAD_TOKENS
from pelton_tokenizer.telemetry.timings import JobTimes

log = logging.getLogger(__name__)

_BATCH_BYTES = 1 << 20
_MAX_PIXEL_REQUESTS = 5  # other requests' pixels may push a job's out before it starts
# A message to a client costs about 0.1 ms, so this spacing keeps them to a tenth of a core.
_FLUSH_SECONDS_PER_JOB = 0.001
_MAX_FLUSH_SECONDS = 0.05
_CODES = {int(code): code for code in Code}


def reported_error(code: int, message: str) -> RequestError:
    return RequestError(message, _CODES.get(code, Code.INTERNAL))


class EngineStream:
    def __init__(
        self,
        call: "grpc.aio.StreamStreamCall[GenerateTokensRequest, GenerateTokensResponse]",
        on_lost: Callable[[Job], None],
        on_info: Callable[[GetEngineInfoResponse], None],
    ) -> None:
        self.retired = asyncio.Event()  # set: it takes no new jobs, and closes after its last
        self._call = call
        self._on_lost = on_lost
        self._on_info = on_info
        self._jobs: dict[int, Job] = {}
        self._cancelled: dict[int, JobTimes] = {}  # until the engine has ended them
        self._outbox: deque[Job | Command] = deque()
        self._has_work = asyncio.Event()
        self._pixels = PixelSupply(self._has_work.set)
        self._supplying: dict[int, asyncio.Task[None]] = {}  # by job, while its pixels are made
        self._unflushed: set[Job] = set()
        self._flushed_at = 0.0
        self._flush_timer: asyncio.TimerHandle | None = None

    def start(self, job: Job) -> None:
        self._jobs[job.id] = job
        self._send(job)

    def cancel(self, job: Job) -> None:
        if supplying := self._supplying.pop(job.id, None):
            supplying.cancel()
        if self._jobs.pop(job.id, None):
            if job.times.in_engine:
                self._cancelled[job.id] = job.times
            self._send(Command(request_id=job.id, cancel=Cancel()))

    def retire(self) -> None:
        self.retired.set()
        self._has_work.set()

    async def run(self) -> None:
        """Return when the stream is over, having reported each unfinished job as lost."""
        writer = asyncio.create_task(self._write())
        try:
            with suppress(grpc.RpcError):
                async for response in self._call:
                    self._dispatch(response)
        finally:
            self.retire()
            for task in (writer, *self._supplying.values()):
                task.cancel()
            self._call.cancel()
            self._flush()
            jobs, self._jobs = self._jobs, {}
            while self._cancelled:
                self._cancelled.popitem()[1].lost()
            for job in jobs.values():
                job.times.lost()
                self._on_lost(job)

    def _send(self, item: Job | Command) -> None:
        self._outbox.append(item)
        self._has_work.set()

    async def _write(self) -> None:
        with suppress(grpc.RpcError, asyncio.InvalidStateError):  # the reader sees why
            while self._jobs or self._outbox or not self.retired.is_set():
                if self._outbox:
                    await self._call.write(self._next_batch())
                elif self._pixels.has_pieces:  # second, so that no other request waits for them
                    await self._call.write(self._pixels.next_message())
                else:
                    self._has_work.clear()
                    await self._has_work.wait()
        self._call.cancel()

    def _next_batch(self) -> GenerateTokensRequest:
        batch, size = GenerateTokensRequest(), 0
        while self._outbox and size < _BATCH_BYTES:
            item = self._outbox.popleft()
            if isinstance(item, Job) and item.id not in self._jobs:
                continue  # cancelled before it was sent
            command = item.start_command() if isinstance(item, Job) else item
            batch.commands.append(command)
            size += command.ByteSize()
        return batch

    def _dispatch(self, response: GenerateTokensResponse) -> None:
        if response.HasField("info") and not self.retired.is_set():
            self._on_info(response.info)
        for output in response.outputs:
            job = self._jobs.get(output.request_id)
            if job is None:
                if output.HasField("end") and output.request_id in self._cancelled:
                    self._cancelled.pop(output.request_id).ended(output)
                continue
            if output.missing_images:
                job.times.awaits_pixels()
                self._supplying[job.id] = asyncio.create_task(self._supply(job, output))
                continue
            if output.HasField("end"):
                job.times.ended(output)
            if output.HasField("weights_version"):
                job.accepted = True
                job.times.began(output)
                if not job.call.keeps_to(output):
                    self.cancel(job)
                    job.fail(other_weights())
                    continue
            if output.HasField("end"):
                self._end(job, output)
            elif len(job.generated) - job.read_tokens > MAX_UNREAD_TOKENS:
                self._abandon(job)
            else:
                if job.generated:
                    self._unflushed.add(job)
                else:
                    job.wake()
                job.receive(output)
        spacing = min(_MAX_FLUSH_SECONDS, _FLUSH_SECONDS_PER_JOB * (len(response.outputs) - 1))
        delay = self._flushed_at + spacing - time.monotonic()
        if delay <= 0:
            self._flush()
        elif self._flush_timer is None:
            self._flush_timer = asyncio.get_running_loop().call_later(delay, self._flush)

    async def _supply(self, job: Job, refusal: Output) -> None:
        """Send the pixels that the engine lacks, and start the job again."""
        missing = set(refusal.missing_images)
        pictures = {i.message.digest: i.picture for i in job.images if i.message.digest in missing}
        job.pixel_requests += 1
        try:
            if job.pixel_requests > _MAX_PIXEL_REQUESTS:
                message = "overloaded: the engine has no room for more images; try again"
                raise RequestError(message, Code.RESOURCE_EXHAUSTED)
            await self._pixels.deliver(dict.fromkeys(pictures.values()))
        except Exception as error:
            if not isinstance(error, RequestError):
                log.exception("an image could not be decoded")
                error = RequestError("an image could not be decoded: see the log", Code.INTERNAL)
            del self._supplying[job.id]
            self.cancel(job)
            job.fail(error)
        else:
            del self._supplying[job.id]
            self._send(job)

    def _flush(self) -> None:
        if self._flush_timer is not None:
            self._flush_timer.cancel()
            self._flush_timer = None
        self._flushed_at = time.monotonic()
        for job in self._unflushed:
            job.wake()
        self._unflushed.clear()

    def _end(self, job: Job, output: Output) -> None:
        del self._jobs[job.id]
        if self.retired.is_set():
            self._has_work.set()
        reason, error = output.end.reason, output.end.error
        if reason in (FinishReason.FINISH_REASON_STOP, FinishReason.FINISH_REASON_LENGTH):
            job.receive(output)
            job.wake()
            return
        failure = reported_error(error.code, error.message)
        going_away = failure.code is Code.UNAVAILABLE and not error.still_serving
        if reason == FinishReason.FINISH_REASON_CANCELLED:  # by the engine itself
            failure = RequestError("a pause aborted this request: send it again", Code.UNAVAILABLE)
        elif job.resumed and not job.accepted and (job.generated or failure.code is Code.NOT_FOUND):
            message = f"the engine was lost, and the next cannot go on: {failure.message}"
            failure = RequestError(message, Code.UNAVAILABLE)
        output.ClearField("end")
        job.receive(output)
        if going_away:
            self.retire()
            self._on_lost(job)
        else:
            job.fail(failure)

    def _abandon(self, job: Job) -> None:
        self.cancel(job)
        job.unread = Output()
        message = f"the client fell behind by more than the limit of {MAX_UNREAD_TOKENS} tokens"
        job.fail(RequestError(message, Code.RESOURCE_EXHAUSTED))
