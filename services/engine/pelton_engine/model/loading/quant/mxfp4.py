"""MXFP4: 4-bit floats with a power of two for each 32, in which stacked experts are published."""

import re
from collections.abc import Mapping

from torch import Tensor

from pelton_engine.model.config.settings import Settings
from pelton_engine.model.loading.quant.scheme import (
    Part,
    Quantization,
    Rule,
    Scheme,
    Shape,
    skipping,
)
from pelton_engine.model.loading.quant.tensor import QuantizedTensor
from pelton_kernels.weights import Format

_GROUP = 32
_STACKED_EXPERTS = re.compile(r".*\.experts\.")


class Mxfp4(Scheme):
    def parts(self, name: str, shape: Shape) -> dict[str, Part]:
        groups = (*shape[:-1], self.groups(shape))
        return {
            "values": Part(f"{name}_blocks", (*groups, _GROUP // 2), ("U8",)),
            "scales": Part(f"{name}_scales", groups, ("U8",)),
        }

    def decode(self, parts: Mapping[str, Tensor], shape: Shape) -> QuantizedTensor:
        values = parts["values"].flatten(-2)[..., : shape[-1] // 2]
        return QuantizedTensor(self.format, values, parts["scales"], _GROUP)


def describe(config: Settings) -> Quantization:
    experts = Rule(_STACKED_EXPERTS, Mxfp4(Format.MXFP4, _GROUP))
    rules = (*skipping(config, "modules_to_not_convert"), experts)
    return Quantization("mxfp4", rules, for_transposed=lambda upright: upright)
