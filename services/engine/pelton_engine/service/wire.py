"""Converts between the protocol's messages and the core's plain data."""

from array import array
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from pelton.v1 import common_pb2, engine_pb2
from pelton_common.errors import Code, RequestError
from pelton_common.retrieval import GENERATE
from pelton_engine.core.checker import InvalidRequest, RequestChecker, SamplingParams
from pelton_engine.core.output import End, FinishReason
from pelton_engine.core.plan import TokenLogprobs
from pelton_engine.core.pooling import PoolingChecker, pooling_checker
from pelton_engine.core.request import Pooling, Request
from pelton_engine.core.served import NoLoraSlot, UnknownAdapter
from pelton_engine.core.vision.image import DIGEST_BYTES, Image

_REASONS = {
    FinishReason.STOP: common_pb2.FINISH_REASON_STOP,
    FinishReason.LENGTH: common_pb2.FINISH_REASON_LENGTH,
    FinishReason.CANCELLED: common_pb2.FINISH_REASON_CANCELLED,
}
_CODES = {FinishReason.REFUSED: Code.INVALID_ARGUMENT, FinishReason.ERROR: Code.INTERNAL}
_REFUSALS: dict[type, Code] = {UnknownAdapter: Code.NOT_FOUND, NoLoraSlot: Code.RESOURCE_EXHAUSTED}


@contextmanager
def as_request_errors() -> Iterator[None]:
    try:
        yield
    except InvalidRequest as error:
        raise RequestError(str(error), _REFUSALS.get(type(error), Code.INVALID_ARGUMENT)) from None


def check_start(checker: RequestChecker, request_id: int, start: engine_pb2.Start) -> Request:
    if start.HasField("pooling"):
        return _check_pooling(checker, request_id, start)
    params = SamplingParams(**{field.name: value for field, value in start.params.ListFields()})
    with as_request_errors():
        return checker.check(
            request_id,
            _packed(start.prompt_ids),
            params,
            start.cache_salt,
            start.output_ids,
            map(_image, start.images),
        )


def _check_pooling(checker: RequestChecker, request_id: int, start: engine_pb2.Start) -> Request:
    pooling = Pooling(**{field.name: value for field, value in start.pooling.ListFields()})
    with as_request_errors():
        return pooling_checker(checker).check_texts(
            request_id, _packed(start.prompt_ids), pooling, start.params.priority, start.cache_salt
        )


def task_info(checker: RequestChecker) -> dict[str, Any]:
    if not isinstance(checker, PoolingChecker):
        return {"task": GENERATE}
    return {"task": checker.task, "dimensions": checker.dimensions, "max_texts": checker.max_texts}


def logprobs_message(entry: TokenLogprobs) -> common_pb2.TokenLogprobs:
    return common_pb2.TokenLogprobs(
        token_id=entry.token_id,
        logprob=entry.logprob,
        top_token_ids=entry.top_token_ids,
        top_logprobs=entry.top_logprobs,
    )


def end_message(end: End) -> common_pb2.End:
    if end.transient:
        message = error_message(RequestError(end.error, Code.UNAVAILABLE), still_serving=True)
    elif end.reason in _CODES:
        message = error_message(RequestError(end.error, _CODES[end.reason]))
    else:
        message = common_pb2.End(reason=_REASONS[end.reason])
    message.seed = end.seed
    message.usage.prompt_tokens = end.prompt_tokens
    message.usage.completion_tokens = end.completion_tokens
    message.usage.cached_tokens = end.cached_tokens
    return message


def error_message(error: RequestError, *, still_serving: bool = False) -> common_pb2.End:
    details = common_pb2.Error(code=error.code, message=error.message)
    details.still_serving = still_serving and error.code is Code.UNAVAILABLE
    return common_pb2.End(reason=common_pb2.FINISH_REASON_ERROR, error=details)


def _image(image: engine_pb2.PromptImage) -> Image:
    if len(image.digest) != DIGEST_BYTES:
        raise InvalidRequest(f"an image's digest has {len(image.digest)} bytes, not {DIGEST_BYTES}")
    place = image.height, image.width, image.start, image.length
    return Image(*place, tuple(image.mean), tuple(image.std), digest=image.digest)


def _packed(ids: Sequence[int]) -> "array[int]":
    """Recent protobuf releases hand numpy a repeated field without touching each element."""
    return array("I", np.asarray(ids, np.uint32).tobytes())
