"""One request in the engine, as the tokenizer service keeps it: enough to start it again."""

import itertools
from array import array
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from pelton.v1.common_pb2 import SamplingParams
from pelton.v1.engine_pb2 import Command, Output
from pelton_common.errors import Code, RequestError
from pelton_tokenizer.media.placement import PlacedImage
from pelton_tokenizer.telemetry.timings import JobTimes

_ids = itertools.count(1)


class Weights(NamedTuple):
    """What computes a call."""

    fingerprint: str
    version: int


@dataclass(slots=True)
class Call:
    """What the jobs of one call share."""

    adapter: str
    cache_salt: str
    traceparent: str
    id: int = field(default_factory=_ids.__next__)
    weights: Weights | None = None  # as its first output named them

    def keeps_to(self, first: Output) -> bool:
        """Whether a job's first output from an engine comes from the weights of all the others.

        Another model's tokens must not be spliced into a reply.
        """
        named = Weights(first.fingerprint, first.weights_version)
        self.weights = self.weights or named
        return self.weights == named


def other_weights() -> RequestError:
    message = "the engine was replaced, during this request, by one with other weights or settings"
    return RequestError(message, Code.UNAVAILABLE)


class Job:
    """The engine's outputs merge into `unread`, so the engine never waits for a reader."""

    def __init__(
        self,
        prompt_ids: Sequence[int],
        params: SamplingParams,
        seed: int,
        call: Call,
        wake: Callable[[], None],
        images: Sequence[PlacedImage] = (),
    ) -> None:
        self.id = next(_ids)
        self.prompt_ids = prompt_ids
        self.images = images
        self.pixel_requests = 0  # how often an engine has asked for their pixels
        self.seed = seed
        self.call = call
        self.wake = wake  # tells the reader that there is news
        self.unread = Output()
        self.generated = array("I")  # every token received, read or not
        self.read_tokens = 0
        self.error: RequestError | None = None
        self.resumed = False
        self.accepted = False  # by the engine that it was last sent to
        self.times = JobTimes(len(prompt_ids))
        self._params = params

    def start_command(self) -> Command:
        self.accepted = False
        self.times.sent()
        command = Command(request_id=self.id)
        start = command.start
        start.prompt_ids.extend(self.prompt_ids)
        start.images.extend(image.message for image in self.images)
        start.params.CopyFrom(self._params)
        start.params.seed = self.seed
        start.adapter = self.call.adapter
        start.cache_salt = self.call.cache_salt
        start.traceparent = self.call.traceparent
        start.call_id = self.call.id
        if self.generated:
            start.output_ids.extend(self.generated)
            start.params.ClearField("prompt_logprobs")
        else:
            self.unread.Clear()  # a lost engine may have scored part of the prompt
        return command

    def receive(self, output: Output) -> None:
        self.unread.MergeFrom(output)
        self.generated.fromlist(output.token_ids[:])  # protobuf slices faster than it iterates

    def fail(self, error: RequestError) -> None:
        self.error = error
        self.wake()

    def take(self) -> Output | None:
        """All that is unread, once that includes a token or the end; then the error, if any."""
        if self.unread.token_ids or self.unread.HasField("end"):
            output, self.unread = self.unread, Output()
            self.read_tokens = len(self.generated)
            if self.error is not None:
                self.wake()
            return output
        if self.error is not None:
            raise self.error
        return None
