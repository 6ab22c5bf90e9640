"""Whatever a direct caller sends, the engine service answers it or refuses it, and goes on."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pelton.v1 import common_pb2
from pelton_common.errors import Code
from tests.engine.service import Service, start

pytestmark = pytest.mark.slow


def mostly(usual, rare):
    return st.integers(0, 24).flatmap(lambda draw: rare if draw == 24 else usual)


def number(low, high):
    return mostly(st.floats(low, high, width=32), st.floats(width=32))


def whole(high):
    return mostly(st.integers(0, high), st.integers(0, 2**32 - 1))


TOKEN_IDS = mostly(st.lists(st.integers(0, 511), max_size=20), st.lists(whole(600), max_size=99))
CONSTRAINTS = st.sampled_from(
    [{}, {}, {"json_schema": "{}"}, {"regex": "[ab]{0,3}"}, {"lark_grammar": 'start: "x"*'}]
) | st.dictionaries(st.sampled_from(["json_schema", "regex", "lark_grammar"]), st.text())
PARAMS = st.fixed_dictionaries(
    {},
    optional={
        "max_tokens": whole(40),
        "temperature": number(0, 1e6),
        "top_p": number(0, 1),
        "top_k": whole(600),
        "min_p": number(0, 1),
        "seed": st.integers(0, 2**64 - 1),
        "repetition_penalty": number(2**-9, 1000),
        "presence_penalty": number(-2, 2),
        "frequency_penalty": number(-2, 2),
        "logit_bias": st.dictionaries(whole(511), number(-100, 100), max_size=3),
        "stop_token_ids": TOKEN_IDS,
        "ignore_eos": st.booleans(),
        "min_tokens": whole(4),
        "logprobs": whole(20),
        "prompt_logprobs": whole(20),
    },
)
STARTS = st.tuples(TOKEN_IDS, mostly(st.just([]), TOKEN_IDS), PARAMS, CONSTRAINTS)


@pytest.fixture(scope="module")
def service(tiny_model):
    engine = {"model": str(tiny_model), "device": "cpu", "kv_cache_tokens": 80}
    with Service(engine | {"speculate": "ngram"}) as service:
        yield service.ready()


@settings(max_examples=150, deadline=None, derandomize=True, database=None)
@given(starts=st.lists(STARTS, min_size=1, max_size=5))
def test_every_request_ends_once_and_never_by_the_engines_fault(service, starts):
    commands = [
        start(index, prompt_ids, output_ids, **params, **constraint)
        for index, (prompt_ids, output_ids, params, constraint) in enumerate(starts)
    ]
    outputs = service.call(*commands).finish()
    assert sorted(outputs) == list(range(len(starts)))
    for output in outputs.values():
        if output.end.reason == common_pb2.FINISH_REASON_ERROR:
            assert output.end.error.code == Code.INVALID_ARGUMENT
        else:
            assert output.end.reason != common_pb2.FINISH_REASON_UNSPECIFIED
    assert service.info().used_pages == 0
