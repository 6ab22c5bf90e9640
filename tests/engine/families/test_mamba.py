"""What only the families with Mamba-2 have. test_hybrids.py has what any recurrence must do."""

import math
from copy import deepcopy
from pathlib import Path

import pytest
import torch
import transformers

from benchmarks.shapes import SHAPES
from pelton_common.errors import CheckpointError, StartupError
from pelton_engine.model.config.settings import Settings
from pelton_engine.model.families import describe
from pelton_engine.model.layers.recurrent import recurrent_sizes
from pelton_engine.model.loading.checkpoint import table_name
from pelton_engine.model.loading.parameters import list_parameters, stored_shapes
from pelton_engine.options import EngineOptions
from pelton_engine.parallel import leader
from pelton_engine.runtime.device import check_support
from pelton_kernels.cuda.recurrent import check_recurrence
from tests.checkpoints import load_reference
from tests.engine.reference import (
    assert_same_bits_alone_and_together,
    assert_scores_as_reference,
    edit_json,
    edit_weights,
    make_engine,
    prompt_scores,
    random_prompt,
)
from tests.families import save_family

NANO, GRANITE = (SHAPES[name].config for name in ("nemotron3-30B-A3B", "granite4-h-350M"))
DENSE = NANO | {"hybrid_override_pattern": "M-M-M*-", "num_key_value_heads": 8}
# With fewer layers.
PUBLISHED = {
    "Nemotron 3 Nano": NANO,
    "Nemotron 3 Super": NANO
    | {"hidden_size": 4096, "mamba_num_heads": 128, "hybrid_override_pattern": "ME*E"}
    | {"n_routed_experts": 512, "num_experts_per_tok": 22, "moe_latent_size": 1024}
    | {"moe_intermediate_size": 2688, "time_step_limit": [0.0, math.inf]},
    "Nemotron Nano 2": DENSE
    | {"hidden_size": 4480, "intermediate_size": 15680, "num_attention_heads": 40}
    | {"mamba_num_heads": 128, "mamba_head_dim": 80, "time_step_limit": [0.0, 1e308]},
    "Nemotron-H 56B": DENSE
    | {"hidden_size": 8192, "intermediate_size": 32768, "num_attention_heads": 64}
    | {"mamba_num_heads": 256, "ssm_state_size": 256},
    "Granite 4 H 350M": GRANITE,
    "Granite 4 H Tiny": GRANITE
    | {"hidden_size": 1536, "head_dim": 128, "mamba_d_head": 64, "intermediate_size": 512}
    | {"num_local_experts": 64, "num_experts_per_tok": 6, "shared_intermediate_size": 1024},
}


def spec_of(config):
    return describe(Settings(Path("config.json"), config))


@pytest.mark.slow
@pytest.mark.parametrize("name", PUBLISHED)
def test_a_published_size_has_the_tensors_of_transformers_and_fits_the_gpu_kernels(name, tmp_path):
    spec = spec_of(PUBLISHED[name])
    settings = transformers.AutoConfig.for_model(**deepcopy(PUBLISHED[name]))
    settings.save_pretrained(tmp_path)
    assert describe(Settings.read(tmp_path / "config.json")) == spec, "as it is saved today"
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(settings)
    shapes = {table_name(key, spec): each.shape for key, each in model.state_dict().items()}
    assert stored_shapes(list_parameters(spec)) == shapes
    assert spec.stored_parameters == pytest.approx(model.num_parameters(), rel=0.005)
    for ranks in (1, 2, 4):
        check_recurrence(recurrent_sizes(spec.share(ranks).recurrent_mixers[0]))


def test_nemotron_loads_as_published_and_as_transformers_holds_it(tmp_path):
    published, held = (
        save_family(tmp_path / "published", "nemotron_h with experts"),
        tmp_path / "held",
    )
    load_reference(published, torch.bfloat16).save_pretrained(held, save_original_format=False)
    assert b"backbone.layers.1.mixer.experts.9." in (published / "model.safetensors").read_bytes()
    assert b"model.layers.1.mixer.experts.up_proj" in (held / "model.safetensors").read_bytes()
    edit_weights(
        published, lambda tensors: tensors.update({"mtp.layers.0.enorm.weight": torch.ones(8)})
    )
    older = {"hybrid_override_pattern": "ME*-", "attention_head_dim": 64, "mamba_n_groups": 4}
    edit_json(published / "config.json", ["layers_block_type", "head_dim", "n_groups"], **older)
    scores = [prompt_scores(make_engine(each), random_prompt(40)) for each in (published, held)]
    assert torch.equal(*scores)


def test_the_cpu_takes_any_sizes(tmp_path):
    sizes = {"mamba_num_heads": 6, "mamba_head_dim": 21, "ssm_state_size": 10, "conv_kernel": 6}
    folder = save_family(tmp_path, "nemotron_h", **sizes, use_bias=True)
    assert_scores_as_reference(make_engine(folder, step_tokens=19), folder, random_prompt(70))


@pytest.mark.slow
def test_four_ranks_share_two_groups(tmp_path, monkeypatch):
    monkeypatch.setattr(leader, "choose_backend", lambda _: "gloo")
    folder = save_family(tmp_path, "nemotron_h", use_conv_bias=True)
    engine = make_engine(folder, tensor_parallel=4, prefix_cache=False)
    assert_scores_as_reference(engine, folder, random_prompt(70))
    assert_same_bits_alone_and_together(engine)


@pytest.mark.parametrize(
    ("config", "words"),
    [
        (NANO | {"hybrid_override_pattern": "M*X"}, r"is 'M\*X', but must be made of"),
        (NANO | {"hybrid_override_pattern": None}, "hybrid_override_pattern is None"),
        (NANO | {"hybrid_override_pattern": "ME"}, "no layer is full_attention"),
        (NANO | {"layers_block_type": ["attention", None]}, "layers_block_type holds a null"),
        (NANO | {"n_groups": 5}, "mamba_num_heads 64 is no multiple of n_groups 5"),
        (NANO | {"n_group": 2}, "n_group 2 is not supported"),
        (NANO | {"mlp_hidden_act": "gelu"}, "mlp_hidden_act 'gelu'"),
        (NANO | {"time_step_limit": [0.0, 5.0]}, r"time_step_limit \[0.0, 5.0\] is not"),
        (NANO | {"time_step_limit": [0.1, math.inf]}, r"time_step_limit \[0.1, inf\] is not"),
        (GRANITE | {"mamba_d_head": 64}, "mamba_d_head 64 is not supported"),
        (GRANITE | {"mamba_n_heads": 100}, "mamba_n_heads 100 does not divide"),
        (GRANITE | {"mamba_d_conv": 1}, "mamba_d_conv must be from 2 to 16"),
    ],
)
def test_settings_that_it_cannot_follow_are_refused(config, words):
    with pytest.raises(CheckpointError, match=words):
        spec_of(config)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"ssm_state_size": 64}, "state size of 128 or 256, not 64"),
        ({"mamba_head_dim": 24}, "not 24 in 192"),
        ({"conv_kernel": 3}, "convolution of 4, not 3"),
        ({"n_groups": 1, "mamba_num_heads": 256}, "up to 8192, not 16384"),
    ],
)
def test_a_gpu_refuses_sizes_that_its_kernels_lack(change, words):
    with pytest.raises(StartupError, match=f"{words}; this model runs with --device cpu"):
        check_support(spec_of(NANO | change), EngineOptions(), torch.device("cuda"))
