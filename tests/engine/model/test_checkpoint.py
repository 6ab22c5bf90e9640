"""Checkpoints as people have them: each loads, or gets one line that names the file."""

import json
import logging
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from pelton_common.errors import CheckpointError
from pelton_engine.model.loading.checkpoint import Checkpoint
from pelton_engine.model.loading.files import weight_files
from tests.checkpoints import save_checkpoint, save_tokenizer
from tests.engine.drafters.rows import save_pair
from tests.engine.reference import (
    assert_scores_as_reference,
    edit_json,
    edit_weights,
    greedy,
    make_engine,
    prompt_scores,
    random_prompt,
    reference_logits,
)
from tests.families import save_family

EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"
PROMPT = random_prompt(40)
LFS_POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 1000\n"


@pytest.fixture
def folder(tiny_model, tmp_path):
    return shutil.copytree(tiny_model, tmp_path / "model")


def scores(folder, **options):
    return prompt_scores(make_engine(folder, **options), PROMPT).tolist()


def refusal(folder):
    with pytest.raises(CheckpointError) as failure:
        Checkpoint(folder)
    assert "\n" not in str(failure.value)
    return str(failure.value)


def test_shards_equal_one_file_and_a_missing_one_is_named(tiny_model, tmp_path):
    folder = save_checkpoint(tmp_path, max_shard_size="400KB")
    shards = sorted(folder.glob("model-*.safetensors"))
    assert len(shards) >= 3
    (folder / "consolidated.safetensors").write_bytes(b"a stray file")
    assert scores(folder) == scores(tiny_model)
    shards[1].unlink()
    assert f"{shards[1]} is missing" in refusal(folder)
    (folder / "model.safetensors.index.json").unlink()
    assert "model.safetensors.index.json is missing" in refusal(folder)


def test_an_index_may_add_files_to_a_single_one(tmp_path):
    """As AutoRound saves an MTP head, which transformers drops."""
    folder, _ = save_pair(tmp_path, "mtp")
    single, extra = folder / "model.safetensors", folder / "model_extra_tensors.safetensors"
    tensors = load_file(single)
    head = {name: tensors.pop(name).clone() for name in list(tensors) if name.startswith("mtp.")}
    save_file(head, extra)
    edit_weights(folder, lambda stored: [stored.pop(name) for name in head])
    files = dict.fromkeys(tensors, single.name) | dict.fromkeys(head, extra.name)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    assert make_engine(folder, speculate="mtp").generate([PROMPT], greedy(4))
    extra.unlink()
    assert weight_files(folder) == [single]


@pytest.mark.parametrize("index", ['{"weight_map": {"a": "old.safetensors"}}', "cut off"])
def test_a_single_file_outranks_an_index_that_does_not_name_it(folder, index):
    (folder / "model.safetensors.index.json").write_text(index)
    (folder / "old.safetensors").touch()
    assert weight_files(folder) == [folder / "model.safetensors"]


def test_a_folder_of_symlinks_loads(tiny_model, tmp_path):
    for path in tiny_model.iterdir():
        (tmp_path / path.name).symlink_to(path)
    assert scores(tmp_path) == scores(tiny_model)


def test_tied_embeddings_load_with_or_without_a_stored_head(tiny_model, folder):
    edit_json(folder / "config.json", tie_word_embeddings=True)
    assert scores(folder) == scores(tiny_model), "a head that differs is used as it is"
    edit_weights(folder, lambda tensors: tensors[HEAD].copy_(tensors[EMBEDDING]))
    with_copy = scores(folder)
    edit_weights(folder, lambda tensors: tensors.pop(HEAD))
    assert scores(folder) == with_copy != scores(tiny_model)
    edit_json(folder / "config.json", tie_word_embeddings=False)
    assert f"lack {HEAD}" in refusal(folder)
    edit_json(folder / "config.json", tie_word_embeddings=True)
    edit_weights(folder, lambda tensors: tensors.update({HEAD: tensors.pop(EMBEDDING)}))
    assert scores(folder) == with_copy, "the head alone will do"


@pytest.mark.parametrize("spelling", [{"torch_dtype": "bfloat16"}, {}])
def test_the_dtype_need_not_be_spelled_out(tiny_model, folder, spelling):
    edit_json(folder / "config.json", drop=["dtype"], **spelling)
    assert make_engine(folder, dtype="auto").runner.dtype_name == "bfloat16"
    assert scores(folder, dtype="auto") == scores(tiny_model, dtype="auto")


@pytest.mark.parametrize("spelling", ["rope_parameters", "rope_scaling"])
def test_llama3_rope_matches_the_reference_in_both_spellings(tmp_path, device, spelling):
    scaling = {"rope_type": "llama3", "factor": 8.0, "original_max_position_embeddings": 64}
    scaling |= {"low_freq_factor": 1.0, "high_freq_factor": 4.0}
    folder = save_checkpoint(tmp_path, rope_parameters={"rope_theta": 250_000.0, **scaling})
    if spelling == "rope_scaling":
        old = {"rope_theta": 250_000, "rope_scaling": scaling}
        edit_json(folder / "config.json", drop=["rope_parameters"], **old)
    assert_scores_as_reference(make_engine(folder, device), folder, random_prompt(200))


def test_the_head_size_need_not_divide_the_hidden_size(tmp_path):
    folder = save_checkpoint(tmp_path, hidden_size=96, head_dim=64)
    assert Checkpoint(folder).table["0.qkv"].pieces[0].shape == (256, 96)
    assert_scores_as_reference(make_engine(folder), folder, PROMPT)


@pytest.mark.parametrize("stored", [torch.float32, torch.float16], ids=str)
def test_activations_beyond_float16_stay_finite_with_default_settings(tmp_path, device, stored):
    def enlarge(tensors):
        tensors[EMBEDDING] *= 20_000
        tensors[EMBEDDING][:, 0] = min(90_000, torch.finfo(stored).max)

    folder = save_checkpoint(tmp_path, dtype=stored)
    edit_weights(folder, enlarge)
    expected = reference_logits(folder, PROMPT)[:-1].log_softmax(1)[range(39), PROMPT[1:]]
    errors = prompt_scores(make_engine(folder, device, dtype="auto"), PROMPT) - expected
    assert errors.abs().mean() < 0.05


@pytest.mark.parametrize("size", [0, 5, 300, -1])
def test_a_file_that_is_cut_off_is_called_truncated(folder, size):
    path = folder / "model.safetensors"
    path.write_bytes(path.read_bytes()[:size])
    assert f"{path} is truncated" in refusal(folder)


@pytest.mark.parametrize("name", ["model.safetensors", "config.json"])
def test_a_git_lfs_pointer_is_named(folder, name):
    (folder / name).write_bytes(LFS_POINTER)
    assert f"{name} is a Git LFS pointer" in refusal(folder)


def test_a_pickle_is_never_opened(folder):
    (folder / "model.safetensors").rename(folder / "pytorch_model.bin")
    assert "pytorch_model.bin is a pickle" in refusal(folder)


@pytest.mark.parametrize(
    ("name", "tensor", "words"),
    [
        (
            "model.norm.weight",
            torch.ones(127),
            "has shape (127,), but config.json calls for (128,)",
        ),
        (HEAD, torch.ones(512, 128, dtype=torch.int8), "pre-quantized to I8"),
    ],
    ids=["shape", "dtype"],
)
def test_a_tensor_that_does_not_fit_the_config_is_named(folder, name, tensor, words):
    edit_weights(folder, lambda tensors: tensors.update({name: tensor}))
    assert f"model.safetensors: {name} " in refusal(folder)
    assert words in refusal(folder)


@pytest.mark.parametrize(
    ("name", "tensor"),
    [
        ("model.layers.0.self_attn.q_proj.bias", torch.ones(256)),
        ("model.layers.2.input_layernorm.weight", torch.ones(128)),
        ("v_head.steps", torch.ones(3, dtype=torch.int64)),
    ],
)
def test_a_tensor_that_is_never_used_is_skipped_and_named(tiny_model, folder, caplog, name, tensor):
    edit_weights(folder, lambda tensors: tensors.update({name: tensor}))
    assert scores(folder) == scores(tiny_model) and f"skipped {name}," in caplog.text


@pytest.mark.parametrize("module", ["experts", "moe.experts"])
def test_each_layer_may_have_its_experts_stacked_or_apart(tmp_path, module):
    def unstack(tensors):
        gate_up, down = (tensors.pop(f"{layer}.experts.{n}_proj") for n in ("gate_up", "down"))
        for i, matrices in enumerate(zip(*gate_up.chunk(2, 1), down, strict=True)):
            for name, matrix in zip(("gate", "up", "down"), matrices, strict=True):
                tensors[f"{layer}.{module}.{i}.{name}_proj.weight"] = matrix.clone()

    folder, layer = save_family(tmp_path, "gemma4 with experts"), "model.layers.1"
    expected = scores(folder)
    edit_weights(folder, unstack)
    assert scores(folder) == expected


def test_yarn_extends_the_context_and_ignores_what_transformers_does(folder, caplog):
    yarn = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32}
    changes = {"max_position_embeddings": 40, "rope_scaling": yarn | {"attn_factor": 0.5}}
    edit_json(folder / "config.json", drop=["rope_parameters"], **changes)
    engine = make_engine(folder)
    assert engine.runner.capacity.max_context == 128 and "attn_factor" in caplog.text
    assert_scores_as_reference(engine, folder, random_prompt(120))


def test_a_quantization_config_over_plain_tensors_is_called_a_leftover(folder):
    edit_json(folder / "config.json", quantization_config={"quant_method": "bitsandbytes"})
    assert "quantization_config" in refusal(folder) and "delete it" in refusal(folder)


@pytest.mark.parametrize(
    "spellings",
    [
        {"language_model.model.": "model.language_model.", "vision_tower": "model.vision_tower"},
        {"language_model.": "language_model."},
    ],
    ids=["nested", "as published"],
)
def test_a_multimodal_checkpoint_serves_text_and_never_reads_its_towers(
    tmp_path, spellings, caplog
):
    def respell(tensors):
        for name in list(tensors):
            tokenizer_size = next(
                (name.replace(*s) for s in spellings.items() if s[0] in name), name
            )
            tensor = tensors.pop(name)
            tensors[tokenizer_size] = (
                torch.ones(3, dtype=torch.int8) if "vision" in name else tensor
            )

    folder = save_family(tmp_path, "ministral3")
    expected = scores(folder)
    edit_weights(folder, respell)
    caplog.clear()
    assert scores(folder) == expected
    assert "only text is served" in caplog.text and "vision_tower" in caplog.text


@pytest.mark.parametrize(
    ("files", "options", "words"),
    [
        ({"adapter_model.safetensors": ""}, {}, "adapter_model.safetensors is not applied"),
        ({"generation_config.json": '{"bad_words_ids": [[5, 6]]}'}, {}, "bad_words_ids"),
        ({}, {"max_context": 10**6}, "--max-context 1000000 is above"),
        ({}, {"memory_fraction": 0.5, "kv_cache_tokens": None}, "no effect on a CPU"),
    ],
)
def test_what_has_no_effect_is_named_at_start(folder, caplog, files, options, words):
    make_engine(folder)
    assert not [record for record in caplog.records if record.levelno >= logging.WARNING]
    for name, content in files.items():
        (folder / name).write_text(content)
    make_engine(folder, **options)
    assert words in caplog.text


@pytest.mark.parametrize(
    "processors", [{}, {"temperature": 2}, {"logit_bias": {500: 100}}], ids=str
)
def test_a_spare_row_of_the_embedding_is_never_sampled(folder, device, processors):
    edit_weights(folder, lambda tensors: tensors[HEAD][300:].mul_(10))

    def highest():
        return max(
            make_engine(folder, device).generate([PROMPT], greedy(30, **processors))[0].token_ids
        )

    assert highest() >= 300
    save_tokenizer(folder, 300)
    assert highest() < 300


def test_random_weights_need_only_a_config_and_are_the_same_at_every_start(folder, device, caplog):
    stored = scores(folder)
    (folder / "model.safetensors").unlink()
    first, second = (scores(folder, device=device, random_weights=True) for _ in range(2))
    assert first == second != stored
    assert 0.5 < torch.tensor(first).std() < 5
    assert "the weights are random" in caplog.text
