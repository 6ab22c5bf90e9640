"""AWQ: 4-bit integers in groups, with zero points. A word holds eight outputs of one input."""

from collections.abc import Mapping

import torch
from torch import Tensor

from pelton_engine.model.coded import Coded
from pelton_engine.model.formats.scheme import (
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
    module_of,
    read_group,
    skipping,
)
from pelton_engine.model.settings import Settings
from pelton_kernels.weights import Format


class Awq(Scheme):
    def parts(self, name: str, shape: Shape) -> dict[str, Part]:
        *experts, outputs, inputs = shape
        module, groups, words = module_of(name), self.groups(shape), self.words(outputs)
        return {
            "values": Part(f"{module}.qweight", (*experts, inputs, words), ("I32",)),
            "zeros": Part(f"{module}.qzeros", (*experts, groups, words), ("I32",)),
            "scales": Part(f"{module}.scales", (*experts, groups, outputs), FLOATS),
        }

    def decode(self, parts: Mapping[str, Tensor], shape: Shape) -> Coded:
        stored, zeros = as_bytes(parts["values"]), as_bytes(parts["zeros"])
        even, odd = stored[..., 0::2, :], stored[..., 1::2, :]  # inputs, which will share a byte
        values = _by_output(even & 15 | odd << 4, even >> 4 | odd & 240)
        zeros = _by_output(zeros & 15, zeros >> 4)
        return Coded(self.format, values, parts["scales"].mT, self.group_size(shape), zeros)


def _by_output(low: Tensor, high: Tensor) -> Tensor:
    """A word's four bytes have outputs 0, 4, 1 and 5 in their low halves, and 2, 6, 3 and 7."""
    halves = torch.stack([torch.unflatten(half.mT, -2, (-1, 2, 2)) for half in (low, high)], -2)
    return halves.movedim(-4, -2).flatten(-5, -2)


def describe(config: Settings) -> Quantization:
    config.require("bits", 4)
    config.require("zero_point", True)
    config.require("backend", "autoawq", "auto", "auto_trainable")  # llm-awq packs differently
    for key in ("version", "format"):
        config.with_values(**{key: str(config.get(key, "gemm")).lower()}).require(key, "gemm")
    scheme = Awq(Format.INT4_GROUPS, read_group(config, default=128), has_zeros=True)
    skipped = skipping(config, "modules_to_not_convert")
    return Quantization("awq", (EMBEDDING, HEAD, *skipped, Rule(EVERY_MODULE, scheme)))
