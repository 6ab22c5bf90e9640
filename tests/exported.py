"""Whole checkpoints as ModelOpt and AutoRound export them, with their own configs and names.

As in quantized.py, the folder `dequantized` beside each is the model as that tool unpacks it.
"""

import json
import re
import shutil
from copy import deepcopy
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple
from unittest.mock import patch

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.checkpoints import load_reference
from tests.families import save_family
from tests.quantized import own_process


class ModelOpt(NamedTuple):
    recipe: str
    in_fp8: str | None = None  # a pattern of modules, which outranks the recipe
    package = "modelopt"

    def export(self, source, target):
        """Its KV cache is calibrated too."""
        import modelopt.torch.quantization as mtq
        from modelopt.torch.export import export_hf_checkpoint

        config = deepcopy(getattr(mtq, self.recipe))
        config["quant_cfg"] += mtq.FP8_KV_CFG["quant_cfg"]
        for kind in ("weight", "input") if self.in_fp8 else ():
            name = f"{self.in_fp8}.{kind}_quantizer"
            config["quant_cfg"].append({"quantizer_name": name, "cfg": {"num_bits": (4, 3)}})
        model = load_reference(source)
        # Only a GPU can simulate NVFP4, which calibrating and packing do not need.
        with patch.object(mtq.nn.TensorQuantizer, "_fake_quantize", lambda _, values: values):
            mtq.quantize(model, config, lambda model: model(torch.arange(3, 200)[None]))
            export_hf_checkpoint(model, export_dir=target)

    def matrices(self, _, tensors):
        from modelopt.torch.quantization.qtensor import FP8QTensor, NVFP4QTensor

        for name, values in tensors.items():
            is_stack = values.dim() == 3  # as gpt-oss's experts, which have their inputs first
            scales = f"{name}_weight_scale" if is_stack else f"{name}_scale"
            if scales not in tensors:
                continue
            if values.dtype != torch.uint8:
                packed = FP8QTensor(values.shape, torch.float32, values)
                yield name, packed.dequantize(scale=tensors[scales].view(-1, 1))
                continue
            values, scale = (each.mT if is_stack else each for each in (values, tensors[scales]))
            packed = NVFP4QTensor((*values.shape[:-1], 2 * values.shape[-1]), torch.float32, values)
            others = {"double_scale": tensors[f"{scales}_2"], "block_sizes": {-1: 16}}
            matrix = packed.dequantize(scale=scale, **others)
            yield name, matrix.mT if is_stack else matrix


class AutoRound(NamedTuple):
    settings: dict
    layout: str = "auto_round"
    package = "auto_round"

    def export(self, source, target):
        """Rounded to nearest."""
        import auto_round

        settings = {"iters": 0, "disable_opt_rtn": True, "enable_torch_compile": False}
        tool = auto_round.AutoRound(
            load_reference(source), load_tokenizer(source), **settings | self.settings
        )
        with TemporaryDirectory() as scratch:
            tool.quantize_and_save(scratch, format=self.layout)
            [config] = Path(scratch).rglob("config.json")
            shutil.copytree(config.parent, target, dirs_exist_ok=True)

    def matrices(self, target, tensors):
        """By the kernels of the layout that it chose."""
        from auto_round.export.export_to_awq.utils import dequantize_gemm
        from auto_round_extension.torch.qlinear_torch_zp import QuantLinear

        config = json.loads((target / "config.json").read_text())["quantization_config"]
        if config.get("data_type") == "nv_fp":
            yield from self._nvfp4_matrices(tensors)
            return
        group, roles = config["group_size"], ("qweight", "qzeros", "scales")
        for module in (name.removesuffix(".qweight") for name in tensors if "qweight" in name):
            words, zeros, scales = parts = [tensors[f"{module}.{role}"] for role in roles]
            if "awq" in config.get("packing_format", config["quant_method"]):
                yield f"{module}.weight", dequantize_gemm(words, zeros, scales.float(), 4, group).T
                continue
            inputs, outputs = group * len(scales), scales.shape[1]
            linear = QuantLinear(32 * len(words) // inputs, group, inputs, outputs, bias=False)
            linear.load_state_dict(dict(zip(roles, parts, strict=True)), strict=False)
            yield f"{module}.weight", linear.float()(torch.eye(inputs)).T

    def _nvfp4_matrices(self, tensors):
        from auto_round.experimental.qmodules.nvfp4 import NVFP4QuantLinear
        from auto_round.schemes import NVFP4

        for module in (n.removesuffix(".weight_packed") for n in tensors if "weight_packed" in n):
            outputs, pairs = tensors[f"{module}.weight_packed"].shape
            linear = NVFP4QuantLinear(2 * pairs, outputs, NVFP4)
            roles = ("weight_packed", "weight_scale", "weight_global_scale")
            parts = {role: tensors[f"{module}.{role}"] for role in roles}
            linear.load_state_dict(parts, strict=False)
            yield f"{module}.weight", linear.dequant_weight_online()


def load_tokenizer(folder):
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(folder)


def export(source, target, tool):
    if not find_spec(tool.package):
        pytest.skip(f"{tool.package} is not installed: run `make install-compat`")
    return own_process().submit(_export, source, target, tool).result()


@torch.no_grad()
def _export(source, target, tool):
    tool.export(source, target)
    for path in source.glob("*token*"):
        shutil.copy(path, target)
    tensors = {n: t for path in target.glob("*.safetensors") for n, t in load_file(path).items()}
    plain = {n: t for n, t in tensors.items() if not re.search(_OF_A_FORMAT, n)}
    unpacked = plain | dict(tool.matrices(target, tensors))
    (twin := target / "dequantized").mkdir()
    shutil.copy(source / "config.json", twin)
    copies = {name: tensor.float().clone().contiguous() for name, tensor in unpacked.items()}
    save_file(copies, twin / "model.safetensors", metadata={"format": "pt"})
    return target


_OF_A_FORMAT = r"[._]((weight|input|[kv])(_global)?_scale(_2)?|packed|qweight|qzeros|scales|g_idx)$"
_MIXED_BITS = {"down_proj": {"bits": 8}, "model.layers.0.self_attn.o_proj": {"bits": 16}}

# The shared tests run over these as they do over the families.
EXPORTED = {
    "modelopt fp8": ("llama", ModelOpt("FP8_DEFAULT_CFG")),
    "modelopt nvfp4 in experts, beside fp8": (
        "qwen3_5_moe",
        ModelOpt("NVFP4_DEFAULT_CFG", in_fp8="*attn.*[qkvozt]_proj"),
    ),
    "modelopt nvfp4 in nemotron_h, beside fp8": (
        "nemotron_h with experts",
        ModelOpt("NVFP4_DEFAULT_CFG", in_fp8="*mixer.out_proj"),
    ),
    "auto-round": ("qwen3", AutoRound({"group_size": 64, "layer_config": _MIXED_BITS})),
}


def save_exported(folder, name):
    family, tool = EXPORTED[name]
    return export(save_family(folder / "source", family), folder / "model", tool)
