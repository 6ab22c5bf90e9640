"""Published checkpoints against transformers."""

import os

import pytest
from tokenizers import Tokenizer

from pelton_common.checkpoint import TOKENIZER_FILES, find_checkpoint
from tests.engine.reference import (
    STORY,
    assert_greedy_as_reference,
    assert_scores_as_reference,
    greedy,
    make_engine,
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
    assert_scores_as_reference(engine, folder, prompt)
    assert_greedy_as_reference(engine, folder, prompt, *engine.generate([prompt], greedy(8)))
