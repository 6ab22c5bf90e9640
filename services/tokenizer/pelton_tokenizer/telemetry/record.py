"""What operators see of one call of the model: its log line, its metrics and its span."""

import asyncio
import logging
import re
import secrets
import time
from functools import partial

from pelton_common.errors import Code, RequestError
from pelton_common.tracing import Tracer
from pelton_tokenizer.telemetry import metrics
from pelton_tokenizer.telemetry.refusals import cause_of
from pelton_tokenizer.telemetry.timings import Fields, JobTimes, timing_fields

log = logging.getLogger(__name__)

_COUNT_SECONDS = 0.25  # between a stream's writes to the shared counter, which takes a lock
_REQUEST_ID = re.compile(r"[\w.:-]{1,128}", re.ASCII)


def request_id(given: str) -> str:
    """The caller's x-request-id if that is harmless to repeat, else a new one."""
    return given if _REQUEST_ID.fullmatch(given) else secrets.token_hex(12)


class CallRecord:
    """Wraps a call in `with`. It holds counts and times only, never text."""

    def __init__(self, protocol: str, id: str, traceparent: str, tracer: Tracer) -> None:
        self.id = id
        self.left_out: set[str] = set()  # the kinds of what the model was not shown
        self._protocol = protocol
        self._span = tracer.start("generate", traceparent)
        self.traceparent = self._span.traceparent if self._span else traceparent[:128]
        self._arrived = time.monotonic()
        self._first_token: float | None = None
        self._completions = self._tokens = 0
        self._jobs: list[JobTimes] = []
        self._tokenized = 0.0
        self._counted, self._counted_at = 0, self._arrived

    def add(self, job: JobTimes) -> None:
        self._tokenized = self._tokenized or time.monotonic()
        self._jobs.append(job)

    def started(self, prompt_tokens: int, cached_tokens: int, queue_seconds: float) -> None:
        """One completion has its first output."""
        self._first_token = self._first_token or time.monotonic()
        self._completions += 1
        metrics.PROMPT_TOKENS.inc(prompt_tokens)
        metrics.CACHED_TOKENS.inc(cached_tokens)
        metrics.QUEUE_TIME.observe(queue_seconds)

    def generated(self, tokens: int) -> None:
        self._tokens += tokens
        if (now := time.monotonic()) > self._counted_at + _COUNT_SECONDS:
            self._count_tokens(now)

    def _count_tokens(self, now: float) -> None:
        metrics.GENERATED_TOKENS.inc(self._tokens - self._counted)
        self._counted, self._counted_at = self._tokens, now

    def __enter__(self) -> "CallRecord":
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        reason = cause_of(error) if isinstance(error, RequestError) else ""
        if error is None:
            outcome = "ok"
        elif isinstance(error, RequestError):
            outcome = error.code.name.lower()
        elif isinstance(error, asyncio.CancelledError):
            outcome = "cancelled"
        else:
            outcome = Code.INTERNAL.name.lower()
            log.error("request failed", exc_info=error, extra={"fields": {"id": self.id}})
        # Later, so that the caller's status does not wait for it.
        asyncio.get_running_loop().call_soon(self._publish, outcome, reason, time.monotonic())

    def _publish(self, outcome: str, reason: str, ended: float) -> None:
        seconds = ended - self._arrived
        fields: Fields = {
            "id": self.id,
            "protocol": self._protocol,
            "outcome": outcome,
            "prompt_tokens": sum(job.prompt_tokens for job in self._jobs),
            "cached_tokens": 0,
            "completion_tokens": self._tokens,
            "seconds": round(seconds, 4),
        }
        if self.left_out:
            fields["left_out"] = ",".join(sorted(self.left_out))
        if reason:
            fields["reason"] = reason
        self._count_tokens(ended)
        metrics.REQUESTS.labels(self._protocol, outcome).inc()
        if outcome == "ok":
            metrics.REQUEST_TIME.observe(seconds)
        if self._first_token is not None:
            fields["first_token_seconds"] = round(self._first_token - self._arrived, 4)
            metrics.FIRST_TOKEN_TIME.observe(self._first_token - self._arrived)
            if (gaps := self._tokens / self._completions - 1) > 0:
                metrics.TOKEN_TIME.observe((ended - self._first_token) / gaps)
        self._log_when_told(fields, [job for job in self._jobs if job.in_engine])

    def _log_when_told(self, fields: Fields, awaited: list[JobTimes]) -> None:
        """The engine answers every cancel, or is lost, and either way each job is heard of."""
        while awaited and not awaited[-1].in_engine:
            awaited.pop().on_leaving = None
        if awaited:
            awaited[-1].on_leaving = partial(self._log_when_told, fields, awaited)
            return
        if self._jobs:
            fields["cached_tokens"] = sum(job.cached_tokens or 0 for job in self._jobs)
            fields["tokenize_seconds"] = round(self._tokenized - self._arrived, 4)
            fields |= timing_fields(self._jobs)
        log.info("request", extra={"fields": fields})
        if self._span is not None:
            self._span.end(fields, failed=fields["outcome"] not in ("ok", "cancelled"))
