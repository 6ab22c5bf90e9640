"""Published checkpoints against transformers."""

import os

import pytest
from PIL import Image
from tokenizers import Tokenizer

from benchmarks.perplexity import perplexity
from pelton_common.checkpoint import TOKENIZER_FILES, find_checkpoint
from pelton_engine.options import EngineOptions
from tests.engine.pictures import assert_sees_as_reference, photographed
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
from tests.quantized import integers, nvfp4
from tests.quantized_smollm2 import library_perplexity, quantized_copy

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


@pytest.mark.slow
def test_smolvlm_matches_transformers_on_a_photo(device):
    from matplotlib.cbook import get_sample_data

    folder = find_checkpoint("HuggingFaceTB/SmolVLM-256M-Instruct", TOKENIZER_FILES, weights=True)
    assert_smolvlm_sees(folder, get_sample_data("grace_hopper.jpg", asfileobj=False), device)


def assert_smolvlm_sees(folder, photo, device):
    prompt = photographed(folder, Image.open(photo), "What is in this picture?")
    assert_sees_as_reference(make_engine(folder, device, kv_cache_tokens=1024), folder, prompt)
    forget_references()


@pytest.mark.slow
@pytest.mark.parametrize("tool", [integers(4, 64, symmetric=False), nvfp4()], ids=["int4", "nvfp4"])
def test_four_bits_give_the_perplexity_that_their_library_does(tmp_path, device, tool):
    folder = quantized_copy(tmp_path, tool)
    found = perplexity(EngineOptions(str(folder), device, kv_cache_tokens=8192))
    assert found == pytest.approx(library_perplexity(folder), rel=0.01)
