"""What must hold for every row of the table of families."""

import re
from dataclasses import replace
from itertools import chain

import pytest

from pelton_engine.engine import SamplingParams
from pelton_engine.model.families import FAMILIES as DESCRIBED
from pelton_engine.model.spec import Layer
from pelton_engine.parallel import leader
from tests.engine.reference import (
    assert_greedy_as_reference,
    assert_same_bits_alone_and_together,
    assert_scores_as_reference,
    edit_weights,
    greedy,
    make_engine,
    prompt_scores,
    random_prompt,
)
from tests.exported import EXPORTED, save_exported
from tests.families import FAMILIES, save_family
from tests.quantized import QUANTIZED, save_row


@pytest.fixture(
    scope="module",
    params=[
        *FAMILIES,
        *(pytest.param(name, marks=row.marks) for name, row in QUANTIZED.items()),
        *(pytest.param(name, marks=pytest.mark.slow) for name in EXPORTED),
    ],
)
def folder(request, tmp_path_factory):
    save = save_exported if request.param in EXPORTED else save_row
    return save(tmp_path_factory.mktemp("family"), request.param)


def test_every_model_type_has_a_row():
    texts = (each.config.get("text_config", {}).get("model_type") for each in FAMILIES.values())
    assert {each.model_type for each in FAMILIES.values()} | set(texts) >= set(DESCRIBED)


def test_it_matches_transformers(folder, device):
    engine, prompt = make_engine(folder, device), random_prompt(11)
    assert_scores_as_reference(engine, folder, random_prompt(300))
    assert_greedy_as_reference(engine, folder, prompt, *engine.generate([prompt], greedy(20)))


def test_it_has_the_same_bits_under_any_strain(folder, device):
    prompts = [random_prompt(n, seed=n) for n in (150, 33, 1)]
    prompts.append([7] * 27)
    sampled = SamplingParams(max_tokens=24, seed=3, temperature=1, logprobs=3, ignore_eos=True)
    # The bias makes the last one repeat itself, so that it is drafted for.
    params = [sampled] * 3 + [replace(sampled, logit_bias={7: 100})]

    def start(**options):
        return make_engine(folder, device, dtype="bfloat16", max_context=256, **options)

    def answers(engine, prompts, params):
        return [(c.token_ids, c.logprobs) for c in engine.generate(prompts, params)]

    engine = start()
    assert engine.runner.repeatable
    alone = [answers(engine, [p], s)[0] for p, s in zip(prompts, params, strict=True)]
    crowd = [random_prompt(3 + 5 * i, seed=i) for i in range(8)]
    crowded = answers(engine, crowd + prompts * 3, [sampled] * 8 + params * 3)
    assert crowded[8:] == alone * 3, "crowded, and from the cache"

    tight = start(overlaps=True, step_tokens=37, kv_cache_tokens=256, prefix_cache=False)
    assert answers(tight, prompts, params) == alone, "chunked and preempted"
    assert tight.preemptions

    drafting = start(speculate="ngram")
    assert answers(drafting, prompts, params) == alone, "under speculation"
    assert drafting.drafts[1]


@pytest.mark.slow
def test_two_ranks_match_transformers_and_repeat_themselves(folder, device, monkeypatch):
    monkeypatch.setattr(leader, "choose_backend", lambda _: "gloo")  # NCCL refuses a shared card
    engine = make_engine(folder, device, tensor_parallel=2, prefix_cache=False)
    assert_scores_as_reference(engine, folder, random_prompt(300))
    assert_same_bits_alone_and_together(engine)


@pytest.mark.slow
@pytest.mark.parametrize("row", ["gemma4 with layer inputs and shared KV", "compressed fp8"])
def test_more_ranks_than_kv_heads_repeat_those_heads(row, tmp_path, device, monkeypatch):
    monkeypatch.setattr(leader, "choose_backend", lambda _: "gloo")
    folder = save_row(tmp_path, row)
    engine = make_engine(folder, device, tensor_parallel=4, prefix_cache=False)
    assert_scores_as_reference(engine, folder, random_prompt(300))
    assert_same_bits_alone_and_together(engine)


def test_a_layer_may_have_only_one_part(tmp_path, monkeypatch):
    """Each of a Llama's layers is cut in two, which changes nothing that it computes."""
    folder = save_family(tmp_path, "llama")
    expected = prompt_scores(make_engine(folder), random_prompt(40))

    def in_halves(config, describe=DESCRIBED["llama"]):
        spec = describe(config)
        halves = ((Layer(each.mixer, None), Layer(None, each.feed_forward)) for each in spec.layers)
        return spec.with_layers(chain.from_iterable(halves))

    def renumber(tensors):
        for name, tensor in [(name, tensors.pop(name)) for name in list(tensors)]:
            half = "mlp" in name or "post_attention" in name
            tensors[re.sub(r"\d+", lambda n, half=half: str(2 * int(n[0]) + half), name)] = tensor

    edit_weights(folder, renumber)
    monkeypatch.setitem(DESCRIBED, "llama", in_halves)
    assert prompt_scores(make_engine(folder), random_prompt(40)).equal(expected)
