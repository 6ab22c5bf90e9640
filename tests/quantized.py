"""Quantized copies of checkpoints, packed by the formats' libraries and never by pelton.

Beside each is the folder `dequantized`: the model in float32, as the same library unpacks it.
"""

import json
import multiprocessing
import re
import shutil
import zlib
from concurrent.futures import ProcessPoolExecutor
from functools import cache
from importlib.util import find_spec
from types import SimpleNamespace
from typing import NamedTuple

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.families import FAMILIES, save_family

PROJECTIONS = r".*layers.*(_proj|_proj_qkvz?|_proj_z|\.w[123]|put_linear)(\.weight)?$"


def _ranges(weight, bits, group, symmetric):
    """Each group's scale, as float16 holds it, and its zero point."""
    groups = weight.unflatten(1, (-1, group))
    least, most = groups.amin(2).clamp(max=0), groups.amax(2).clamp(min=0)
    if symmetric:
        most = torch.maximum(most, -least)
        least = -most
    scales = ((most - least) / (2**bits - 1)).half().float()
    middle = torch.full_like(scales, 2 ** (bits - 1))
    return scales, middle if symmetric else (-least / scales).round()


def _linear(weight):
    linear = torch.nn.Linear(*weight.shape[::-1], bias=False, device="meta")
    linear.weight = torch.nn.Parameter(weight, requires_grad=False)
    return linear


def _shuffled(name, inputs):
    """Modules that read the same input order it alike, as they do after calibration."""
    reader = re.sub(r"([qkv]|gate|up)_proj|w[13]", "", name)
    return torch.randperm(
        inputs, generator=torch.Generator().manual_seed(zlib.crc32(reader.encode()))
    )


def _put_back(words, order, bits, group):
    """Codes that were quantized in another order are stored in the inputs', each with its group."""
    from compressed_tensors.compressors.pack_quantized import pack_to_int32, unpack_from_int32

    codes = unpack_from_int32(words, bits, (len(words), len(order)))
    return pack_to_int32(codes[:, order.argsort()], bits), (order.argsort() // group).int()


def _of_module(name, tensors):
    return {f"{name.removesuffix('.weight')}.{key}": tensor for key, tensor in tensors.items()}


class Awq(NamedTuple):
    group: int = 64

    def config(self):
        settings = {"bits": 4, "group_size": self.group, "version": "gemm", "zero_point": True}
        return {"quant_method": "awq", "modules_to_not_convert": None, **settings}

    def __call__(self, name, weight):
        from auto_round.export.export_to_awq import utils as awq

        scales, zeros = (part.T.contiguous() for part in _ranges(weight, 4, self.group, False))
        packed = awq.WQLinear_GEMM.from_linear(
            _linear(weight), 4, self.group, scales=scales, zeros=zeros, device="cpu"
        )
        dequantized = awq.dequantize_gemm(packed.qweight, packed.qzeros, scales, 4, self.group)
        return _of_module(name, packed.state_dict()), dequantized.T


class Gptq(NamedTuple):
    bits: int = 4
    group: int = 64
    sym: bool = True
    desc_act: bool = False

    def config(self):
        settings = {"bits": self.bits, "group_size": self.group, "sym": self.sym}
        return {"quant_method": "gptq", "desc_act": self.desc_act, **settings}

    def __call__(self, name, weight):
        from auto_round_extension.torch.qlinear_torch_zp import QuantLinear

        outputs, inputs = weight.shape
        order = _shuffled(name, inputs) if self.desc_act else torch.arange(inputs)
        packed = QuantLinear(self.bits, self.group, inputs, outputs, bias=False)
        ranges = _ranges(weight[:, order], self.bits, packed.group_size, self.sym)
        packed.pack(_linear(weight[:, order]), *ranges, device="cpu")
        tensors = packed.state_dict()
        tensors["qweight"], tensors["g_idx"] = _put_back(
            packed.qweight.T, order, self.bits, packed.group_size
        )
        tensors["qweight"] = tensors["qweight"].T
        return _of_module(name, tensors), packed.float()(torch.eye(inputs)[:, order]).T


class BlockFp8(NamedTuple):
    block: tuple | None = (128, 128)
    activations: str | None = None

    def config(self):
        settings = {"weight_block_size": self.block, "activation_scheme": self.activations}
        return {"quant_method": "fp8", "fmt": "e4m3", **settings}

    def __call__(self, name, weight):
        from transformers import FineGrainedFP8Config
        from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize

        settings = FineGrainedFP8Config(weight_block_size=self.block)
        quantizer = SimpleNamespace(quantization_config=settings)
        tensors = Fp8Quantize(quantizer).convert({name: weight})
        dequantized = Fp8Dequantize(quantizer)._dequantize_one(*tensors.values(), torch.float32)
        if self.block is None:  # as Ministral 3 is published
            tensors[f"{name}_scale_inv"] = tensors[f"{name}_scale_inv"].squeeze()
            tensors |= _of_module(name, {"activation_scale": torch.tensor(0.1)})
        return tensors, dequantized


class Mxfp4:
    """Packed by compressed-tensors, and unpacked by transformers under gpt-oss's names."""

    def config(self):
        skipped = ["model.layers.*.self_attn", "model.layers.*.mlp.router", "lm_head"]
        return {"quant_method": "mxfp4", "modules_to_not_convert": skipped}

    def __call__(self, name, weight):
        from compressed_tensors.quantization import preset_name_to_scheme
        from transformers.integrations.mxfp4 import convert_moe_packed_tensors

        upright = weight.mT if weight.dim() == 3 else weight[None]
        scheme = preset_name_to_scheme("MXFP4A16", ["Linear"])
        tensors, _ = _compress(upright.flatten(0, 1), scheme, "mxfp4-pack-quantized")
        blocks = tensors["weight_packed"].view(*upright.shape[:2], -1, 16)
        scales = tensors["weight_scale"].view(blocks.shape[:3])
        dequantized = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)
        tensors = {f"{name}_blocks": blocks, f"{name}_scales": scales}
        return tensors, dequantized if weight.dim() == 3 else dequantized[0].T


class Compressed:
    """`weights` are the library's QuantizationArgs."""

    def __init__(self, layout, reordered=False, **weights):
        self.layout, self.reordered, self.weights = f"{layout}-quantized", reordered, weights

    def group(self, *targets):
        weights = self.weights | {"actorder": "group" if self.reordered else None}
        return {"targets": targets, "format": self.layout, "weights": weights}

    def config(self):
        groups = {"config_groups": {"group_0": self.group("Linear")}, "ignore": ["lm_head"]}
        return {"quant_method": "compressed-tensors", "format": self.layout, **groups}

    def __call__(self, name, weight):
        from compressed_tensors.quantization import QuantizationScheme

        scheme = QuantizationScheme(targets=["Linear"], weights=self.weights)
        order = (
            _shuffled(name, weight.shape[1]) if self.reordered else torch.arange(weight.shape[1])
        )
        tensors, compressor = _compress(weight[:, order], scheme, self.layout)
        dequantized = compressor.decompress(tensors, scheme)["weight"][:, order.argsort()]
        if "weight_global_scale" in tensors:
            dequantized = _nvfp4_in_float32(tensors, scheme.weights)
            tensors["input_global_scale"] = torch.ones(1)
        else:
            tensors["weight_scale"] = tensors["weight_scale"].bfloat16()
        if self.reordered:  # as releases that still had `actorder: group` stored it
            tensors["weight_packed"], tensors["weight_g_idx"] = _put_back(
                tensors["weight_packed"], order, scheme.weights.num_bits, scheme.weights.group_size
            )
        return _of_module(name, tensors), dequantized


def _compress(weight, scheme, layout):
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    blocks = _blocks(weight, scheme.weights)
    state, of_matrix = {"weight": weight}, None
    if scheme.weights.strategy == "tensor_group":
        of_matrix = state["weight_global_scale"] = generate_gparam(weight.min(), weight.max())
    ranges = blocks.amin((1, 3)), blocks.amax((1, 3))
    scales, zeros = calculate_qparams(*ranges, scheme.weights, of_matrix)
    state |= {"weight_scale": scales.bfloat16().float(), "weight_zero_point": zeros}
    compressor = BaseCompressor.get_value_from_registry(layout)
    return compressor.compress(state, scheme), compressor


def _nvfp4_in_float32(tensors, settings):
    """The steps of the library's `decompress`, which would round to bf16."""
    from compressed_tensors.compressors.nvfp4 import unpack_fp4_from_uint8
    from compressed_tensors.quantization import dequantize

    packed, of_matrix = tensors["weight_packed"], tensors["weight_global_scale"]
    codes = unpack_fp4_from_uint8(packed, len(packed), 2 * packed.shape[1], torch.float32)
    return dequantize(codes, tensors["weight_scale"].float(), args=settings, global_scale=of_matrix)


def _blocks(weight, settings):
    """[blocks of rows, their rows, blocks of columns, their columns]"""
    sizes = {"tensor": weight.shape, "channel": (1, weight.shape[1])}
    rows, columns = settings.block_structure or sizes.get(
        settings.strategy, (1, settings.group_size)
    )
    whole = torch.nn.functional.pad(weight, (0, -weight.shape[1] % columns, 0, -len(weight) % rows))
    return whole.unflatten(1, (-1, columns)).unflatten(0, (-1, rows))


def integers(bits=4, group=64, **settings):
    strategy = {"strategy": "group", "group_size": group} if group else {"strategy": "channel"}
    return Compressed("pack", num_bits=bits, type="int", **strategy, **settings)


def floats(strategy, **settings):
    return Compressed("float", num_bits=8, type="float", strategy=strategy, **settings)


def nvfp4():
    sizes = {"num_bits": 4, "strategy": "tensor_group", "group_size": 16}
    return Compressed("nvfp4-pack", type="float", scale_dtype="torch.float8_e4m3fn", **sizes)


class Mixed:
    """compressed-tensors, with a tool for each pattern. The first that matches is used."""

    def __init__(self, tools):
        self.tools = tools

    def config(self):
        groups = {key: tool.group(f"re:{key}") for key, tool in self.tools.items() if tool}
        ignore = ["lm_head", *(f"re:{key}" for key, tool in self.tools.items() if not tool)]
        settings = {"format": "mixed-precision", "config_groups": groups, "ignore": ignore}
        return {"quant_method": "compressed-tensors", **settings}

    def __call__(self, name, weight):
        tool = next(tool for key, tool in self.tools.items() if re.match(key, name))
        return tool(name, weight) if tool else ({name: weight.bfloat16()}, weight)


def quantize(folder, tool, names=PROJECTIONS):
    """In place. `names` matches the tensors that are quantized."""
    if not isinstance(tool, Awq | Gptq):
        return _quantize(folder, tool, names)
    if not find_spec("auto_round"):
        pytest.skip("auto-round is not installed: run `make install-compat`")
    return own_process().submit(_quantize, folder, tool, names).result()


@cache
def own_process():
    """Importing auto-round or ModelOpt patches transformers, which other tests must not meet."""
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))


def _quantize(folder, tool, names):
    path, stored, dequantized = folder / "model.safetensors", {}, {}
    for name, tensor in load_file(path).items():
        if re.match(names, name) and tensor.dim() > 1:
            tensors, dequantized[name] = tool(name, tensor.float())
            stored |= tensors
        else:
            stored[name], dequantized[name] = tensor, tensor.float()
    (twin := folder / "dequantized").mkdir()
    shutil.copy(folder / "config.json", twin)
    for place, tensors in ((twin, dequantized), (folder, stored)):
        copies = {name: tensor.clone().contiguous() for name, tensor in tensors.items()}
        (place / path.name).unlink(missing_ok=True)
        save_file(copies, place / path.name, metadata={"format": "pt"})
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": tool.config()}))
    return folder


class Row(NamedTuple):
    family: str
    tool: object
    names: str = PROJECTIONS

    @property
    def marks(self):
        """auto-round, which packs AWQ and GPTQ, is among the slow tests' packages."""
        return [pytest.mark.slow] * isinstance(self.tool, Awq | Gptq)


# The shared tests run over these as they do over the families.
QUANTIZED = {
    "block fp8": Row("gemma3", BlockFp8((64, 64)), r".*language_model.*_proj\.weight"),
    "block fp8 in stacked experts": Row("granite4 with experts", BlockFp8((64, 64))),
    "block fp8 in a hybrid": Row("qwen3_5", BlockFp8()),
    "block fp8 with its activations": Row("qwen3_5", BlockFp8(activations="dynamic")),
    "fp8 by tensor": Row("ministral3", BlockFp8(None)),
    "mxfp4": Row("gpt_oss", Mxfp4(), r".*experts.*_proj$"),
    "awq": Row("llama with biases", Awq(128)),
    "awq in a hybrid with experts": Row("qwen3_next", Awq(32)),
    "gptq": Row("phi3", Gptq(group=128), f"{PROJECTIONS}|lm_head"),
    "gptq with desc_act": Row("qwen2", Gptq(sym=False, desc_act=True)),
    "gptq in 8 bits, with desc_act in experts": Row("mixtral", Gptq(8, 128, desc_act=True)),
    "compressed fp8": Row("mistral", floats("block", block_structure=[128, 128])),
    "compressed 4 bits, reordered": Row("qwen3", integers(symmetric=False, reordered=True)),
    "compressed fp8 in mamba": Row("granite4 with mamba", floats("channel"), r".*_proj\.weight"),
    "compressed nvfp4": Row("qwen3", nvfp4(), f"{PROJECTIONS}|lm_head"),
    "compressed nvfp4 in experts, beside fp8": Row(
        "qwen3_5_moe", Mixed({r".*\.mlp\.": nvfp4(), ".*": floats("channel")})
    ),
    "compressed, mixed": Row(
        "qwen3_moe with dense layers",
        Mixed(
            {
                r".*0\.self_attn\.q_proj": integers(4, 32),
                r".*0\.self_attn\.k_proj": integers(8, None, symmetric=False),
                r".*0\.self_attn": integers(4, 64, symmetric=False),
                r".*1\.self_attn\.v_proj": None,
                r".*1\.mlp\.gate_proj": floats("tensor"),
                r".*1\.mlp\.up_proj": floats("channel"),
                r".*1\.mlp\.experts\.2": floats("channel"),
                r".*3\.mlp\.experts\.[01]": integers(4, None),
                r".*": Compressed("int", num_bits=8, type="int", strategy="channel"),
            }
        ),
    ),
}


def save_row(folder, name):
    """Of either table."""
    if name in FAMILIES:
        return save_family(folder, name)
    family, tool, names = QUANTIZED[name]
    return quantize(save_family(folder, family), tool, names)
