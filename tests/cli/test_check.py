import json
import re
import shutil

import pytest
import torch
from safetensors.torch import load_file

from pelton_cli.main import main
from pelton_engine.runtime import memory
from tests.adapters import save_adapter
from tests.checkpoints import load_reference
from tests.engine.reference import make_engine
from tests.families import save_family


@pytest.fixture
def small_files(tiny_folder, tmp_path):
    ignore = shutil.ignore_patterns("*.safetensors")
    return shutil.copytree(tiny_folder, tmp_path / "model", ignore=ignore)


def check(capsys, *words):
    assert main(["check", "--device=cpu", *map(str, words)]) == 0
    return dict(re.findall(r"^  (.+?)  +(.*)", capsys.readouterr().out, re.MULTILINE))


def test_it_gives_each_tiers_size_and_makes_no_folder(small_files, tmp_path, capsys):
    assert not {"KV host", "KV disk"} & check(capsys, small_files).keys()
    said = check(capsys, small_files, "--kv-host-gb=0.5", "--kv-disk", tmp_path / "kv")
    assert (said["KV host"], said["KV disk"]) == ("up to 0.5 GiB", "up to 32 GiB")
    assert not (tmp_path / "kv").exists()


def test_it_foretells_what_loading_gives(small_files, tiny_folder, capsys):
    said = check(capsys, small_files, "--dtype=float32", "--kv-cache-tokens=1000")
    reference = load_reference(tiny_folder)
    assert said["weights"] == f"{4 * reference.num_parameters() / 1e6:.1f} MB"

    cache = reference(torch.zeros(1, 2048, dtype=torch.long)).past_key_values
    size = sum(layer.keys.nbytes + layer.values.nbytes for layer in cache.layers)
    assert said["context"] == f"{size / 1e6:.1f} MB for 2,048 tokens"

    context = make_engine(tiny_folder, kv_cache_tokens=1000).runner.capacity.max_context
    assert f"about {context:,} tokens, which then caps the context" in said["KV cache"]
    assert said["tools"] == "in the form of Hermes"


@pytest.mark.parametrize("family", ["gemma3", "qwen3_5"])
def test_groups_that_outgrow_the_default_budget_leave_full_pages(
    family, small_files, tmp_path, capsys, monkeypatch
):
    shutil.copy(save_family(tmp_path / "family", family) / "config.json", small_files)
    monkeypatch.setattr(memory, "_CPU_POOL_BYTES", 200_000)
    assert re.search(r"about [1-9]\d* tokens", check(capsys, small_files)["KV cache"])


def test_it_counts_the_adapters_memory(small_files, tiny_folder, tmp_path, capsys):
    stored = load_file(
        save_adapter(tmp_path / "a", tiny_folder, r=32) / "adapter_model.safetensors"
    )
    said = check(capsys, small_files, "--lora", f"a={tmp_path / 'a'}", "--max-loras=100")
    assert said["adapters"] == f"{100 * 2 * sum(map(torch.numel, stored.values())) / 1e6:.1f} MB"


def test_it_reads_the_forms_from_the_template_that_would_be_used(small_files, capsys):
    template = small_files / "other.jinja"
    template.write_text("{{ messages[0].content }}")
    said = check(capsys, small_files, "--chat-template", template)
    assert said["tools"].startswith("none") and said["reasoning"] == "none"
    template.write_text("{{ messages[0].content }}{% if enable_thinking %}<think>{% endif %}")
    said = check(capsys, small_files, "--chat-template", template)
    assert said["reasoning"] == "from <think> to </think>; the template can turn it off"


@pytest.mark.parametrize(
    ("change", "flags", "words"),
    [
        ({"model_type": "mamba", "architectures": ["MambaForCausalLM"]}, [], "is not supported"),
        ({"quantization_config": {"quant_method": "bitsandbytes"}}, [], "quantized"),
        ({"intermediate_size": 2**30}, [], "GB of memory to load"),
        ({}, ["--tensor-parallel=3"], "does not divide"),
        ({}, [f"--max-loras={10**9}"], "adapters of rank 16 do not fit"),
        ({}, ["--quantize=fp8"], "needs a GPU"),
        ({}, [f"--kv-cache-tokens={10**12}"], "does not fit"),
    ],
)
def test_it_gives_the_refusal_that_serving_would(small_files, capsys, change, flags, words):
    config = small_files / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | change))
    assert main(["check", str(small_files), "--device=cpu", *flags]) == 1
    printed = capsys.readouterr()
    assert words in printed.err and not printed.out
