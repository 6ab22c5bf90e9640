"""AWQ: 4-bit integers in groups. A word holds eight outputs of one input."""

from collections.abc import Mapping

import torch
from torch import Tensor
from torch.nn.functional import pad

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
    module_of,
    read_group,
    skipping,
)
from pelton_engine.model.loading.quant.tensor import QuantizedTensor
from pelton_kernels.weights import Format

_NIBBLES = [0, 4, 1, 5, 2, 6, 3, 7]  # that hold a word's outputs, in their order


class Awq(Scheme):
    def parts(self, name: str, shape: Shape) -> dict[str, Part]:
        *experts, outputs, inputs = shape
        module, groups, words = module_of(name), self.groups(shape), self.words(outputs)
        return {
            "values": Part(f"{module}.qweight", (*experts, inputs, words), ("I32",)),
            "zeros": Part(
                f"{module}.qzeros", (*experts, groups, words), ("I32",), not self.has_zeros
            ),
            "scales": Part(f"{module}.scales", (*experts, groups, outputs), FLOATS),
        }

    def decode(self, parts: Mapping[str, Tensor], shape: Shape) -> QuantizedTensor:
        outputs, inputs = shape[-2:]
        zeros = None
        if "zeros" in parts:
            nibbles = torch.unflatten(self.split_words(parts["zeros"]), -1, (-1, 8))
            zeros = self.unless_middle(nibbles[..., _NIBBLES].flatten(-2).mT[..., :outputs, :])
        words = _by_input(parts["values"])[..., _NIBBLES, :].mT.flatten(-2).mT
        values = as_bytes(words)[..., :outputs, : inputs // 2]
        return QuantizedTensor(
            self.format, values, parts["scales"].mT, self.group_size(shape), zeros
        )


def _by_input(stored: Tensor) -> Tensor:
    """[inputs / 8, 8, words], where word i of eight has nibble i of each of eight inputs.

    It transposes every 8 x 8 nibbles by swapping corners, which is far quicker than unpacking them.
    """
    words = torch.unflatten(pad(stored, (0, 0, 0, -stored.shape[-2] % 8)), -2, (-1, 8))
    for size, mask in ((4, 0x0000_FFFF), (2, 0x00FF_00FF), (1, 0x0F0F_0F0F)):
        upper, lower = torch.unflatten(words, -2, (-1, 2, size)).unbind(-3)
        difference = (upper >> 4 * size ^ lower) & mask
        upper ^= difference << 4 * size
        lower ^= difference
    return words


def describe(config: Settings) -> Quantization:
    config.require("bits", 4)
    config.require("backend", "autoawq", "auto", "auto_trainable")  # llm-awq packs differently
    for key in ("version", "format"):
        config.with_values(**{key: str(config.get(key, "gemm")).lower()}).require(key, "gemm")
    scheme = Awq(
        Format.INT4_GROUPS, read_group(config, default=128), config.flag("zero_point", True)
    )
    skipped = skipping(config, "modules_to_not_convert")
    return Quantization("awq", (EMBEDDING, HEAD, *skipped, Rule(EVERY_MODULE, scheme)))
