"""For a model whose RoPE has one table for short texts and another for long ones.

Every position of a text takes the same table, so a text that outgrows the short one is computed
again, as `transformers` does. To the scheduler, one request ends and another resumes.
"""

from dataclasses import dataclass, replace

from pelton_engine.core.output import End, FinishReason, Output, StepOutputs
from pelton_engine.core.request import Request
from pelton_engine.core.sequence import arrivals


@dataclass(slots=True)
class _Crossing:
    request: Request
    output_ids: list[int]
    short_end: End | None = None


class RopeSwitch:
    def __init__(self, short_tokens: int) -> None:
        self._short_tokens = short_tokens
        self._crossing: dict[int, _Crossing] = {}

    def first_part(self, request: Request) -> Request:
        prompt_tokens = len(request.prompt_ids)
        if prompt_tokens + len(request.output_ids) > self._short_tokens:
            return request
        max_tokens = min(request.max_tokens, self._short_tokens + 1 - prompt_tokens)
        if max_tokens < request.max_tokens:
            request = replace(request, arrival=next(arrivals))
            self._crossing[request.id] = _Crossing(request, list(request.output_ids))
        salt = f"short {request.cache_salt}"  # the long table's pages are of no use to it
        return replace(request, max_tokens=max_tokens, cache_salt=salt, short_rope=True)

    def second_parts(self, outputs: StepOutputs) -> list[Request]:
        """Takes the ends of first parts out of `outputs`, and returns the requests that go on."""
        crossing, going_on = self._crossing, []
        for request_id, token in zip(outputs.request_ids, outputs.token_ids, strict=True):
            if request_id in crossing:
                crossing[request_id].output_ids.append(token)
        switched = {request_id for request_id, each in crossing.items() if each.short_end}
        outputs.started = [each for each in outputs.started if each.request_id not in switched]
        for index, output in enumerate(outputs.others):
            if (each := crossing.get(output.request_id)) is None:
                continue
            each.output_ids += output.token_ids
            if output.end and output.end.reason is FinishReason.LENGTH and not each.short_end:
                each.short_end, outputs.others[index] = output.end, output._replace(end=None)
                going_on.append(replace(each.request, output_ids=each.output_ids.copy()))
            elif output.end:
                outputs.others[index] = self.finish(output)
        return going_on

    def finish(self, output: Output) -> Output:
        """Makes a request's last output tell of both its parts."""
        each = self._crossing.pop(output.request_id, None)
        if not (each and each.short_end and output.end):
            return output
        first, costs = each.short_end, output.end.costs
        costs.miss = first.costs.miss
        costs.prefilled_tokens += first.costs.prefilled_tokens
        costs.drafted_tokens += first.costs.drafted_tokens
        costs.accepted_draft_tokens += first.costs.accepted_draft_tokens
        costs.preemption_times[:0] = first.costs.preemption_times
        return output._replace(end=output.end._replace(cached_tokens=first.cached_tokens))

    def abandon(self) -> None:
        self._crossing.clear()
