"""The engine inside the caller's own process: token IDs in, token IDs out, no server."""

import logging
from array import array
from collections.abc import Generator, Iterable, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from os import PathLike, fspath
from typing import TYPE_CHECKING

from pelton_common.errors import EngineFailure
from pelton_common.retrieval import EMBED, RERANK
from pelton_engine.assembly import load
from pelton_engine.core.checker import InvalidRequest, SamplingParams
from pelton_engine.core.output import End, FinishReason, Output, StepOutputs
from pelton_engine.core.plan import TokenLogprobs, lone_entry
from pelton_engine.core.pooling import pooling_checker
from pelton_engine.core.request import Pooling, Request
from pelton_engine.core.served import (
    ControlCommand,
    LoadAdapter,
    Sleep,
    UnloadAdapter,
    UpdateWeights,
    check_name,
)
from pelton_engine.core.vision.image import Image
from pelton_engine.options import EngineOptions

if TYPE_CHECKING:
    from torch import Tensor

__all__ = [
    "Completion",
    "Engine",
    "EngineFailure",
    "FinishReason",
    "Image",
    "InvalidRequest",
    "Output",
    "SamplingParams",
]

Prompts = Sequence[Sequence[int]]
Params = SamplingParams | Sequence[SamplingParams]  # for every prompt, or for each
Adapters = str | Sequence[str]  # likewise, by name; an empty one is the model as it was given
Images = Sequence[Sequence[Image]]  # those of each prompt, if any has some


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
        self.repeatable = loaded.description.repeatable  # whether no bit depends on the batch
        self._checker = loaded.description.checker
        self._loop = loaded.loop
        assert loaded.control
        self._control = loaded.control

    @property
    def max_context(self) -> int:
        return self._checker.max_context

    @property
    def preemptions(self) -> int:
        return self._loop.load.preemptions

    @property
    def drafts(self) -> tuple[int, int]:
        """How many drafted tokens have been accepted, and how many checked."""
        return self._loop.load.accepted_draft_tokens, self._loop.load.drafted_tokens

    @property
    def weights_version(self) -> int:
        """How many updates there have been."""
        return self._control.served.version

    def update_weights(
        self, named_tensors: "Mapping[str, Tensor] | Iterable[tuple[str, Tensor]]"
    ) -> None:
        """Copies in a whole model, such as `model.state_dict()`, from any device.

        Raises InvalidRequest, with the old weights untouched, if they do not fit or are not finite.
        """
        self._apply(UpdateWeights(dict(named_tensors)))

    def load_adapter(self, name: str, folder: str | PathLike[str], replace: bool = False) -> None:
        """Needs one of the places that `max_loras` keeps."""
        lora_slot = self._control.served.lora_slot_for(name, replace)
        self._apply(LoadAdapter(name, fspath(folder), lora_slot))

    def unload_adapter(self, name: str) -> None:
        check_name(name)
        self._apply(UnloadAdapter(name))

    def sleep(self) -> None:
        """Gives up the KV pool's memory, and with it the prefix cache. The weights stay."""
        self._apply(Sleep(True))

    def wake(self) -> None:
        self._apply(Sleep(False))

    def generate(
        self, prompts: Prompts, params: Params, adapter: Adapters = "", images: Images = ()
    ) -> list[Completion]:
        """One completion per prompt. Raises InvalidRequest if any request is refused."""
        token_ids: list[list[int]] = [[] for _ in prompts]
        logprobs: list[list[TokenLogprobs]] = [[] for _ in prompts]
        scores: list[list[TokenLogprobs]] = [[] for _ in prompts]
        ends: dict[int, End] = {}
        with closing(self._run(prompts, params, adapter, images)) as steps:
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

    def stream(
        self, prompts: Prompts, params: Params, adapter: Adapters = "", images: Images = ()
    ) -> Generator[Iterable[Output], None, None]:
        """Yields each step's outputs, whose IDs index `prompts`. Closing it cancels the rest."""
        return self._run(prompts, params, adapter, images)

    def embed(
        self, texts: Prompts, dimensions: int = 0, skipped_tokens: int = 0
    ) -> list[list[float]]:
        """A vector for each text. Its first `skipped_tokens` are left out of a mean."""
        return self._pool(EMBED, texts, [Pooling((), (), skipped_tokens, dimensions)] * len(texts))

    def score(self, pairs: Prompts, second_starts: Sequence[int] = ()) -> list[float]:
        """A reranker's score for each pair. BERT must be told where each second text starts."""
        starts = second_starts or list(map(len, pairs))
        return [score for [score] in self._pool(RERANK, pairs, [Pooling((), [s]) for s in starts])]

    def _pool(self, task: str, texts: Prompts, poolings: Sequence[Pooling]) -> list[list[float]]:
        checker = pooling_checker(self._checker, task)
        requests = [
            checker.check_texts(index, text, pooling, first_index=index)
            for index, (text, pooling) in enumerate(zip(texts, poolings, strict=True))
        ]
        found: list[list[float]] = [[] for _ in texts]
        with closing(self._steps(requests, [""] * len(texts))) as steps:
            for output in (output for outputs in steps for output in outputs.others):
                if output.end and output.end.error:
                    raise RuntimeError(f"text {output.request_id}: {output.end.error}")
                found[output.request_id] = array("f", output.vectors).tolist()
        return found

    def _apply(self, command: ControlCommand) -> None:
        self._check_idle()
        self._control.apply(command)

    def _check_idle(self) -> None:
        if not self._loop.idle:
            raise RuntimeError("another batch is still streaming: finish or close it first")

    def _run(
        self, prompts: Prompts, params: Params, adapter: Adapters, images: Images
    ) -> Generator[StepOutputs, None, None]:
        each = [params] * len(prompts) if isinstance(params, SamplingParams) else params
        if len(each) != len(prompts):
            raise InvalidRequest(f"{len(prompts)} prompts came with {len(each)} SamplingParams")
        names = [adapter] * len(prompts) if isinstance(adapter, str) else adapter
        if len(names) != len(prompts):
            raise InvalidRequest(f"{len(prompts)} prompts came with {len(names)} adapters")
        for name in filter(None, set(names)):
            self._control.served.adapter(name)
        if len(images := images or [()] * len(prompts)) != len(prompts):
            raise InvalidRequest(f"{len(prompts)} prompts came with {len(images)} lists of images")
        check = self._checker.check
        requests = [check(i, prompts[i], each[i], images=images[i]) for i in range(len(prompts))]
        return self._steps(requests, names)

    def _steps(
        self, requests: list[Request], adapters: Sequence[str]
    ) -> Generator[StepOutputs, None, None]:
        loop, control = self._loop, self._control
        self._check_idle()
        if control.asleep:
            raise RuntimeError("the engine is asleep: call wake() first")
        if control.torn:
            raise RuntimeError("the last update was cut short: call update_weights() again")
        try:
            for request, name in zip(requests, adapters, strict=True):
                loop.add(control.served.bind(request, name))
            while not loop.idle:
                outputs = loop.step()
                if outputs.request_ids or outputs.others:
                    yield outputs
        finally:
            loop.abandon()
