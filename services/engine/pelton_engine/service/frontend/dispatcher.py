"""Passes commands from any number of streams to the loop, and its outputs back to each."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import count

from pelton.v1 import common_pb2, engine_pb2
from pelton_common.errors import Code, RequestError
from pelton_common.tracing import Tracer, TraceSpan
from pelton_engine.assembly import Description
from pelton_engine.core.output import Costs, End, FinishReason, Output
from pelton_engine.core.plan import PAGE_TOKENS, TokenLogprobs
from pelton_engine.options import ServiceOptions
from pelton_engine.service import wire
from pelton_engine.service.control.admission import CALL_COMPLETIONS, AdmissionControl, Arrival
from pelton_engine.service.control.state import StateMachine
from pelton_engine.service.frontend.pixels import MissingPixels, PixelLedger
from pelton_engine.service.frontend.stream import Stream
from pelton_engine.service.frontend.timeline import QUEUE, PromptWork, Timeline
from pelton_engine.service.pipe import Command, StepReport

_END_TOKENS = 64  # an End with its Timing weighs about as much as this many tokens
_ENTRY_TOKENS = 2  # and a log probability with no alternatives, this many


@dataclass(slots=True)
class _Route:
    stream: Stream
    caller_id: int
    span: TraceSpan | None
    call_id: int
    timeline: Timeline
    cached_tokens: int | None = None  # from its first step until an output carries them
    weights: tuple[int, str] | None = None  # their version and fingerprint; likewise
    decoding: bool = False
    cancelled: bool = False


class Dispatcher:
    def __init__(
        self,
        description: Description,
        send: Callable[[Sequence[Command]], None],
        options: ServiceOptions,
        tracer: Tracer,
        machine: StateMachine,
    ) -> None:
        self.admission = AdmissionControl(description.served, machine)
        self._machine = machine
        self._description = description
        self._send = send
        self._max_waiting = options.max_waiting
        self._takes_updates = options.weights_root is not None
        self._tracer = tracer
        self._ids = count()
        self._routes: dict[int, _Route] = {}  # by the engine's ID, until the loop ends it
        self._load = description.load
        self._pixels = PixelLedger()
        self._prompt_work = PromptWork()
        self._cached_tokens = 0
        machine.listeners.append(self._follow_state)

    @property
    def unfinished(self) -> int:
        return len(self._routes)

    @property
    def is_saving(self) -> bool:
        return self._load.is_saving

    def info(self) -> engine_pb2.GetEngineInfoResponse:
        description, admission, served = self._description, self.admission, self.admission.served
        status, image_rules = self._machine.status, description.checker.image_rules
        return engine_pb2.GetEngineInfoResponse(
            model=description.model,
            device=description.device,
            dtype=description.dtype,
            vocab_size=description.checker.vocab_size,
            max_context=description.checker.max_context,
            max_image_tokens=image_rules.most_tokens if image_rules else 0,
            page_tokens=PAGE_TOKENS,
            total_pages=description.capacity.pages,
            used_pages=self._load.used_pages,
            running=self._load.running,
            waiting=self.unfinished - self._load.running,
            preemptions=self._load.preemptions,
            drafted_tokens=self._load.drafted_tokens,
            accepted_draft_tokens=self._load.accepted_draft_tokens,
            prefilled_tokens=self._load.prefilled_tokens,
            cached_tokens=self._cached_tokens,
            cache_tiers=[engine_pb2.CacheTier(**tier._asdict()) for tier in self._load.tiers],
            repeatable=description.repeatable,
            fingerprint=served.fingerprint_with(),
            weights_version=served.version,
            adapters=[
                engine_pb2.Adapter(name=name, folder=adapter.folder, rank=adapter.rank)
                for name, adapter in served.adapters.items()
                if name
            ],
            max_adapters=served.lora_slots - ("" in served.adapters),
            max_adapter_rank=served.max_rank,
            paused=status.paused,
            state=status.state.value,
            takes_updates=self._takes_updates,
            not_restored=filter(None, [status.lost, *admission.lost_adapters.values()]),
            lost_adapters=admission.lost_adapters,
            **wire.task_info(description.checker),
        )

    def apply(self, stream: Stream, commands: Iterable[engine_pb2.Command]) -> None:
        """Raises RequestError if a command breaks the protocol."""
        accepted: list[Command] = []
        try:
            for command in commands:
                caller_id, kind = command.request_id, command.WhichOneof("kind")
                if kind == "start":
                    accepted += self._start(stream, caller_id, command.start)
                elif kind == "pixels":
                    accepted += self._pixels.receive(stream.number, command.pixels)
                elif kind != "cancel":
                    raise RequestError(f"the command for request {caller_id} has no kind")
                elif caller_id in stream.requests:
                    accepted += self._cancels([stream.requests[caller_id]])
        finally:
            if accepted:
                self._send(accepted)

    def abandon(self, stream: Stream) -> None:
        """Cancels every request of the stream."""
        self._pixels.abandon(stream.number)
        self.cancel(stream.requests.values())

    def cancel(self, request_ids: Iterable[int]) -> None:
        if cancels := self._cancels(request_ids):
            self._send(cancels)

    def _follow_state(self) -> None:
        """Brings the held requests to admission control again."""
        frozen = self._machine.status.frozen
        for request_id in self.admission.inside:
            self._routes[request_id].timeline.pause(frozen)
        held = self.admission.held
        for request_id in list(held):
            if arrival := held.pop(request_id, None):  # a refusal can make its stream fail
                for request in self._enter(arrival):
                    self._send([request])

    def deliver(self, report: StepReport) -> None:
        outputs, self._load = report
        routes, logprobs = self._routes, outputs.logprobs
        self._prompt_work.note(self._load)
        for request_id, at, cached_tokens in outputs.started:
            self._cached_tokens += cached_tokens
            if route := routes.get(request_id):
                route.timeline.admit(at)
                route.cached_tokens = cached_tokens
        for request_id, token in zip(outputs.request_ids, outputs.token_ids, strict=True):
            if request_id in logprobs:
                message = self._output(routes[request_id], 1 + _ENTRY_TOKENS, True)
                message.token_ids.append(token)
                entry = message.logprobs.add()
                entry.token_id, entry.logprob = token, logprobs[request_id]
            else:
                self._output(routes[request_id], 1, True).token_ids.append(token)
        for output in outputs.others:
            self._deliver(output)

    def _start(self, stream: Stream, caller_id: int, start: engine_pb2.Start) -> list[Command]:
        if caller_id in stream.requests:
            raise RequestError(f"request_id {caller_id} was started again before it had ended")
        span = self._tracer.start("engine.generate", start.traceparent)
        route = _Route(stream, caller_id, span, start.call_id, Timeline(self._prompt_work))
        try:
            self._check_room(stream.calls[start.call_id])
            request = wire.check_start(self._description.checker, next(self._ids), start)
            self._pixels.hold(request.id, request.images)
        except RequestError as error:
            output = self._output(route, _END_TOKENS)
            if isinstance(error, MissingPixels):
                output.missing_images.extend(error.digests)
            self._end(route, output, wire.error_message(error))
            return []
        self._routes[request.id] = route
        stream.requests[caller_id] = request.id
        if start.call_id:
            stream.calls[start.call_id] += 1
            request = replace(request, call=(stream.number, start.call_id))
        return self._enter(Arrival(request, start.adapter))

    def _enter(self, arrival: Arrival) -> list[Command]:
        try:
            passed = self.admission.enter(arrival)
        except RequestError as error:
            self._end_outside(arrival.request.id, wire.error_message(error, still_serving=True))
            return []
        route = self._routes[arrival.request.id]
        route.timeline.pause(not passed or self._machine.status.frozen)
        if not passed:
            return []
        route.weights = passed[1:]
        return [passed.request]

    def _check_room(self, siblings: int) -> None:
        """Were a call refused in part, one with more completions than the limit could never run."""
        if refusal := self._machine.status.refusal:
            raise refusal
        is_full = self.unfinished - self._load.running >= self._max_waiting
        if is_full and not 0 < siblings < CALL_COMPLETIONS:
            raise RequestError(
                f"the engine is overloaded: {self._max_waiting} requests are waiting, "
                "which is the limit (--max-waiting)",
                Code.RESOURCE_EXHAUSTED,
            )

    def _cancels(self, request_ids: Iterable[int]) -> list[int]:
        fresh = [request_id for request_id in request_ids if not self._routes[request_id].cancelled]
        for request_id in fresh:
            self._routes[request_id].cancelled = True
        held = {
            each: self.admission.held.pop(each).request
            for each in fresh
            if each in self.admission.held
        }
        for request_id, request in held.items():
            usage = (len(request.prompt_ids), len(request.output_ids))
            end = End(FinishReason.CANCELLED, *usage, seed=request.sampling.seed)
            self._end_outside(request_id, wire.end_message(end))
        return [request_id for request_id in fresh if request_id not in held]

    def _end_outside(self, request_id: int, end: common_pb2.End) -> None:
        """Of a request that never reached the loop."""
        route = self._routes[request_id]
        route.cancelled = True  # in case this output is one too many for its stream
        message = self._output(route, _END_TOKENS)
        route.timeline.report(Costs(), message.timing)
        self._end(route, message, end)
        self._forget(request_id)

    def _forget(self, request_id: int) -> None:
        route = self._routes.pop(request_id)
        route.stream.leave_call(route.call_id)
        self._pixels.release(request_id)

    def _deliver(self, output: Output) -> None:
        route = self._routes[output.request_id]
        for entry in output.prompt_logprobs:  # one by one, as they may fill many responses
            message = self._output(route, _weight(entry))
            message.prompt_logprobs.append(wire.logprobs_message(entry))
        if not (output.token_ids or output.end):
            return
        weight = len(output.token_ids) + sum(map(_weight, output.logprobs))
        weight += _END_TOKENS + len(output.vectors) // 4 if output.end else 0
        message = self._output(route, weight, bool(output.token_ids))
        message.token_ids.extend(output.token_ids)
        message.logprobs.extend(map(wire.logprobs_message, output.logprobs))
        if output.end:
            message.vectors = output.vectors
            route.timeline.report(output.end.costs, message.timing)
            self._end(route, message, wire.end_message(output.end))
            self._forget(output.request_id)
            self.admission.leave(output.request_id)

    def _output(self, route: _Route, tokens: int, generated: bool = False) -> engine_pb2.Output:
        output = route.stream.output(route.caller_id, tokens)
        if route.decoding:
            return output
        if route.cached_tokens is not None:
            output.queue_seconds = route.timeline.seconds([])[QUEUE]
            output.cached_tokens, route.cached_tokens = route.cached_tokens, None
        if route.weights:
            output.weights_version, output.fingerprint = route.weights
            route.weights = None
        if generated:
            route.decoding = True
            route.timeline.begin_decoding()
        return output

    def _end(self, route: _Route, output: engine_pb2.Output, end: common_pb2.End) -> None:
        output.end.CopyFrom(end)
        route.stream.end_request(route.caller_id)
        if route.span:
            usage = {field.name: value for field, value in end.usage.ListFields()}
            reason = common_pb2.FinishReason.Name(end.reason)
            route.span.end({**usage, "finish_reason": reason}, failed=end.HasField("error"))


def _weight(entry: TokenLogprobs) -> int:
    return _ENTRY_TOKENS + len(entry.top_token_ids)
