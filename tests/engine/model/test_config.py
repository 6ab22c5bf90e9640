import json

import pytest

from pelton_common.errors import CheckpointError
from pelton_engine.core.request import Sampling
from pelton_engine.model.config.generation import read_generation_config
from pelton_engine.model.families import read_spec
from pelton_engine.model.spec import Attention, Layer, Mlp, ModelSpec, RampScaling, Rope

CONFIG = {
    "architectures": ["LlamaForCausalLM"],
    "num_hidden_layers": 2,
    "hidden_size": 96,
    "intermediate_size": 192,
    "num_attention_heads": 4,
    "vocab_size": 512,
    "max_position_embeddings": 32768,
}
LAYER = Layer(Attention(4, 4, 24, Rope(10_000.0, 24)), Mlp(192))
PLAIN = ModelSpec(96, 512, 32768, (LAYER, LAYER), 1e-6, False)
LLAMA3 = {
    "factor": 32,
    "low_freq_factor": 1,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 8192,
}
SCALED = {"rope": Rope(250_000, 24, (RampScaling(32, 1, 4, 8192),))}
GRANITE4 = {"model_type": "granitemoehybrid", "num_local_experts": 0}
QWEN3_MOE = {"model_type": "qwen3_moe", "num_experts": 4, "num_experts_per_tok": 2}
QWEN3_MOE |= {"moe_intermediate_size": 32}
MISTRAL, QWEN2 = ({"architectures": [f"{name}ForCausalLM"]} for name in ("Mistral", "Qwen2"))


def write(folder, **files):
    for name, content in files.items():
        (folder / f"{name}.json").write_text(json.dumps(content))
    return folder


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ({"architectures": None, "model_type": "llama", "head_dim": None}, {}),
        (
            {"head_dim": 64, "num_key_value_heads": 2},
            {"head_size": 64, "kv_heads": 2, "rope": Rope(10_000, 64)},
        ),
        ({"rope_theta": 250_000, "rope_scaling": None}, {"rope": Rope(250_000, 24)}),
        (
            {"rope_parameters": {"rope_theta": 2.5e5, "rope_type": "default"}},
            {"rope": Rope(250_000, 24)},
        ),
        ({"rope_theta": 250_000, "rope_scaling": {"rope_type": "llama3", **LLAMA3}}, SCALED),
        ({"rope_theta": 250_000, "rope_scaling": {"type": "llama3", **LLAMA3}}, SCALED),
        ({"rope_parameters": {"rope_theta": 250_000, "rope_type": "llama3", **LLAMA3}}, SCALED),
        (MISTRAL | {"sliding_window": 4096}, {"window": 4096}),
        (MISTRAL | {"sliding_window": None}, {}),
        (QWEN2 | {"sliding_window": 4096, "use_sliding_window": False}, {"qkv_bias": True}),
        (
            {"architectures": ["Qwen3ForCausalLM"]},
            {"head_norms": True, "head_size": 128, "rope": Rope(10_000, 128)},
        ),
        ({"model_type": "tuned"}, {}),
        ({"model_type": "qwen2"}, {"qkv_bias": True}),
    ],
)
def test_every_spelling_of_a_setting_is_understood(tmp_path, given, expected):
    assert read_spec(write(tmp_path, config=CONFIG | given)) == PLAIN.with_mixers(**expected)


@pytest.mark.parametrize("key", ["num_experts", "num_local_experts"])
def test_qwen3_30b_a3b_has_the_parameters_that_it_is_named_for(tmp_path, key):
    sizes = {"hidden_size": 2048, "num_hidden_layers": 48, "vocab_size": 151_936}
    sizes |= {"num_attention_heads": 32, "num_key_value_heads": 4, "head_dim": 128}
    experts = {key: 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768}
    spec = read_spec(write(tmp_path, config=CONFIG | {"model_type": "qwen3_moe"} | sizes | experts))
    assert round(spec.stored_parameters / 1e9, 1) == 30.5
    assert round(spec.step_parameters / 1e9) == 3


def test_a_byte_order_mark_and_crlf_are_ignored(tmp_path):
    text = json.dumps(CONFIG, indent=2)
    (tmp_path / "config.json").write_text(text, encoding="utf-8-sig", newline="\r\n")
    assert read_spec(tmp_path) == PLAIN


@pytest.mark.parametrize(
    ("given", "words"),
    [
        ({"architectures": ["GPT2LMHeadModel"]}, "'GPT2LMHeadModel' is not supported"),
        ({"rope_parameters": {"rope_type": "dynamic"}}, "'dynamic' is not supported"),
        ({"rope_scaling": {"type": "longrope", "short_factor": [1]}}, "list of 12 items"),
        ({"rope_scaling": {"rope_type": "llama3"}}, "factor is missing"),
        ({"rope_scaling": {"factor": 8}}, "rope_type is missing"),
        (
            {"model_type": "llama", "architectures": ["LlamaForSequenceClassification"]},
            "not supported",
        ),
        (GRANITE4 | {"layer_types": ["conv", "attention"]}, "layer_types 'conv'"),
        (QWEN3_MOE | {"num_experts_per_tok": 5}, "is 5, but num_experts is only 4"),
        (QWEN3_MOE | {"mlp_only_layers": "0,1"}, "list of whole numbers"),
        (QWEN3_MOE | {"moe_intermediate_size": None}, "moe_intermediate_size is missing"),
        ({"hidden_act": "gelu"}, "hidden_act 'gelu'"),
        ({"model_type": "smollm3", "no_rope_layers": [1]}, "list of 2 items"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"hidden_size": None}, "hidden_size is missing"),
        ({"hidden_size": "96"}, "hidden_size is '96'"),
        ({"num_hidden_layers": 0}, "num_hidden_layers is 0"),
        ({"num_key_value_heads": 3}, "no multiple"),
        ({"tie_word_embeddings": "false"}, "true or false"),
    ],
)
def test_a_setting_that_would_change_the_maths_is_refused_by_name(tmp_path, given, words):
    with pytest.raises(CheckpointError, match=rf"config\.json: .*{words}"):
        read_spec(write(tmp_path, config=CONFIG | given))


@pytest.mark.parametrize(
    "tokenizer_files",
    [
        {
            "tokenizer_config": {
                "eos_token": "</s>",
                "added_tokens_decoder": {"1": {"content": "<s>"}, "2": {"content": "</s>"}},
            }
        },
        {
            "tokenizer_config": {"eos_token": {"content": "</s>"}},
            "tokenizer": {"added_tokens": [{"id": 2, "content": "</s>"}]},
        },
        {
            "special_tokens_map": {"eos_token": "</s>"},
            "tokenizer": {"added_tokens": [{"id": 2, "content": "</s>"}]},
        },
    ],
)
def test_the_end_tokens_are_all_that_any_file_declares(tmp_path, tokenizer_files):
    write(tmp_path, config=CONFIG | {"eos_token_id": 5}, generation_config={"eos_token_id": [7, 8]})
    assert read_generation_config(write(tmp_path, **tokenizer_files)).end_ids == {2, 5, 7, 8}


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ({"temperature": None, "max_new_tokens": 5}, Sampling()),
        ({"do_sample": False, "temperature": 0.7}, Sampling(temperature=0)),
        ({"temperature": 0.6, "top_p": 0.9, "top_k": -1}, Sampling(temperature=0.6, top_p=0.9)),
        ({"top_k": 20, "repetition_penalty": 1.1}, Sampling(top_k=20, repetition_penalty=1.1)),
    ],
)
def test_sampling_defaults_come_from_the_generation_config(tmp_path, given, expected):
    write(tmp_path, config=CONFIG, generation_config=given)
    assert read_generation_config(tmp_path).sampling == expected


@pytest.mark.parametrize("given", [{"top_p": 1.5}, {"temperature": -1}, {"eos_token_id": "</s>"}])
def test_a_bad_default_fails_at_start_up_and_not_in_every_request(tmp_path, given):
    with pytest.raises(CheckpointError, match=rf"generation_config\.json: {next(iter(given))}"):
        read_generation_config(write(tmp_path, config=CONFIG, generation_config=given))
