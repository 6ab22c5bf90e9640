"""The workloads, and how their timings become figures."""

import json
import random
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

from pelton_cli.bench.pictures import fresh_pictures

# Long enough that no request can close it, so each runs to max_tokens under the grammar.
RECORDS_SCHEMA = {
    "type": "array",
    "minItems": 64,
    "items": {
        "type": "object",
        "properties": {
            "name": {"type": "string", "maxLength": 40},
            "age": {"type": "integer", "minimum": 0, "maximum": 120},
            "role": {"enum": ["admin", "editor", "viewer"]},
            "active": {"type": "boolean"},
        },
        "required": ["name", "age", "role", "active"],
        "additionalProperties": False,
    },
}
_ARGUMENTS = {"type": "object", "properties": {"path": {"type": "string"}}, "required": ["path"]}
TOOLS = [
    {"type": "function", "function": {"name": f"tool_{number}", "parameters": _ARGUMENTS}}
    for number in range(30)
]


@dataclass(frozen=True, slots=True)
class Job:
    """One request."""

    prompt_ids: list[int]
    params: dict[str, Any]  # in the names of SamplingParams; with `tools`, the request is a chat
    image: str = ""  # a `data:` address; with one, it is a chat too
    pause: float | None = None  # if set, it is sent so many seconds after the job before it ends


@dataclass(frozen=True, slots=True)
class Timing:
    """Of one request, on the monotonic clock that all processes share."""

    sent: float
    first_token: float
    ended: float
    tokens: int
    prompt_tokens: int = 0  # as the server counts them


@dataclass(frozen=True, slots=True)
class Workload:
    name: str
    lengths: Sequence[tuple[int, int]]  # each request's prompt and output tokens
    temperature: float = 0.0
    top_p: float = 1.0
    top_k: int | None = None
    presence_penalty: float | None = None
    logprobs: int | None = None
    json_schema: str | None = None
    http: bool = False
    tools: Sequence[Any] | None = None
    shared_tokens: int = 0  # at the start of their prompts
    sharers: int = 1  # of each such prefix
    image_side: int = 0  # not 0: each request has a square picture
    turns: int = 1  # so many requests in a row are a session, whose prompts extend one another
    pause: float = 0.0  # seconds between two of those

    @property
    def context(self) -> int:
        """The tokens that its longest request needs."""
        return max(prompt + output for prompt, output in self.lengths)

    @property
    def output_tokens(self) -> int:
        return sum(output for _, output in self.lengths)

    def scaled(self, scale: float) -> Self:
        lengths = self.lengths[: shrink(len(self.lengths) // self.turns, scale) * self.turns]
        lengths = [(shrink(p, scale), shrink(o, scale)) for p, o in lengths]
        shared, side = shrink(self.shared_tokens, scale), shrink(self.image_side, scale**0.5)
        return replace(self, lengths=lengths, shared_tokens=shared, image_side=side)

    def warm_up(self) -> Self:
        return replace(self, lengths=[(p, min(o, 16)) for p, o in self.lengths])

    def jobs(self, vocab_size: int) -> list[Job]:
        """With fresh prompts on every call, so that no run finds another's in the prefix cache."""
        settings = {
            "temperature": self.temperature,
            "top_p": self.top_p,
            "top_k": self.top_k,
            "presence_penalty": self.presence_penalty,
            "logprobs": self.logprobs,
            "json_schema": self.json_schema,
            "tools": self.tools,
            "ignore_eos": True,
        }
        params = {name: value for name, value in settings.items() if value is not None}
        jobs: list[Job] = []
        shared = self.shared_tokens
        for index, (prompt, output) in enumerate(self.lengths):
            if index % self.sharers == 0:
                prefix = random.choices(range(vocab_size), k=shared)
            known, pause = (
                (jobs[-1].prompt_ids, self.pause) if index % self.turns else (prefix, None)
            )
            own = random.choices(range(vocab_size), k=prompt - len(known))
            jobs.append(Job(known + own, params | {"max_tokens": output}, pause=pause))
        if self.image_side:
            pictures = fresh_pictures(len(jobs), self.image_side)
            jobs = [replace(job, image=image) for job, image in zip(jobs, pictures, strict=True)]
        return jobs

    def figures(self, timings: Sequence[Timing]) -> dict[str, float]:
        """Of one run, which must have produced every token that it asked for."""
        asked, received = self.output_tokens, sum(timing.tokens for timing in timings)
        if received != asked:
            raise RuntimeError(f"{self.name} asked for {asked} tokens and received {received}")
        start = min(timing.sent for timing in timings)
        first_token = min(timing.first_token for timing in timings)
        return self.figures_of(first_token - start, max(timing.ended for timing in timings) - start)

    def figures_of(self, first_token: float, total: float) -> dict[str, float]:
        prompt_tokens, output_tokens = map(sum, zip(*self.lengths, strict=True))
        if self.name == "long":
            decode = (output_tokens - 1) / (total - first_token)
            return {"long_first_token": first_token, "long_decode": decode}
        if self.turns > 1:
            return {self.name: total}
        counts_input = self.name in ("prefill", "deep")
        return {self.name: (prompt_tokens if counts_input else output_tokens) / total}


def shrink(count: int, scale: float) -> int:
    """Scales a count, keeping one as one and several as several."""
    return max(round(count * scale), min(count, 2))


_CHAT32 = [(512, 256)] * 32
_MIXED = [(100 + 367 * i % 925, 100 + 571 * i % 925) for i in range(256)]
# A turn adds 512 tokens, after 128 that stand for the last reply.
_TURNS = [(16_384 + 512 + 640 * turn, 128) for turn in range(6)]
STANDARD = (
    Workload("single", [(32, 128)]),
    Workload("single1k", [(32, 1024)]),
    Workload("chat8", [(512, 256)] * 8),
    Workload("chat32", _CHAT32),
    Workload("mixed256", _MIXED, temperature=0.6),
    Workload("mixed256p", _MIXED, temperature=0.6, top_p=0.9),
    Workload("prefill", [(2048, 1)] * 64),
    Workload("long", [(32_768, 257)]),
    Workload("rollouts", [(1024, 512)] * 256, 1.0, logprobs=0, shared_tokens=1024, sharers=16),
    Workload("agents", [(8192 + 64, 256)] * 64, 0.6, shared_tokens=8192, sharers=64),
)
VARIANTS = (
    Workload("single512", [(512, 512)]),
    Workload("chat128", _CHAT32 * 4),
    Workload("deep", [(65_536, 1)]),
    Workload("sessions", _TURNS * 16, turns=len(_TURNS), pause=0.5),
    Workload("qwen1", [(32, 128)], 0.7, top_p=0.8, top_k=20, presence_penalty=1.5),
    Workload("qwen32", _CHAT32, 0.7, top_p=0.8, top_k=20, presence_penalty=1.5),
    Workload("chat32_logprobs", _CHAT32, logprobs=5),
    Workload("chat32_schema", _CHAT32, json_schema=json.dumps(RECORDS_SCHEMA)),
    Workload("chat32_http", _CHAT32, http=True),
    Workload("chat32_tools", _CHAT32, http=True, tools=TOOLS),
)
WORKLOADS = {workload.name: workload for workload in STANDARD + VARIANTS}
# Apart, since only some models can run them.
IMAGE_WORKLOADS = {
    name: Workload(name, [(16, 1)] * count, http=True, image_side=1024)
    for name, count in (("image1", 1), ("image64", 64))
}
ALL_WORKLOADS = WORKLOADS | IMAGE_WORKLOADS
