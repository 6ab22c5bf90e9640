"""compressed-tensors: FP8, NVFP4 and integers, with settings for each set of modules."""

import re
from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from pelton_engine.model.config.settings import Settings
from pelton_engine.model.loading.quant.fp8 import Fp8
from pelton_engine.model.loading.quant.nvfp4 import COMPRESSED_NVFP4
from pelton_engine.model.loading.quant.scheme import (
    AN_EMBEDDING,
    FLOATS,
    INTEGER_FORMATS,
    Part,
    Pattern,
    Quantization,
    Rule,
    Scheme,
    Shape,
    as_bytes,
    read_block,
    read_group,
    read_names,
    read_pattern,
    spread_blocks,
)
from pelton_engine.model.loading.quant.tensor import QuantizedTensor
from pelton_kernels.weights import NVFP4_GROUP, Format

_PACKED, _NVFP4 = "pack-quantized", "nvfp4-pack-quantized"
_LAYOUTS = (_PACKED, _NVFP4, "float-quantized", "int-quantized", "naive-quantized")
_CLASSES = {
    "Embedding": re.compile(AN_EMBEDDING),
    "Linear": re.compile(f"(?!{AN_EMBEDDING})"),
}


@dataclass(frozen=True)
class Integers(Scheme):
    """Packed into words, they are stored unsigned. Otherwise each is a signed byte."""

    block_rows: int | None = 1
    packed: bool = True

    def parts(self, name: str, shape: Shape) -> dict[str, Part]:
        *experts, outputs, inputs = shape
        blocks = (*experts, -(-outputs // (self.block_rows or outputs)), self.groups(shape))
        values = Part(name, shape, ("I8",))
        zeros = Part(f"{name}_zero_point", blocks, ("I8",), optional=not self.has_zeros)
        if self.packed:
            values = Part(f"{name}_packed", (*experts, outputs, self.words(inputs)), ("I32",))
        if self.packed and self.has_zeros and self.block_rows == 1:
            zeros = Part(zeros.name, (*experts, self.words(outputs), blocks[-1]), ("I32",))
        return {
            "values": values,
            "zeros": zeros,
            "scales": Part(f"{name}_scale", blocks, FLOATS),
            "groups": Part(f"{name}_g_idx", (*experts, inputs), ("I32", "I64"), optional=True),
        }

    def decode(self, parts: Mapping[str, Tensor], shape: Shape) -> QuantizedTensor:
        outputs, inputs = shape[-2:]
        values = as_bytes(parts["values"])[..., : inputs // self.format.codes_per_byte]
        return QuantizedTensor(
            self.format,
            values if self.packed else values ^ 128,
            spread_blocks(parts["scales"], self.block_rows, outputs),
            self.group_size(shape),
            self._zeros(parts["zeros"], outputs) if self.has_zeros else None,
        ).scattered(parts.get("groups"))

    def _zeros(self, stored: Tensor, outputs: int) -> Tensor:
        if stored.dtype == torch.int32:
            return self.split_words(stored.mT).mT[..., :outputs, :]
        return (spread_blocks(stored, self.block_rows, outputs) + self.format.middle).byte()


def describe(config: Settings) -> Quantization:
    """As in the library, a name outranks a pattern, which outranks a class."""
    config.section("sparsity_config").require("format", "dense")
    groups = config.section("config_groups")
    weighted = [group for group in map(groups.section, groups.values) if group.get("weights")]
    layout = None if config.get("format") == "mixed-precision" else config.get("format")
    targets = {
        target: _scheme(group.with_values(format=group.get("format", layout)))
        for group in weighted
        for target in read_names(group, "targets")
    }
    ranked = sorted(targets, key=lambda name: (name in _CLASSES, name.startswith("re:"), name))
    ignored = (Rule(_pattern(config, name), None) for name in read_names(config, "ignore"))
    rules = (Rule(_pattern(config, name), targets[name]) for name in ranked)
    inputs = {_is_fp8(g, "input_activations") for g in weighted if _is_fp8(g, "weights")}
    return Quantization("compressed-tensors", (*ignored, *rules), inputs == {True})


def _is_fp8(group: Settings, key: str) -> bool:
    values = group.section(key)
    return (values.get("type"), values.get("num_bits", 8)) == ("float", 8)


def _pattern(config: Settings, target: str) -> Pattern:
    if target.startswith("re:"):
        return read_pattern(config, target.removeprefix("re:"))
    tail = re.escape(target.rpartition("language_model.")[2])
    return _CLASSES.get(target) or re.compile(rf"(.*\.)?{tail}$")


def _scheme(group: Settings) -> Scheme:
    group.require("format", *_LAYOUTS)
    weights = group.section("weights")
    weights.require("type", "int", "float")
    weights.require("dynamic", False)
    is_float = weights.get("type") == "float"
    if is_float:
        weights.require("num_bits", 4, 8)
        weights.require("symmetric", True)
    if group.get("format") == _NVFP4 or (is_float and weights.get("num_bits") == 4):
        weights.require("type", "float")
        weights.require("group_size", NVFP4_GROUP)
        return COMPRESSED_NVFP4
    rows, size = _block(weights)
    if is_float:
        return Fp8(Format.FP8_GROUPS, size, block_rows=rows, suffix="_scale")
    weights.require("num_bits", *INTEGER_FORMATS)
    bits = weights.count("num_bits", 8)
    if bits == 4:
        group.require("format", _PACKED)
    has_zeros, packed = not weights.flag("symmetric", True), group.get("format", _PACKED) == _PACKED
    return Integers(INTEGER_FORMATS[bits], size, has_zeros, rows, packed)


def _block(weights: Settings) -> tuple[int | None, int | None]:
    """The outputs and the inputs that share a scale. None is all of them."""
    weights.require("strategy", "tensor", "channel", "group", "block")
    strategy = weights.get("strategy", "group" if weights.get("group_size") else "tensor")
    if strategy == "block":
        return read_block(weights, "block_structure")
    if strategy == "group":
        return 1, read_group(weights)
    return (1 if strategy == "channel" else None), None
