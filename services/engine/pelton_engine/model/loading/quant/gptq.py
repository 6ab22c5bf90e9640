"""GPTQ: 4-bit or 8-bit integers in groups, which `desc_act` scatters over the inputs."""

from collections.abc import Mapping
from dataclasses import dataclass

from torch import Tensor

from pelton_engine.model.config.settings import Settings
from pelton_engine.model.loading.quant.scheme import (
    EMBEDDING,
    EVERY_MODULE,
    FLOATS,
    HEAD,
    INTEGER_FORMATS,
    Part,
    Quantization,
    Rule,
    Scheme,
    Shape,
    as_bytes,
    module_of,
    read_group,
    read_pattern,
)
from pelton_engine.model.loading.quant.tensor import QuantizedTensor
from pelton_kernels.weights import Format

_ONE_IN_EACH_CODE = {Format.INT4_GROUPS: 0x1111_1111, Format.INT8_GROUPS: 0x0101_0101}


@dataclass(frozen=True)
class Gptq(Scheme):
    zeros_less_one: bool = True

    def parts(self, name: str, shape: Shape) -> dict[str, Part]:
        *experts, outputs, inputs = shape
        module, groups = module_of(name), self.groups(shape)
        return {
            "values": Part(f"{module}.qweight", (*experts, self.words(inputs), outputs), ("I32",)),
            "zeros": Part(f"{module}.qzeros", (*experts, groups, self.words(outputs)), ("I32",)),
            "scales": Part(f"{module}.scales", (*experts, groups, outputs), FLOATS),
            "groups": Part(f"{module}.g_idx", (*experts, inputs), ("I32", "I64"), optional=True),
        }

    def decode(self, parts: Mapping[str, Tensor], shape: Shape) -> QuantizedTensor:
        # To the whole word, which gives back what a zero point of 0 borrowed from its neighbour.
        words = parts["zeros"] + _ONE_IN_EACH_CODE[self.format] * self.zeros_less_one
        zeros = self.split_words(words).mT[..., : shape[-2], :]
        values = as_bytes(parts["values"].mT)[..., : shape[-1] // self.format.codes_per_byte]
        return QuantizedTensor(
            self.format,
            values,
            parts["scales"].mT,
            self.group_size(shape),
            self.unless_middle(zeros),
        ).scattered(parts.get("groups"))


def describe(config: Settings) -> Quantization:
    """`dynamic` maps patterns to other settings, or to none if they start with "-:"."""
    rules = [EMBEDDING, *[HEAD] * (not config.flag("lm_head"))]
    dynamic = config.section("dynamic")
    for key in dynamic.values:
        pattern = read_pattern(config, key.removeprefix("+:").removeprefix("-:"))
        if key.startswith("-:"):
            rules.append(Rule(pattern, None))
        else:
            rules.append(Rule(pattern, _scheme(config.with_values(**dynamic.section(key).values))))
    return Quantization("gptq", (*rules, Rule(EVERY_MODULE, _scheme(config))))


def _scheme(config: Settings) -> Gptq:
    config.require("bits", *INTEGER_FORMATS)
    config.require("is_marlin_format", False)
    config.require("pack_dtype", "int32")
    key = "checkpoint_format" if config.get("checkpoint_format") else "format"
    config.require(key, "gptq", "gptq_v2")
    return Gptq(
        INTEGER_FORMATS[config.count("bits")],
        read_group(config, default=128),
        has_zeros=not config.flag("sym", True),
        zeros_less_one=config.get(key) != "gptq_v2",
    )
