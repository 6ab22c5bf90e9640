"""Checks that a request gets the same answer alone and among others."""

import asyncio
import secrets
from dataclasses import dataclass, replace
from typing import Any

import aiohttp

from pelton_cli.bench.calls import fetch, http_session
from pelton_cli.bench.target import Refused, Target
from pelton_cli.bench.workloads import Job, Workload

_GREEDY = Workload("greedy", [(24, 32), (150, 32)])
_SAMPLED = Workload("sampled", [(61, 32), (107, 32)], temperature=1.0)
# Of unequal lengths, so that the batch changes as the checked requests run.
_LOAD = Workload("load", [(16 + 37 * i % 100, 16 + 11 * i % 48) for i in range(28)], 1.0)
CONTEXT = max(workload.context for workload in (_GREEDY, _SAMPLED, _LOAD))


@dataclass(frozen=True, slots=True)
class Verdict:
    requests: int
    beside: int  # other requests
    other_text: int  # requests whose text changed under load
    other_logprobs: int | None  # the same for log probabilities; None if the server gives none

    @property
    def same(self) -> bool:
        return not self.other_text and not self.other_logprobs


@dataclass(frozen=True, slots=True)
class _Answer:
    text: Any
    logprobs: Any


async def check(target: Target, vocab_size: int) -> Verdict:
    jobs = [*_GREEDY.jobs(vocab_size), *_SAMPLED.jobs(vocab_size)]
    jobs = [replace(job, params=job.params | {"seed": seed}) for seed, job in enumerate(jobs, 1)]
    others = _LOAD.jobs(vocab_size)
    async with http_session(target) as session:
        fields = {"logprobs": 1}
        try:
            alone = [await _ask(session, target, job, **fields) for job in jobs]
        except Refused:
            fields = {}
            alone = [await _ask(session, target, job) for job in jobs]
        # They go in the middle, so that some requests are ahead of them and some behind.
        middle = len(others) // 2
        crowd = [*others[:middle], *jobs, *others[middle:]]
        answers = await asyncio.gather(*(_ask(session, target, job, **fields) for job in crowd))
    pairs = list(zip(alone, answers[middle : middle + len(jobs)], strict=True))
    other_text = sum(before.text != after.text for before, after in pairs)
    other_logprobs = sum(before.logprobs != after.logprobs for before, after in pairs)
    has_logprobs = any(answer.logprobs for answer in alone)
    return Verdict(len(jobs), len(others), other_text, other_logprobs if has_logprobs else None)


async def _ask(session: aiohttp.ClientSession, target: Target, job: Job, **fields: int) -> _Answer:
    # A new salt keeps the prefix cache out of it, so that the prompt too is computed under load.
    url, body = target.request(job, cache_salt=secrets.token_hex(16), **fields)
    async with fetch(session, url, body) as response:
        choice = (await response.json(content_type=None))["choices"][0]
        text = choice["message"] if target.prompts == "chat" else choice["text"]
        return _Answer(text, choice.get("logprobs"))
