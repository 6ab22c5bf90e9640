"""Which drafter runs, and what is refused."""

import json

import pytest
import torch

from pelton_common.errors import StartupError
from pelton_engine.estimate import estimate
from pelton_engine.options import EngineOptions
from pelton_engine.runtime.speculative import loading
from tests.adapters import save_adapter
from tests.checkpoints import load_reference, save_checkpoint
from tests.engine.drafters.rows import DFLASH, DRAFTERS, FAVOURITES, drafted_rows, save_pair
from tests.engine.reference import edit_weights, greedy, make_engine, random_prompt
from tests.quantized import BlockFp8, quantize

PROMPTS, PARAMS = [random_prompt(30)], greedy(30, temperature=1, logprobs=1, logit_bias=FAVOURITES)


def with_defaults(target, **options):
    return make_engine(target, **{"speculate": None, "draft_tokens": None} | options)


def drafter_lines(notes):
    return [note for note in notes if "draft" in note]


def test_a_checkpoints_own_head_drafts_with_no_flag_and_the_estimate_says_so(tmp_path):
    target, _ = save_pair(tmp_path, "mtp")
    engine = with_defaults(target)
    [line] = drafter_lines(engine.runner.notes)
    assert line.startswith("drafts come from MTP")
    assert line in estimate(EngineOptions(str(target), "cpu", "float32")).notes
    with drafted_rows(engine) as rows:
        engine.generate(PROMPTS, PARAMS)
    assert rows
    for choice in ("off", "ngram"):
        assert make_engine(target, speculate=choice).capacity.drafter is None


@pytest.mark.parametrize(
    "spoil",
    [
        lambda tensors: [tensors.pop(name) for name in list(tensors) if name.startswith("mtp.")],
        lambda tensors: tensors.update({"mtp.fc.weight": torch.ones(4, 8)}),
    ],
    ids=["dropped by a fine-tune", "of another shape"],
)
def test_a_head_that_cannot_be_used_stops_the_start_only_if_it_was_asked_for(tmp_path, spoil):
    target, _ = save_pair(tmp_path, "mtp")
    edit_weights(target, spoil)
    [line] = drafter_lines(with_defaults(target).runner.notes)
    assert line.startswith("drafts come from n-grams, since the checkpoint's MTP head")
    with pytest.raises(StartupError, match=r"mtp\."):
        make_engine(target, speculate="mtp")


def test_an_unasked_head_leaves_scarce_memory_to_the_cache(tmp_path, monkeypatch):
    target, _ = save_pair(tmp_path, "mtp")
    taken = estimate(EngineOptions(str(target), "cpu", "float32")).weight_bytes
    monkeypatch.setattr(loading, "free_bytes", lambda _: taken + 1000)
    assert with_defaults(target).capacity.drafter is None
    assert make_engine(target, speculate="mtp").capacity.drafter


@pytest.mark.parametrize("names", [r"model.*mlp.*_proj\.weight$", r".*mlp.*_proj\.weight$"])
def test_the_head_of_a_quantized_checkpoint_drafts_whether_or_not_it_is_quantized(tmp_path, names):
    target, logits = save_pair(tmp_path, "mtp")[0], []
    for is_quantized in (False, True):
        if is_quantized:
            quantize(target, BlockFp8(None), names)
        engine = make_engine(target, speculate=None, draft_tokens=1)
        with drafted_rows(engine) as rows:
            engine.generate(PROMPTS, greedy(4, logit_bias={20: 50.0}))
        logits.append(rows[0][1])
    assert 0 < (logits[0] - logits[1]).norm() < 0.2 * logits[0].norm()


def test_a_hybrid_is_passed_over_for_the_models_own_head(tmp_path):
    target, _ = save_pair(tmp_path, "mtp")
    passed_over, chosen = drafter_lines(make_engine(target, speculate=str(target)).runner.notes)
    assert "a model with recurrent layers cannot draft" in passed_over and "MTP" in chosen


@pytest.mark.parametrize(
    ("name", "changes", "words"),
    [
        ("dflash", {"vocab_size": 300}, "has 300 tokens and the model has 512"),
        ("dflash", {"hidden_size": 64}, "reads a hidden size of 64 and the model has 128"),
        ("dflash", {"dflash_config": DFLASH | {"target_layer_ids": [0, 6]}}, "has 6 layers"),
        ("dflash", {"dflash_config": DFLASH | {"mask_token_id": 512}}, "mask_token_id is 512"),
        ("dflash", {"dflash_config": {"target_layer_ids": [1]}}, "mask_token_id is missing"),
        ("eagle3", {"speculators_model_type": "medusa"}, "'medusa' is not supported"),
        ("eagle3", {"eagle_aux_hidden_state_layer_ids": [2, 2, 3]}, "trained for it"),
        ("assistant", {}, "heads match no layer of the model"),
    ],
)
def test_a_drafter_that_does_not_fit_is_refused_from_its_config(tmp_path, name, changes, words):
    target = save_checkpoint(tmp_path / "target", num_hidden_layers=6)
    (tmp_path / "config.json").write_text(json.dumps(DRAFTERS[name].config | changes))
    for attempt in (estimate, lambda options: make_engine(target, speculate=options.speculate)):
        with pytest.raises(StartupError, match=words):
            attempt(EngineOptions(str(target), "cpu", speculate=str(tmp_path)))


@pytest.mark.parametrize(
    ("spoil", "words"),
    [
        (lambda tensors: tensors.pop("d2t"), "lack d2t, with 200 entries"),
        (lambda tensors: tensors["d2t"].add_(400), "names tokens that do not exist"),
        (lambda tensors: tensors.pop("fc.weight"), "lack fc.weight"),
    ],
)
def test_damaged_weights_are_named(tmp_path, spoil, words):
    target, drafter = save_pair(tmp_path, "eagle3")
    edit_weights(tmp_path / "drafter", spoil)
    with pytest.raises(StartupError, match=words):
        make_engine(target, speculate=drafter)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"speculate": "mtp"}, "has no MTP head"),
        ({"draft_tokens": 16}, "from 1 to 15"),
        ({"speculate": "off", "draft_tokens": 3}, "leaves no drafts"),
        ({"draft_tokens": 3, "synthetic_acceptance": 2}, "needs --random-weights"),
        ({"random_weights": True, "synthetic_acceptance": 4}, "needs --draft-tokens 3 or more"),
    ],
)
def test_options_that_cannot_work_are_refused(tiny_model, options, words):
    with pytest.raises(StartupError, match=words):
        with_defaults(tiny_model, **options)


def test_synthetic_acceptance_sets_the_tokens_of_a_step(tmp_path):
    target, drafter = save_pair(tmp_path, "dflash")
    counts = {"draft_tokens": 7, "synthetic_acceptance": 4}
    engine = make_engine(target, speculate=drafter, random_weights=True, **counts)
    engine.generate(PROMPTS, greedy(81))
    assert engine.drafts == (60, 19 * 7 + 3)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["eagle3", "dflash"])
def test_drafts_go_on_under_adapters_and_after_new_weights_and_a_sleep(tmp_path, name):
    target, drafter = save_pair(tmp_path, name)
    lora, found = {"tuned": str(save_adapter(tmp_path / "adapter", target))}, []
    weights = {key: 1.1 * value for key, value in load_reference(target).state_dict().items()}
    for options in ({"speculate": "off"}, {"speculate": drafter, "draft_tokens": 3}):
        engine = make_engine(target, lora=lora, **options)
        completions = engine.generate(PROMPTS, PARAMS, "tuned")
        engine.sleep()
        engine.update_weights(weights)
        engine.wake()
        accepted = engine.drafts[0]
        completions += engine.generate(PROMPTS, PARAMS)
        found.append([each.logprobs for each in completions])
    assert found[0] == found[1] and engine.drafts[0] > accepted > 0
