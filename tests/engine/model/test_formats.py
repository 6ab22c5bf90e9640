"""Quantized checkpoints as people have them: each loads, or gets one line that says why not."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file

from benchmarks.formats import FORMATS
from pelton_common.errors import CheckpointError
from pelton_engine.estimate import estimate
from pelton_engine.model.config.settings import Settings
from pelton_engine.model.loading.checkpoint import Checkpoint
from pelton_engine.model.loading.loader import Loader
from pelton_engine.model.loading.quant import describe, read_quantization
from pelton_engine.model.loading.updates import open_update
from pelton_engine.options import EngineOptions
from pelton_kernels.cpu import CpuOps
from pelton_kernels.weights import Format
from tests.checkpoints import save_checkpoint
from tests.engine.model.test_checkpoint import PROMPT, refusal, scores
from tests.engine.reference import assert_scores_as_reference, edit_json, edit_weights, make_engine
from tests.exported import AutoRound, ModelOpt, export
from tests.families import save_family
from tests.quantized import PROJECTIONS, Awq, BlockFp8, Mixed, floats, integers, nvfp4, quantize

DOWN = "model.layers.1.mlp.down_proj"
AWQ, GPTQ, FP8 = ({"quant_method": method, "bits": 4} for method in ("awq", "gptq", "fp8"))
MODELOPT, AUTO_ROUND = FORMATS["nvfp4"], {"quant_method": "auto-round", "bits": 4}
AUTO_ROUND_FLOATS = AUTO_ROUND | {"packing_format": "auto_round:llm_compressor", "group_size": 16}


@pytest.fixture
def plain(tiny_model, tmp_path):
    return shutil.copytree(tiny_model, tmp_path / "model")


@pytest.fixture
def folder(plain):
    return quantize(plain, integers(symmetric=False, reordered=True))


def compressed(layout="pack-quantized", **weights):
    config = integers().config()
    config["config_groups"]["group_0"]["format"] = layout
    config["config_groups"]["group_0"]["weights"] |= weights
    return config


def preset(*names):
    """The config that the library writes for these schemes of its own."""
    from compressed_tensors.quantization import preset_name_to_scheme

    groups = {name: preset_name_to_scheme(name, [f"re:{name}"]).model_dump() for name in names}
    return {"quant_method": "compressed-tensors", "config_groups": groups}


def load_matrices(folder, keys, format=Format.PLAIN):
    load = Loader(
        Checkpoint(folder), CpuOps(torch.bfloat16), torch.device("cpu"), torch.bfloat16, format
    )
    return [load.matrix(key) for key in keys]


@pytest.mark.parametrize(
    ("config", "found", "loads"),
    [
        ({"quant_method": "bitsandbytes"}, "'bitsandbytes'", "auto-round, awq, compressed-tensors"),
        ({"bits": 4, "group_size": 64}, "no quant_method", "auto-round, awq, compressed-tensors"),
        ("awq", "'awq'", "must be an object"),
        (AWQ | {"bits": 8}, "bits 8", "with 4"),
        (AWQ | {"version": "GEMV"}, "version 'gemv'", "'gemm'"),
        (AWQ | {"group_size": 16}, "group_size 16", "32, 64, 128"),
        (AWQ | {"modules_to_not_convert": "gate"}, "'gate'", "a list of names"),
        (GPTQ | {"bits": 3}, "bits 3", "4 or 8"),
        (GPTQ | {"dynamic": {"+:.*down": {"bits": 2}}}, "bits 2", "4 or 8"),
        (GPTQ | {"dynamic": {"-:(": {}}}, "'('", "regular expression"),
        (GPTQ | {"checkpoint_format": "marlin"}, "'marlin'", "'gptq' or 'gptq_v2'"),
        (FP8 | {"fmt": "e5m2"}, "'e5m2'", "'e4m3'"),
        (FP8 | {"weight_block_size": [128, 100]}, "[128, 100]", "[128, 128]"),
        (compressed(num_bits=2), "num_bits 2", "4 or 8"),
        (compressed("mxfp8-quantized"), "mxfp8", "'pack-quantized'"),
        (compressed(type="float", group_size=32), "group_size 32", "with 16"),
        (MODELOPT | {"quant_algo": "NVFP4_AWQ"}, "'NVFP4_AWQ'", "'NVFP4'"),
        (MODELOPT | {"group_size": 32}, "group_size 32", "with 16"),
        (MODELOPT | {"quant_algo": "MIXED_PRECISION"}, "quantized_layers", "hf_quant_config"),
        (AUTO_ROUND | {"extra_config": {"lm_head": {"bits": 2}}}, "bits 2", "4 or 8"),
        (AUTO_ROUND | {"data_type": "mx_fp"}, "'mx_fp'", "'int'"),
        (AUTO_ROUND | {"packing_format": "auto_round:mlx"}, "mlx", "'auto_round:auto_gptq'"),
        (compressed(strategy="tensor_group"), "'tensor_group'", "'channel'"),
        (compressed() | {"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparse", "'dense'"),
        (compressed() | {"transform_config": {"config_groups": {}}}, "transform", "no rotations"),
        (AUTO_ROUND | {"rotation_config": {"block_size": 32}}, "rotation_config", "no rotations"),
        (AUTO_ROUND | {"spinquant_config": {"r4": True}}, "spinquant_config", "no rotations"),
        (GPTQ | {"spinquant_config": {"r4": True}}, "spinquant_config", "no rotations"),
        (AUTO_ROUND_FLOATS | {"data_type": "mx_fp"}, "'mx_fp'", "'nv_fp'"),
        (AUTO_ROUND_FLOATS | {"data_type": "nv_fp", "group_size": 32}, "group_size 32", "with 16"),
        ({"quant_method": "modelopt_mxfp8", "quant_algo": "MXFP8"}, "'MXFP8'", "'NVFP4'"),
    ],
)
def test_another_method_width_or_group_is_refused_with_what_loads(plain, config, found, loads):
    edit_json(plain / "config.json", quantization_config=config)
    (plain / "model.safetensors").unlink()  # it is refused before any are needed
    for start in (make_engine, lambda folder: estimate(EngineOptions(str(folder), "cpu"))):
        with pytest.raises(CheckpointError, match=r"^\S+config\.json: [^\n]+$") as failure:
            start(plain)
        assert found in str(failure.value) and loads in str(failure.value)


@pytest.mark.parametrize(
    ("part", "tensor", "words"),
    [
        ("weight_scale", torch.ones(128, 2), "F32 of shape (128, 4) for a matrix of (128, 256)"),
        ("weight_scale", torch.ones(4, 128), "4-bit integers in groups of 64"),
        ("weight_scale", None, "is no part of a matrix in compressed-tensors"),
        ("weight_packed", torch.ones(128, 32), "is F32 of shape (128, 32), but must be I32"),
        ("weight_zero_point", None, "weight_zero_point is missing"),
    ],
)
def test_a_tensor_that_does_not_fit_its_format_is_named(folder, part, tensor, words):
    name = f"{DOWN}.{part}"
    edit_weights(folder, lambda t: t.pop(name) if tensor is None else t.update({name: tensor}))
    assert f"model.safetensors: {DOWN}." in refusal(folder) and words in refusal(folder)


@pytest.mark.parametrize("group", [-1, 4])
def test_a_column_in_no_group_is_called_damaged(folder, group):
    edit_weights(folder, lambda tensors: tensors[f"{DOWN}.weight_g_idx"][7].fill_(group))
    with pytest.raises(CheckpointError, match=f"{DOWN}.weight is damaged.* outside 0 to 3"):
        make_engine(folder)


def test_transposed_experts_in_fp8_are_refused_even_where_their_shapes_would_fit(tmp_path):
    quantize(save_family(tmp_path, "gpt_oss", intermediate_size=128), BlockFp8(), ".*down_proj$")
    assert "down_proj is pre-quantized to F8_E4M3" in refusal(tmp_path)


def test_quantized_tensors_with_no_config_are_named(folder):
    edit_json(folder / "config.json", drop=["quantization_config"])
    assert "config.json has no quantization_config" in refusal(folder)


def test_what_tools_leave_beside_the_weights_changes_nothing(folder):
    expected, config = scores(folder), json.loads((folder / "config.json").read_text())
    extras = {f"{DOWN}.{name}": torch.ones(1) for name in ("input_scale", "input_zero_point")}
    extras |= {"model.layers.0.self_attn.k_scale": torch.ones(()), f"{DOWN}.bias": torch.zeros(128)}
    edit_weights(folder, lambda tensors: tensors.update(extras))
    older = config["quantization_config"] | {"quant_method": "compressed_tensors"}
    edit_json(folder / "config.json", quantization_config=None, compression_config=older)
    assert scores(folder) == expected


@pytest.mark.parametrize("byte", [0x7F, 0x81])
def test_an_nvfp4_scale_that_is_no_size_is_called_damaged(plain, byte):
    quantize(plain, nvfp4())
    edit_weights(plain, lambda t: t[f"{DOWN}.weight_scale"].view(torch.uint8)[3].fill_(byte))
    with pytest.raises(CheckpointError, match=f"{DOWN}.weight is damaged.* negative or not finite"):
        make_engine(plain)


@pytest.mark.parametrize(
    ("name", "content", "method"),
    [
        ("hf_quant_config.json", {"quantization": {"quant_algo": "NVFP4"}}, "modelopt"),
        ("quantize_config.json", {"bits": 4, "group_size": 128, "desc_act": False}, "gptq"),
        ("quant_config.json", {"w_bit": 4, "q_group_size": 64, "version": "GEMM"}, "awq"),
    ],
)
def test_a_format_may_be_declared_only_in_its_tools_own_file(plain, name, content, method):
    before = estimate(EngineOptions(str(plain), "cpu"))
    (plain / name).write_text(json.dumps(content))
    found = estimate(EngineOptions(str(plain), "cpu"))
    assert f"{method} weights" in found.dtype and found.weight_bytes < before.weight_bytes / 2


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "tool"),
    [
        ("gpt_oss", ModelOpt("NVFP4_MLP_ONLY_CFG")),
        ("phi4", ModelOpt("FP8_PER_CHANNEL_PER_TOKEN_CFG")),
    ],
    ids=["transposed experts", "fp8 by output"],
)
def test_an_older_modelopt_export_leaves_config_json_alone(tmp_path, family, tool):
    folder = export(save_family(tmp_path / "source", family), tmp_path / "model", tool)
    edit_json(folder / "config.json", drop=["quantization_config"])
    assert_scores_as_reference(make_engine(folder), folder, PROMPT)


@pytest.mark.slow
@pytest.mark.parametrize("layout", ["auto_round", "auto_awq"])
def test_auto_rounds_awq_tensors_load_with_zero_points_or_without(tiny_model, tmp_path, layout):
    tool = AutoRound({"group_size": 32, "sym": layout == "auto_awq"}, layout)
    folder = export(tiny_model, tmp_path / "model", tool)
    assert_scores_as_reference(make_engine(folder), folder, PROMPT)


@pytest.mark.slow
def test_auto_rounds_nvfp4_loads(tiny_model, tmp_path):
    texts = ["A wheel is driven by jets of water. " * 8]
    calibration = {"dataset": texts, "nsamples": 1, "seqlen": 16, "batch_size": 1}
    folder = export(tiny_model, tmp_path / "model", AutoRound({"scheme": "NVFP4", **calibration}))
    assert load_matrices(folder, ["1.down"])[0].format is Format.NVFP4
    assert_scores_as_reference(make_engine(folder), folder, PROMPT)


@pytest.mark.slow
@pytest.mark.parametrize("family", ["mixtral", "gpt_oss"])
def test_auto_rounds_experts_load_under_its_own_names(tmp_path, family):
    """transformers cannot read them without AutoRound, so the reference gets them stacked."""

    def in_turn(gate, up):
        return torch.stack([gate, up], 2).flatten(1, 2)

    def stack(tensors):
        def pop(role, suffix):
            ending = f".{role}_proj.{suffix}"
            count = sum(name.startswith(experts) and name.endswith(ending) for name in tensors)
            return torch.stack([tensors.pop(f"{experts}.{i}{ending}") for i in range(count)])

        for experts in {name.partition(".experts.")[0] + ".experts" for name in tensors}:
            if f"{experts}.0.gate_proj.weight" not in tensors:
                continue
            gate, up, down = (pop(role, "weight") for role in ("gate", "up", "down"))
            gate_up = torch.cat([gate, up], 1)
            if family == "gpt_oss":
                gate_up, down = in_turn(gate, up).mT.contiguous(), down.mT.contiguous()
                biases = in_turn(pop("gate", "bias"), pop("up", "bias"))
                tensors[f"{experts}.gate_up_proj_bias"] = biases
                tensors[f"{experts}.down_proj_bias"] = pop("down", "bias")
            tensors[f"{experts}.gate_up_proj"] = gate_up
            tensors[f"{experts}.down_proj"] = down

    source = save_family(tmp_path / "source", family)
    folder = export(source, tmp_path / "model", AutoRound({"group_size": 32}))
    edit_weights(folder / "dequantized", stack)
    assert load_matrices(folder, ["1.experts.gate_up"])[0].format is Format.INT4_GROUPS
    for ranks in (1, 2):
        assert_scores_as_reference(make_engine(folder, tensor_parallel=ranks), folder, PROMPT)


@pytest.mark.slow
def test_awq_experts_load_beside_a_layer_that_is_stacked_in_16_bits(tmp_path):
    def stack(tensors):
        def pop(role):
            ending = f".{role}_proj.weight"
            count = sum(name.startswith(experts) and name.endswith(ending) for name in tensors)
            return torch.stack([tensors.pop(f"{experts}.{i}{ending}") for i in range(count)])

        tensors[f"{experts}.gate_up_proj"] = torch.cat([pop("gate"), pop("up")], 1)
        tensors[f"{experts}.down_proj"] = pop("down")

    experts = "model.layers.0.mlp.experts"
    quantize(save_family(tmp_path, "qwen3_moe"), Awq(32), r"model\.layers\.1\.mlp\.experts")
    edit_weights(tmp_path, stack)
    assert_scores_as_reference(make_engine(tmp_path), tmp_path, PROMPT)


@pytest.mark.parametrize(
    ("config", "format"),
    [
        ({"quant_method": "modelopt_fp4", "quant_algo": "NVFP4"}, Format.NVFP4),
        ({"quant_method": "modelopt_fp8", "quant_algo": "FP8"}, Format.FP8_GROUPS),
        ({"quant_method": "modelopt", "quant_algo": "fp8_pb_wo"}, Format.FP8_GROUPS),
        (
            {
                "quant_method": "modelopt_mixed",
                "quant_algo": "MIXED_PRECISION",
                "quantized_layers": {DOWN: {"quant_algo": "fp8_pb_wo"}},
            },
            Format.FP8_GROUPS,
        ),
        (AUTO_ROUND | {"quant_method": "intel/auto-round"}, Format.INT4_GROUPS),
        (AUTO_ROUND_FLOATS | {"data_type": "nv_fp"}, Format.NVFP4),
    ],
)
def test_a_format_is_known_by_each_of_its_spellings(config, format):
    quantization = describe(Settings("config.json", {"quantization_config": config}))
    assert quantization.scheme(DOWN).format is format


@pytest.mark.parametrize("prefix", [r"model\.language_model", r"language_model\.model"])
def test_a_target_may_have_the_prefix_of_a_multimodal_checkpoint(plain, prefix):
    """Otherwise the model is taken for one in 16 bits, and may be refused as too large."""

    def weight_bytes(target):
        config = compressed()
        config["config_groups"]["group_0"]["targets"] = [target]
        edit_json(plain / "config.json", quantization_config=config)
        return estimate(EngineOptions(str(plain), "cpu")).weight_bytes

    found = weight_bytes(rf"re:{prefix}\.layers\.")
    assert found == weight_bytes(r"re:model\.layers\.") < weight_bytes(r"re:model\.visual\.")


@pytest.mark.parametrize("root", ["backbone", "model"])
def test_nemotrons_modules_may_be_listed_as_stored_or_as_transformers_loads_them(plain, root):
    """Otherwise its size is misjudged, and it may be refused as too large."""
    first, second = (f"{root}.layers.{i}.mixer.in_proj" for i in range(2))
    layers = {first: {"quant_algo": "NVFP4"}}
    for config in (
        MODELOPT | {"quant_algo": "MIXED_PRECISION", "quantized_layers": layers},
        MODELOPT | {"exclude_modules": [f"{root}.layers.1*"]},
        AUTO_ROUND | {"extra_config": {second: {"bits": 16}}},
        compressed() | {"ignore": [second]},
        GPTQ | {"dynamic": {rf"-:{root}\.layers\.1\.": {}}},
    ):
        edit_json(plain / "config.json", quantization_config=config)
        scheme = read_quantization(plain).scheme
        assert scheme("backbone.layers.0.mixer.in_proj.weight"), config
        assert not scheme("backbone.layers.1.mixer.in_proj.weight"), config


def test_awq_has_its_own_order_of_nibbles_and_leaves_what_it_reads_alone():
    scheme = describe(Settings("config.json", {"quantization_config": AWQ})).scheme(DOWN)
    words = torch.tensor([[0x7531_6420]] + [[0x1111_1111 * i] for i in range(1, 8)]).int()
    parts = {"values": words.clone(), "zeros": torch.tensor([[0x100]]).int()}
    found = scheme.decode(parts | {"scales": torch.ones(1, 8)}, (8, 8)).dequantized(torch.float32)
    assert found[:, 0].tolist() == [0, 1, 2, 3, 3, 5, 6, 7] and found[0].tolist() == [*range(8)]
    assert parts["values"].equal(words)


@pytest.mark.parametrize(
    ("layout", "word"), [("gptq", 0x7654_3210 - 0x1111_1111), ("gptq_v2", 0x7654_3210)]
)
def test_gptq_zero_points_are_stored_less_one_in_the_first_version_only(layout, word):
    config = {"quantization_config": GPTQ | {"checkpoint_format": layout}}
    scheme = describe(Settings("config.json", config)).scheme(DOWN)
    words = {"values": torch.zeros(4, 8).int(), "zeros": torch.tensor([[word]]).int()}
    quantized = scheme.decode(words | {"scales": torch.ones(1, 8)}, (8, 32))
    assert quantized.dequantized(torch.float32)[:, 0].tolist() == [0, -1, -2, -3, -4, -5, -6, -7]


@pytest.mark.parametrize(
    ("config", "left"),
    [
        (AWQ | {"modules_to_not_convert": ["mlp.down_proj"]}, [0, 1, 11]),
        (FP8 | {"modules_to_not_convert": ["model.language_model.layers.1."]}, [1]),
        (FP8 | {"ignored_layers": ["model.layers.*.mlp", "layers.0.mlp.down"]}, [0, 1, 11]),
        (GPTQ | {"dynamic": {r"-:.*\.1\d?\.": {}}}, [1, 11]),
        (compressed() | {"ignore": [DOWN, r"re:.*\.0\."]}, [0, 1]),
        (compressed() | {"ignore": [r"re:model\.language_model\.layers\.0\."]}, [0]),
        (GPTQ | {"dynamic": {r"-:language_model\.model\.layers\.1\.": {}}}, [1]),
        (AUTO_ROUND | {"extra_config": {r".*language_model\.layers\.11": {"bits": 16}}}, [11]),
    ],
)
def test_the_config_alone_says_which_layers_stay_in_16_bits(plain, config, left):
    edit_json(plain / "config.json", quantization_config=config)
    scheme = read_quantization(plain).scheme
    assert [i for i in (0, 1, 11) if not scheme(f"model.layers.{i}.mlp.down_proj.weight")] == left


@pytest.mark.parametrize(
    "tool",
    [BlockFp8(), floats("channel"), integers(4, 32), integers(4, 32, symmetric=False), nvfp4()],
    ids=["block fp8", "fp8", "4 bits", "4 bits with zeros", "nvfp4"],
)
def test_weights_take_about_their_stored_size_which_check_foretells(plain, tool):
    quantize(plain, tool)
    keys = [f"{i}.{key}" for i in range(2) for key in ("qkv", "output", "gate_up", "down")]
    parts = (
        part
        for weight in load_matrices(plain, [*keys, "embedding", "head"])
        for part in (weight.values, weight.scales, weight.zeros, weight.row_scales)
    )
    sizes = [part.untyped_storage().nbytes() for part in parts if part is not None]
    stored = load_file(plain / "model.safetensors")
    assert sum(sizes[:-2]) <= 1.05 * sum(t.nbytes for name, t in stored.items() if "proj" in name)
    assert estimate(EngineOptions(str(plain), "cpu")).weight_bytes == sum(sizes)


@pytest.mark.parametrize(
    ("config", "asks"),
    [
        (BlockFp8(activations="dynamic").config(), True),
        (BlockFp8(None, "static").config(), True),
        (BlockFp8().config(), False),
        (["FP8_DYNAMIC"], True),
        (["FP8_BLOCK"], True),
        (["FP8_DYNAMIC", "W4A16"], True),
        (["W8A8"], False),
        (floats("channel").config(), False),
    ],
)
def test_the_config_says_whether_activations_are_to_be_in_fp8(plain, config, asks):
    edit_json(
        plain / "config.json",
        quantization_config=config if isinstance(config, dict) else preset(*config),
    )
    assert read_quantization(plain).fp8_inputs == asks


def test_16_bit_layers_stay_so_unless_quantize_is_given(plain, caplog):
    quantize(plain, Mixed({".*down_proj": None, ".*": integers()}))
    keys = ["0.qkv", "0.down", "head"]
    for asked in (Format.PLAIN, Format.INT8):
        formats = [weight.format for weight in load_matrices(plain, keys, asked)]
        assert formats == [Format.INT4_GROUPS, asked, asked]
    described = make_engine(plain, quantize="int8").runner.dtype_name
    assert described == "float32 with compressed-tensors weights and int8 weights"
    assert "dequantized" not in caplog.text


@pytest.mark.parametrize(
    ("tools", "names", "first"),
    [
        ({".*1.self_attn.k_proj": None}, PROJECTIONS, "layers.1.self_attn.q_proj"),
        ({".*0.mlp.up_proj": floats("channel")}, PROJECTIONS, "layers.0.mlp.gate_proj"),
        ({}, ".*embed_tokens", "embed_tokens"),
    ],
)
def test_a_matrix_that_has_to_be_widened_is_named(tmp_path, caplog, tools, names, first):
    save_checkpoint(tmp_path, tie_word_embeddings=True)
    quantize(tmp_path, Mixed(tools | {".*": integers()}), names)
    assert_scores_as_reference(make_engine(tmp_path), tmp_path, PROMPT)
    assert f"takes more memory; the first is model.{first}" in caplog.text


def test_a_quantized_head_outranks_a_config_that_ties_it(plain):
    expected = scores(quantize(plain, integers(), "lm_head"))
    edit_json(plain / "config.json", tie_word_embeddings=True)
    assert scores(plain) == expected


def test_an_update_in_place_is_refused(folder, tiny_model):
    with pytest.raises(CheckpointError, match="pre-quantized"):
        open_update(Checkpoint(folder), str(tiny_model))


@pytest.mark.parametrize("format", FORMATS)
def test_random_weights_take_a_format_and_behave_as_plain_ones(tmp_path, format):
    def start():
        found = torch.tensor(scores(tmp_path, random_weights=True, dtype="auto"))
        return found, estimate(EngineOptions(str(tmp_path), "cpu")).weight_bytes

    (save_family(tmp_path, "qwen3_moe") / "model.safetensors").unlink()
    plain, plain_bytes = start()
    edit_json(tmp_path / "config.json", quantization_config=FORMATS[format])
    (first, size), (second, _) = start(), start()
    assert first.equal(second) and not first.equal(plain) and size < 0.6 * plain_bytes
    assert 0.5 < first.std() / plain.std() < 2
