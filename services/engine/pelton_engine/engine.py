"""The engine inside the caller's own process: token IDs in, token IDs out, no server."""

import logging
from collections.abc import Generator, Iterable, Sequence
from contextlib import closing
from dataclasses import dataclass

from pelton_common.errors import EngineFailure
from pelton_engine.core.checker import InvalidRequest, SamplingParams
from pelton_engine.core.output import End, FinishReason, Output, StepOutputs
from pelton_engine.core.plan import TokenLogprobs, lone_entry
from pelton_engine.core.request import Request
from pelton_engine.loading import load
from pelton_engine.options import EngineOptions

__all__ = [
    "Completion",
    "Engine",
    "EngineFailure",
    "FinishReason",
    "InvalidRequest",
    "Output",
    "SamplingParams",
]

Prompts = Sequence[Sequence[int]]
Params = SamplingParams | Sequence[SamplingParams]  # for every prompt, or for each


@dataclass(frozen=True, slots=True)
class Completion:
    token_ids: list[int]  # an end token that stopped it is included
    logprobs: list[TokenLogprobs]
    prompt_logprobs: list[TokenLogprobs]  # of each prompt token after the first
    end: End


class Engine:
    """Runs one batch at a time, in the calling thread. The prefix cache lasts between batches."""

    def __init__(self, options: EngineOptions) -> None:
        loaded = load(options)
        for note in loaded.description.notes:
            logging.getLogger(__name__).warning("%s", note)
        self.runner = loaded.runner
        self.capacity = loaded.runner.capacity
        self._checker = loaded.description.checker
        self._loop = loaded.loop

    @property
    def preemptions(self) -> int:
        return self._loop.load.preemptions

    @property
    def drafts(self) -> tuple[int, int]:
        """How many drafted tokens have been accepted, and how many checked."""
        return self._loop.load.accepted_draft_tokens, self._loop.load.drafted_tokens

    def generate(self, prompts: Prompts, params: Params) -> list[Completion]:
        """One completion per prompt. Raises InvalidRequest if any request is refused."""
        token_ids: list[list[int]] = [[] for _ in prompts]
        logprobs: list[list[TokenLogprobs]] = [[] for _ in prompts]
        scores: list[list[TokenLogprobs]] = [[] for _ in prompts]
        ends: dict[int, End] = {}
        with closing(self._run(self._check(prompts, params))) as steps:
            for outputs in steps:
                for index, token in zip(outputs.request_ids, outputs.token_ids, strict=True):
                    token_ids[index].append(token)
                for index, logprob in outputs.logprobs.items():
                    logprobs[index].append(lone_entry(token_ids[index][-1], logprob))
                for output in outputs.others:
                    token_ids[output.request_id] += output.token_ids
                    logprobs[output.request_id] += output.logprobs
                    scores[output.request_id] += output.prompt_logprobs
                    if output.end and output.end.reason == FinishReason.REFUSED:
                        raise InvalidRequest(output.end.error)
                    if output.end:
                        ends[output.request_id] = output.end
        return [Completion(token_ids[i], logprobs[i], scores[i], ends[i]) for i in sorted(ends)]

    def stream(self, prompts: Prompts, params: Params) -> Generator[Iterable[Output], None, None]:
        """Yields each step's outputs, whose IDs index `prompts`. Closing it cancels the rest."""
        return self._run(self._check(prompts, params))

    def _check(self, prompts: Prompts, params: Params) -> list[Request]:
        each = [params] * len(prompts) if isinstance(params, SamplingParams) else params
        if len(each) != len(prompts):
            raise InvalidRequest(f"{len(prompts)} prompts came with {len(each)} SamplingParams")
        return [self._checker.check(i, prompts[i], each[i]) for i in range(len(prompts))]

    def _run(self, requests: list[Request]) -> Generator[StepOutputs, None, None]:
        loop = self._loop
        if not loop.idle:
            raise RuntimeError("another batch is still streaming: finish or close it first")
        try:
            for request in requests:
                loop.add(request)
            while not loop.idle:
                outputs = loop.step()
                if outputs.request_ids or outputs.others:
                    yield outputs
        finally:
            loop.abandon()
