"""With a checkpoint's own settings, the engine generates what transformers' `generate` does."""

import json

import pytest
import torch

from pelton_engine.engine import FinishReason, SamplingParams
from tests.checkpoints import END_ID, load_reference, save_checkpoint
from tests.engine.reference import (
    assert_scores_as_reference,
    edit_json,
    greedy,
    make_engine,
    random_prompt,
)
from tests.families import save_family

SHORT = 48  # tokens of the longest text that takes longrope's short table
NEW = 24


def generated(model, prompt, **options):
    ids = model.generate(torch.tensor([prompt]), max_new_tokens=NEW, do_sample=False, **options)
    return ids[0, len(prompt) :].tolist()


@pytest.fixture(scope="module")
def phi(tmp_path_factory):
    folder = tmp_path_factory.mktemp("phi")
    return save_family(folder, "phi3", original_max_position_embeddings=SHORT)


@pytest.mark.parametrize("options", [{}, {"overlaps": True, "speculate": "ngram"}], ids=str)
def test_longrope_takes_the_table_of_each_texts_length_as_it_grows(phi, options):
    lengths = (5, SHORT - NEW, SHORT - NEW + 2, SHORT - 9, SHORT, SHORT + 1, 90)
    prompts = [random_prompt(90)[:length] for length in lengths]  # so that pages could be shared
    # Without a cache it computes each text whole, with the one table for its length.
    model = load_reference(phi)
    expected = [generated(model, each, eos_token_id=None, use_cache=False) for each in prompts]
    engine = make_engine(phi, **options)
    for _ in ("cold", "cached"):
        completions = engine.generate(prompts, greedy(NEW))
        assert [each.token_ids for each in completions] == expected
        assert {each.end.completion_tokens for each in completions} == {NEW}
    assert completions[3].end.cached_tokens == 32


def test_longrope_scores_and_constrains_on_both_sides_of_its_switch(phi, device):
    engine = make_engine(phi, device)
    for length in (SHORT, SHORT + 1):
        assert_scores_as_reference(engine, phi, random_prompt(length))
    params = SamplingParams(max_tokens=99, regex="(ab){20}", seed=1, logprobs=1)
    [crossing] = engine.generate([random_prompt(SHORT - 5)], params)
    assert crossing.end.reason is FinishReason.STOP
    assert len(crossing.token_ids) == len(crossing.logprobs) > 20


SETTINGS = {
    "suppress_tokens": lambda plain: plain[:6],
    "begin_suppress_tokens": lambda plain: plain[:6],
    "bad_words_ids": lambda plain: [[token] for token in plain[:6]],
    "sequence_bias": lambda plain: [[[plain[0]], -3.0], [[77], 2.5]],
    "min_new_tokens": lambda plain: 9,
}


@pytest.mark.parametrize("names", [*([name] for name in SETTINGS), list(SETTINGS)], ids=" ".join)
def test_generation_config_is_obeyed(tmp_path, caplog, names):
    folder, prompt = save_checkpoint(tmp_path), random_prompt(9)
    path = folder / "generation_config.json"
    plain = generated(load_reference(folder), prompt)
    ends = [END_ID, *plain[3:4] * (names == ["min_new_tokens"])]
    edit_json(path, eos_token_id=ends, **{name: SETTINGS[name](plain) for name in names})
    expected = generated(load_reference(folder), prompt)
    [found] = make_engine(folder).generate([prompt], SamplingParams(max_tokens=NEW, temperature=0))
    assert found.token_ids == expected != plain and "generation_config" not in caplog.text


def test_no_request_can_sample_a_suppressed_token(tmp_path, device):
    folder = save_checkpoint(tmp_path)
    (folder / "generation_config.json").write_text(
        json.dumps({"suppress_tokens": [*range(9, 512)]})
    )
    params = SamplingParams(max_tokens=60, temperature=5, logit_bias={9: 100}, ignore_eos=True)
    [found] = make_engine(folder, device).generate([[3]], params)
    assert len(found.token_ids) == 60 and max(found.token_ids) < 9
