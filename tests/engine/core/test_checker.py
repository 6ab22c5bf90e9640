import math
import re

import pytest

from pelton_engine.core.checker import InvalidRequest, RequestChecker, SamplingParams
from pelton_engine.core.request import Sampling

DEFAULTS = Sampling(temperature=0.6, top_k=20, top_p=0.9, min_p=0.1, repetition_penalty=1.1)
CHECKER = RequestChecker(
    vocab_size=512, max_context=64, end_ids=frozenset({2, 7}), defaults=DEFAULTS
)


def check(prompt_ids=(3,), cache_salt="", output_ids=(), **params):
    return CHECKER.check(0, prompt_ids, SamplingParams(**params), cache_salt, output_ids)


def test_unset_takes_the_checkpoints_default_and_zero_does_not():
    assert check(seed=0).sampling == DEFAULTS
    zeros = {"temperature": 0, "top_k": 0, "top_p": 0, "min_p": 0, "seed": 0, "logprobs": 0}
    assert check(**zeros).sampling == Sampling(**zeros, repetition_penalty=1.1)
    assert check(max_tokens=0).max_tokens == 0


def test_unset_max_tokens_fills_the_context():
    assert check([3] * 60).max_tokens == check([3] * 60, max_tokens=4).max_tokens == 4
    assert check([3] * 64, max_tokens=0).max_tokens == 0


def test_stop_tokens_join_the_end_tokens_and_outlast_ignore_eos():
    assert check(stop_token_ids=[9]).end_ids == {2, 7, 9}
    assert check(stop_token_ids=[9], ignore_eos=True).end_ids == {9}


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"prompt_ids": []}, "0 tokens"),
        ({"prompt_ids": [3] * 60, "max_tokens": 5}, "60 prompt tokens plus max_tokens 5 exceed"),
        ({"prompt_ids": [3] * 64}, "64 tokens leave no room for output in the context of 64"),
        ({"prompt_ids": [3, 512]}, "prompt_ids holds 512, which is outside the vocabulary of 512"),
        ({"prompt_ids": [3, -7]}, "prompt_ids holds -7"),
        ({"prompt_ids": [2**70]}, f"prompt_ids holds {2**70}"),
        ({"prompt_ids": [1.0]}, "prompt_ids holds 1.0"),
        ({"prompt_ids": "hi"}, "prompt_ids holds 'h'"),
        ({"output_ids": [4] * 3, "max_tokens": 2}, "output_ids has length 3, but the limit is 2"),
        ({"cache_salt": "s" * 1025}, "cache_salt has length 1025"),
        ({"max_tokens": -1}, "max_tokens is -1"),
        ({"max_tokens": 2.5}, "max_tokens is 2.5"),
        ({"max_tokens": 2, "min_tokens": 3}, "min_tokens is 3, but must be a whole number from 0"),
        ({"min_tokens": 1, "stop_token_ids": range(512)}, "min_tokens cannot be met"),
        ({"stop_token_ids": [1] * 1025}, "stop_token_ids has length 1025, but the limit is 1024"),
        ({"temperature": -0.5}, "temperature is -0.5"),
        ({"temperature": math.nan}, "temperature is nan"),
        ({"temperature": "hot"}, "temperature is 'hot'"),
        ({"top_p": 1.01}, "top_p is 1.01, but must be from 0 to 1"),
        ({"min_p": 2}, "min_p is 2"),
        ({"top_k": -1}, "top_k is -1"),
        ({"seed": 2**70}, "seed is"),
        ({"repetition_penalty": 0}, "repetition_penalty is 0"),
        ({"presence_penalty": 2.5}, "presence_penalty is 2.5, but must be from -2 to 2"),
        ({"frequency_penalty": -3}, "frequency_penalty is -3"),
        ({"logit_bias": {512: 1}}, "logit_bias holds 512"),
        ({"logit_bias": {-2: 1}}, "logit_bias holds -2"),
        ({"logit_bias": {"abc": 1}}, "logit_bias holds 'abc'"),
        ({"logit_bias": {5: 101}}, "logit_bias[5] is 101, but must be from -100 to 100"),
        ({"logit_bias": dict.fromkeys(range(4097), 1)}, "the limit is 4096"),
        ({"logprobs": 21}, "logprobs is 21, but must be a whole number from 0 to 20"),
        ({"prompt_logprobs": 21}, "prompt_logprobs is 21"),
        ({"regex": "a", "json_schema": "{}"}, "only one"),
        ({"json_schema": {"type": "string"}}, "json_schema is a dict, but must be a string"),
    ],
    ids=lambda value: "+".join(value) if isinstance(value, dict) else "",
)
def test_a_refusal_names_the_field_the_value_and_the_limit(fields, words):
    with pytest.raises(InvalidRequest, match=re.escape(words)):
        check(**fields)
