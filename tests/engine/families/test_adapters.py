"""LoRA adapters: peft's results, and bits that depend on no other row."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from pelton_common.errors import StartupError
from pelton_engine.engine import InvalidRequest, SamplingParams
from pelton_engine.parallel import leader
from pelton_engine.runtime import graphs, runner
from tests.adapters import EVERY_FAMILY, peft_scores, save_adapter
from tests.checkpoints import save_checkpoint
from tests.engine.reference import edit_json, greedy, make_engine, random_prompt
from tests.families import save_family
from tests.quantized import save_row

PROMPT = random_prompt(90)
SAMPLED = SamplingParams(max_tokens=10, seed=3, logprobs=2, ignore_eos=True)
FACTOR = "base_model.model.model.layers.0.self_attn.q_proj.lora_{}.weight"


def scores(engine, adapter=""):
    params = SamplingParams(max_tokens=0, prompt_logprobs=0)
    [completion] = engine.generate([PROMPT], params, adapter)
    return torch.tensor([entry.logprob for entry in completion.prompt_logprobs])


def answers(engine, prompts=(PROMPT,), adapter=""):
    return [(c.token_ids, c.logprobs) for c in engine.generate(prompts, SAMPLED, adapter)]


def assert_as_peft(engine, base, folder, name="a"):
    """In bfloat16 the error may be 1.5 times that of peft's own on a bfloat16 base."""
    expected = peft_scores(base, folder, PROMPT)
    errors = (scores(engine, name) - expected).abs()
    if engine.runner.dtype_name == "float32":
        assert errors.max() < 1e-3
    else:
        theirs = (peft_scores(base, folder, PROMPT, torch.bfloat16) - expected).abs()
        assert errors.mean() <= 1.5 * theirs.mean()


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return save_checkpoint(tmp_path_factory.mktemp("base"))


@pytest.fixture(scope="module")
def lora(base, tmp_path_factory):
    settings = {"a": {}, "b": {"r": 24}, "c": {"target_modules": ["v_proj", "up_proj"]}}
    return {
        name: save_adapter(tmp_path_factory.mktemp(name), base, seed, **config)
        for seed, (name, config) in enumerate(settings.items())
    }


@pytest.fixture(scope="module")
def engine(base):
    return make_engine(base, max_loras=2, max_lora_rank=24)


@pytest.mark.parametrize("family", EVERY_FAMILY)
def test_every_family_matches_peft_and_keeps_its_own_bits(family, tmp_path, device):
    base = save_family(tmp_path / "base", family)
    folder = save_adapter(tmp_path / "adapter", base)
    engine = make_engine(base, device, lora={"a": folder})
    assert_as_peft(engine, base, folder)
    prompts = [PROMPT[:40], PROMPT[:5]]
    together = answers(engine, prompts * 2, ["a", "", "", "a"])
    assert [together[2], together[1]] == answers(make_engine(base, device), prompts)
    assert [together[0], together[3]] == [answers(engine, [each], "a")[0] for each in prompts]
    assert together[0] != together[2]


def test_bfloat16_matches_peft(base, lora):
    assert_as_peft(make_engine(base, dtype="bfloat16", lora=lora), base, lora["a"])


@pytest.mark.parametrize(
    "config",
    [
        {"use_rslora": True, "lora_alpha": 3, "lora_dropout": 0.5},
        {"rank_pattern": {"k_proj": 20, r"1\.mlp\..*": 1}, "alpha_pattern": {"v_proj": 2.5}},
        {"target_modules": ["q_proj", "v_proj"], "layers_to_transform": [1]},
        {"init_lora_weights": "mica"},
        {"modules_to_save": ["lm_head", "embed_tokens", "norm"], "bias": "lora_only"},
        {"target_modules": "all-linear", "exclude_modules": ["gate_proj"]},
    ],
    ids=lambda config: next(iter(config)),
)
def test_pefts_settings_are_followed(engine, base, tmp_path, config):
    engine.load_adapter("a", save_adapter(tmp_path, base, **config), replace=True)
    assert_as_peft(engine, base, tmp_path)


@pytest.mark.parametrize("quantize", [None, pytest.param("int8", marks=pytest.mark.slow), "fp8"])
def test_a_row_has_the_same_bits_under_any_strain(base, lora, device, quantize):
    if quantize == ("int8" if device == "cuda" else "fp8"):
        pytest.skip("that format is for the other device")

    def start(**options):
        settings = {"dtype": "bfloat16", "quantize": quantize, "max_context": 256}
        return make_engine(base, device, **settings | options)

    rows = [(prompt, name) for prompt in (PROMPT, [7] * 20) for name in ("a", "b", "", "c")]
    engines = {name: start(lora={name: lora[name]} if name else {}) for name in ("", *lora)}
    alone = [answers(engines[name], [prompt], name)[0] for prompt, name in rows]
    assert len({str(answer) for answer in alone}) == len(rows)
    prompts, names = zip(*rows, strict=True)
    assert answers(start(lora=lora), prompts * 2, names * 2) == alone * 2, "and from the cache"
    tight = start(lora=lora, overlaps=True, step_tokens=37, kv_cache_tokens=256, speculate="ngram")
    assert answers(tight, prompts, names) == alone


def test_unchanged_embeddings_beside_an_adapter_are_no_obstacle(engine, base, lora, tmp_path):
    """peft saves them if they were resized, which often only drops spare rows."""
    folder, stored = (
        shutil.copytree(lora["a"], tmp_path / "a"),
        load_file(base / "model.safetensors"),
    )
    copies = {f"base_model.model.{n}": t[:500].half() for n, t in stored.items() if len(t) == 512}
    path = folder / "adapter_model.safetensors"
    save_file(load_file(lora["a"] / path.name) | copies, path)
    engine.load_adapter("a", folder, replace=True)
    assert len(copies) == 2
    assert_as_peft(engine, base, lora["a"])


def test_all_linear_takes_in_a_small_gemmas_per_layer_inputs(tmp_path, device):
    base = save_family(tmp_path / "base", "gemma4 with layer inputs and shared KV")
    folder = save_adapter(tmp_path / "adapter", base, target_modules="all-linear")
    assert_as_peft(make_engine(base, device, lora={"a": folder}), base, folder)


def test_the_usual_targets_on_routed_experts_are_refused_in_the_users_words(tmp_path):
    base = save_family(tmp_path / "base", "qwen3_moe with dense layers")
    targets = [f"{name}_proj" for name in ("q", "k", "v", "o", "gate", "up", "down")]
    folder = save_adapter(tmp_path / "adapter", base, target_modules=targets)
    with pytest.raises(
        StartupError, match=r"routed experts.* gate_proj, up_proj and down_proj; train"
    ):
        make_engine(base, lora={"a": folder})


def test_an_adapter_on_int8_weights_is_as_near_to_peft_as_they_are(base, lora):
    plain, rounded = (make_engine(base, lora=lora, quantize=each) for each in (None, "int8"))
    error = (scores(rounded, "a") - peft_scores(base, lora["a"], PROMPT)).abs().mean()
    assert error < 1.5 * (scores(rounded) - scores(plain)).abs().mean()


@pytest.mark.slow
def test_an_adapter_on_a_quantized_checkpoint_matches_peft(tmp_path, device):
    base = save_row(tmp_path / "base", "compressed 4 bits, reordered")
    folder = save_adapter(tmp_path / "adapter", base / "dequantized")
    assert_as_peft(make_engine(base, device, lora={"a": folder}), base / "dequantized", folder)


def test_adapters_change_places_inside_recorded_steps(base, lora, monkeypatch):
    expected = {name: answers(make_engine(base, lora=lora), [[5]], name) for name in lora}
    engine = make_engine(base, max_loras=1, max_lora_rank=32)
    monkeypatch.delattr(graphs, "_Graph")
    monkeypatch.delattr(runner.Runner, "_run_eagerly")
    for name in ("b", "c", "a"):
        engine.load_adapter("only", lora[name], replace=True)
        assert answers(engine, [[5]], "only") == expected[name]


def test_pages_are_shared_only_under_the_same_adapter_and_weights(base, lora, tmp_path):
    def cached(adapter):
        return engine.generate([PROMPT], greedy(1), adapter)[0].end.cached_tokens

    engine = make_engine(base, lora=lora)
    assert [cached(name) for name in ("", "a", "a", "")] == [0, 0, 80, 80]
    engine.load_adapter("a", lora["c"], replace=True)
    assert cached("a") == 0
    new = save_checkpoint(tmp_path, seed=1)
    engine.update_weights(load_file(new / "model.safetensors"))
    assert answers(engine, adapter="a") == answers(make_engine(new, lora=lora), adapter="c")


def test_names_and_places_are_kept_count_of(base, lora):
    engine = make_engine(base, lora={"a": lora["a"]})
    for call, message in (
        (lambda: engine.load_adapter("a", lora["c"]), "already loaded"),
        (lambda: engine.load_adapter("c", lora["c"]), r"limit \(--max-loras\)"),
        (lambda: engine.load_adapter("a", lora["b"], True), "rank 24, but the limit is 16"),
        (lambda: engine.load_adapter("x\ny", lora["c"]), "printable"),
        (lambda: engine.unload_adapter("c"), "no adapter 'c'; loaded: 'a'"),
        (lambda: engine.stream([PROMPT], SAMPLED, "c"), "no adapter 'c'"),
        (lambda: engine.stream([PROMPT], SAMPLED, ["a", "a"]), "1 prompts came with 2 adapters"),
        (lambda: make_engine(base).load_adapter("a", lora["a"]), "start it with --max-loras"),
    ):
        with pytest.raises(InvalidRequest, match=message):
            call()
    engine.unload_adapter("a")
    engine.load_adapter("c", lora["c"])
    assert_as_peft(engine, base, lora["c"], "c")


def test_an_adapter_given_as_the_model_loads_its_base(base, lora, tmp_path):
    folder = shutil.copytree(lora["a"], tmp_path / "a")
    shutil.copy(base / "tokenizer.json", folder)
    (folder / "tokenizer_config.json").write_text(json.dumps({"eos_token": "<|pad|>"}))
    engine = make_engine(folder, lora={"b": lora["b"]})
    assert_as_peft(engine, base, lora["a"], "")
    assert_as_peft(engine, base, lora["b"], "b")
    [ended] = engine.generate([PROMPT], SamplingParams(max_tokens=5, logit_bias={0: 100}))
    assert ended.token_ids == [0], "at the end token that the adapter was trained with"


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"use_dora": True}, "use_dora is not supported"),
        ({"peft_type": "IA3"}, "peft_type 'IA3'"),
        ({"init_lora_weights": "pissa_niter_4"}, "init_lora_weights 'pissa_niter_4'"),
        ({"base_model.model.lm_head.weight": torch.ones(512, 128)}, "differs .* modules_to_save"),
        ({"base_model.model.lm_head.weight": torch.ones(513, 128)}, "tokens were added"),
        ({"alora_invocation_tokens": [3]}, "alora_invocation_tokens"),
        ({"target_parameters": ["q_proj.weight"]}, "target_parameters"),
        ({"use_what_comes_next": True}, "use_what_comes_next"),
        ({"r": 4}, r"has shape \(8, 256\), but .* call for \(4, 256\)"),
        ({"lora_alpha": "16"}, "lora_alpha is '16'"),
        ({"rank_pattern": {"(": 2}}, "no regular expression"),
        ({FACTOR.format("B"): None}, "q_proj.lora_B.weight is missing"),
        ({FACTOR.format("A"): torch.full((8, 128), torch.inf)}, "not finite"),
        ({"base_model.model.lm_head.lora_A.weight": torch.ones(8, 128)}, "lm_head is not a proj"),
        ({"base_model.model.model.embed_tokens.lora_embedding_A": torch.ones(8)}, "embed_tokens"),
    ],
    ids=lambda value: next(iter(value))[-24:] if isinstance(value, dict) else "",
)
def test_what_is_not_plain_lora_is_refused_by_name(engine, lora, tmp_path, changes, message):
    folder = shutil.copytree(lora["a"], tmp_path / "a")
    if next(iter(changes)).startswith("base_model"):
        tensors = load_file(lora["a"] / "adapter_model.safetensors") | changes
        kept = {name: tensor for name, tensor in tensors.items() if tensor is not None}
        save_file(kept, folder / "adapter_model.safetensors")
    else:
        edit_json(folder / "adapter_config.json", **changes)
    engine.load_adapter("a", lora["c"], replace=True)
    before = answers(engine, adapter="a")
    with pytest.raises(InvalidRequest, match=message):
        engine.load_adapter("a", folder, replace=True)
    assert answers(engine, adapter="a") == before


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"max_loras": 2}, "gives 3 adapters, but --max-loras is 2"),
        ({"max_lora_rank": 8}, "rank 24, but the limit is 8"),
        ({"max_loras": 10**9}, "do not fit"),
    ],
)
def test_a_start_without_room_for_its_adapters_is_refused(base, lora, options, message):
    with pytest.raises(StartupError, match=message):
        make_engine(base, lora=lora, **options)


@pytest.mark.slow
@pytest.mark.parametrize(("family", "ranks"), [("mistral", 4), ("qwen3_next", 2)])
def test_several_ranks_match_peft(family, ranks, tmp_path, device, monkeypatch):
    monkeypatch.setattr(leader, "choose_backend", lambda _: "gloo")
    base = save_family(tmp_path / "base", family)
    engine = make_engine(base, device, tensor_parallel=ranks, max_loras=2)
    before = answers(engine)
    engine.load_adapter("a", save_adapter(tmp_path / "adapter", base))
    assert_as_peft(engine, base, tmp_path / "adapter")
    assert answers(engine, [PROMPT] * 2, ["", "a"]) == before + answers(engine, adapter="a")
