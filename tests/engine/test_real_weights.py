"""Published checkpoints against transformers."""

import os

import pytest
from tokenizers import Tokenizer

from pelton_common.checkpoint import TOKENIZER_FILES, find_checkpoint
from tests.engine.reference import (
    STORY,
    assert_greedy,
    assert_scores,
    forget_references,
    greedy,
    make_engine,
    prompt_scores,
    reference_logits,
)

LARGE = pytest.mark.skipif(
    not os.environ.get("PELTON_TEST_LARGE"), reason="needs PELTON_TEST_LARGE"
)
MODELS = [
    "ibm-granite/granite-4.0-350m",
    pytest.param("ibm-granite/granite-3.1-1b-a400m-instruct", marks=LARGE),
    pytest.param("HuggingFaceTB/SmolLM3-3B", marks=LARGE),
]


@pytest.mark.slow
@pytest.mark.parametrize("model", MODELS)
def test_it_matches_transformers(model, device):
    folder = find_checkpoint(model, TOKENIZER_FILES, weights=True)
    prompt = Tokenizer.from_file(str(folder / "tokenizer.json")).encode(STORY).ids
    engine = make_engine(folder, device, kv_cache_tokens=256)
    dtype_name, scores = engine.runner.dtype_name, prompt_scores(engine, prompt)
    tokens = engine.generate([prompt], greedy(8))[0].token_ids
    del engine
    forget_references()  # memory has to hold only one model at a time
    assert_scores(dtype_name, scores, folder, prompt)
    logits = reference_logits(folder, prompt + tokens)
    assert_greedy(dtype_name, logits[len(prompt) - 1 : -1], tokens)
    forget_references()
