"""FP8: e4m3 weights with a scale for each block, or with one for the whole matrix."""

from collections.abc import Mapping
from dataclasses import dataclass

from torch import Tensor

from pelton_engine.model.config.settings import Settings
from pelton_engine.model.loading.quant.scheme import (
    EMBEDDING,
    EVERY_MODULE,
    FLOATS,
    HEAD,
    Part,
    Quantization,
    Rule,
    Scheme,
    Shape,
    as_bytes,
    read_block,
    skipping,
    spread_blocks,
)
from pelton_engine.model.loading.quant.tensor import QuantizedTensor
from pelton_kernels.weights import Format


@dataclass(frozen=True)
class Fp8(Scheme):
    block_rows: int | None = None  # the outputs that share a scale; None is all of them
    suffix: str = "_scale_inv"  # whatever it says, weights are multiplied by the scale

    def parts(self, name: str, shape: Shape) -> dict[str, Part]:
        *experts, outputs, _ = shape
        blocks = (*experts, -(-outputs // (self.block_rows or outputs)), self.groups(shape))
        return {
            "values": Part(name, shape, ("F8_E4M3",)),
            "scales": Part(name + self.suffix, blocks, (*FLOATS, "F8_E8M0")),
        }

    def decode(self, parts: Mapping[str, Tensor], shape: Shape) -> QuantizedTensor:
        scales = spread_blocks(parts["scales"], self.block_rows, shape[-2])
        return QuantizedTensor(
            self.format, as_bytes(parts["values"]), scales, self.group_size(shape)
        )


def describe(config: Settings) -> Quantization:
    config.require("fmt", "e4m3")
    key = "weight_block_size"
    rows, group = (None, None) if config.get(key) is None else read_block(config, key)
    schemes = (
        Fp8(Format.FP8_GROUPS, group, block_rows=rows, suffix=suffix)
        for suffix in ("_scale_inv", "_scale")
    )
    skipped = skipping(config, "modules_to_not_convert", "ignored_layers")
    rules = (EMBEDDING, HEAD, *skipped, *(Rule(EVERY_MODULE, scheme) for scheme in schemes))
    return Quantization("fp8", rules, config.get("activation_scheme") in ("dynamic", "static"))
