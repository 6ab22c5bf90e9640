"""Requests for vectors or scores in place of tokens.

To the scheduler, one is a prompt that is followed by one token. The runner makes that token up,
and gives the vectors beside it.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from pelton_engine.core.checker import (
    MAX_SALT_LENGTH,
    InvalidRequest,
    RequestChecker,
    SamplingParams,
    check_size,
    check_whole,
)
from pelton_engine.core.output import FinishReason, StepOutputs
from pelton_engine.core.request import Pooling, Request, Sampling

MAX_PACKED_TEXTS = 256
MAX_PACKED_TOKENS = 16_384  # of a request with several texts
_GREEDY = Sampling(temperature=0)


@dataclass(frozen=True, slots=True)
class PoolingChecker(RequestChecker):
    task: str = "embed"  # or rerank
    dimensions: int = 1  # of a whole vector. A score has one
    max_texts: int = 1  # in a request

    def check(
        self,
        request_id: int,
        prompt_ids: Sequence[int],
        params: SamplingParams,
        *args: object,
        **keywords: object,
    ) -> Request:
        raise InvalidRequest(f"this model does not generate: it {self.task}s")

    def check_texts(
        self,
        request_id: int,
        prompt_ids: Sequence[int],
        pooling: Pooling,
        priority: int = 0,
        cache_salt: str = "",
        first_index: int = 0,
    ) -> Request:
        lengths = list(pooling.lengths) or [len(prompt_ids)]
        check_size("lengths", lengths, self.max_texts)
        check_size("cache_salt", cache_salt, MAX_SALT_LENGTH)
        if sum(lengths) != len(prompt_ids):
            raise InvalidRequest(
                f"lengths add up to {sum(lengths)}, but there are {len(prompt_ids)} prompt_ids"
            )
        if len(lengths) > 1:
            check_size("prompt_ids", prompt_ids, MAX_PACKED_TOKENS)
        for index, length in enumerate(lengths, first_index):
            if not 0 < length <= self.max_context:
                raise InvalidRequest(
                    f"text {index} has {length} tokens, but must have from 1 to {self.max_context}"
                )
        if (starts := list(pooling.second_starts)) and len(starts) != len(lengths):
            raise InvalidRequest(f"{len(lengths)} texts came with {len(starts)} second_starts")
        dimensions = check_whole("dimensions", pooling.dimensions, self.dimensions)
        return Request(
            id=request_id,
            prompt_ids=self._token_ids("prompt_ids", prompt_ids),
            max_tokens=1,
            sampling=_GREEDY,
            cache_salt=cache_salt,
            priority=check_whole("priority", priority, 2**63 - 1, low=-(2**63)),
            pooling=Pooling(lengths, starts, pooling.skipped_tokens, dimensions),
        )


def pooling_checker(checker: RequestChecker, task: str = "") -> PoolingChecker:
    """The same checker, if its model does this task, or with none given either of the two."""
    if not isinstance(checker, PoolingChecker):
        raise InvalidRequest(f"this model does not {task or 'embed or rerank'}: it generates")
    if task not in ("", checker.task):
        raise InvalidRequest(f"this model does not {task}: it {checker.task}s")
    return checker


def put_vectors(outputs: StepOutputs, vectors: Mapping[int, bytes]) -> None:
    """In place of the tokens that were made up. `vectors` is by request ID."""
    for index, output in enumerate(outputs.others):
        if output.end and output.token_ids:
            end = output.end._replace(reason=FinishReason.STOP, completion_tokens=0)
            found = vectors[output.request_id]
            outputs.others[index] = output._replace(token_ids=(), end=end, vectors=found)
