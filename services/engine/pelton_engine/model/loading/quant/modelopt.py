"""NVIDIA's ModelOpt: FP8 or NVFP4, throughout or module by module."""

from collections.abc import Mapping
from dataclasses import dataclass

from torch import Tensor

from pelton_engine.model.config.settings import Settings
from pelton_engine.model.loading.quant.fp8 import Fp8
from pelton_engine.model.loading.quant.nvfp4 import MODELOPT_NVFP4
from pelton_engine.model.loading.quant.scheme import (
    EMBEDDING,
    EVERY_MODULE,
    Part,
    Quantization,
    Rule,
    Scheme,
    Shape,
    rules_by_name,
    skipping,
)
from pelton_engine.model.loading.quant.tensor import QuantizedTensor
from pelton_kernels.weights import NVFP4_GROUP, Format

_MIXED = "MIXED_PRECISION"
_WITH_FP8_INPUTS: dict[str, Scheme] = {
    "FP8": Fp8(Format.FP8_GROUPS, None, suffix="_scale"),
    "FP8_PER_CHANNEL_PER_TOKEN": Fp8(Format.FP8_GROUPS, None, block_rows=1, suffix="_scale"),
}
_SCHEMES = _WITH_FP8_INPUTS | {
    "FP8_PB_WO": Fp8(Format.FP8_GROUPS, 128, block_rows=128, suffix="_scale"),
    **dict.fromkeys(("NVFP4", "W4A16_NVFP4", "W4A8_NVFP4_FP8"), MODELOPT_NVFP4),
}


@dataclass(frozen=True, kw_only=True)
class _InputsFirst(Scheme):
    """gpt-oss's stacks of experts: packed upright and turned back, with one scale for all."""

    upright: Scheme

    def parts(self, name: str, shape: Shape) -> dict[str, Part]:
        parts = self.upright.parts(f"{name}_weight", shape)
        parts["values"] = parts["values"]._replace(name=name)
        return {role: part._replace(shape=_turned(part.shape)) for role, part in parts.items()}

    def decode(self, parts: Mapping[str, Tensor], shape: Shape) -> QuantizedTensor:
        upright = {role: part.mT.expand(shape[0], -1, -1) for role, part in parts.items()}
        return self.upright.decode(upright, shape)


def _turned(shape: Shape) -> Shape:
    experts, outputs, inputs = shape
    return (1, 1, 1) if outputs == inputs == 1 else (experts, inputs, outputs)


def _inputs_first(scheme: Scheme) -> Scheme:
    return _InputsFirst(scheme.format, scheme.group, upright=scheme)


def describe(config: Settings) -> Quantization:
    """With no `quant_algo`, only its KV cache was calibrated."""
    config = _in_upper_case(config.with_values(**config.section("quantization").values))
    config.require("quant_algo", *_SCHEMES, _MIXED)
    rules = []
    if config.get("quant_algo") == _MIXED:
        layers = config.section("quantized_layers")
        if not layers.values:
            raise config.error("quantized_layers is missing; restore hf_quant_config.json")
        rules = rules_by_name({name: _scheme(layers.section(name)) for name in layers.values})
    elif config.get("quant_algo"):
        rules = [Rule(EVERY_MODULE, _scheme(config))]
    fp8 = [rule.scheme for rule in rules if isinstance(rule.scheme, Fp8)]
    fp8_inputs = bool(fp8) and all(scheme in _WITH_FP8_INPUTS.values() for scheme in fp8)
    skipped = skipping(config, "exclude_modules", "ignore")
    return Quantization("modelopt", (EMBEDDING, *skipped, *rules), fp8_inputs, _inputs_first)


def _in_upper_case(config: Settings) -> Settings:
    """Some releases write `fp8_pb_wo`."""
    algorithm = config.get("quant_algo")
    return config.with_values(quant_algo=str(algorithm).upper()) if algorithm else config


def _scheme(config: Settings) -> Scheme | None:
    config = _in_upper_case(config)
    config.require("quant_algo", *_SCHEMES)
    scheme = _SCHEMES.get(config.get("quant_algo"))
    if scheme is MODELOPT_NVFP4:
        config.require("group_size", NVFP4_GROUP)
    return scheme
