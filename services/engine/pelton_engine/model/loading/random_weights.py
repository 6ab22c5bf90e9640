"""Seeded weights for a folder that has only a config and a tokenizer."""

import zlib
from pathlib import Path

import torch
from torch import Tensor

from pelton_engine.model.families import read_spec
from pelton_engine.model.loading.parameters import Piece, Table, list_parameters
from pelton_engine.model.loading.quant import read_quantization
from pelton_engine.model.loading.quant.scheme import Scheme, Shape
from pelton_engine.model.loading.quant.tensor import QuantizedTensor
from pelton_engine.model.spec import ModelSpec, Moe
from pelton_kernels.weights import NVFP4_GROUP, Format, to_fp8

# At full strength, random attention makes a sequence's rows alike within a few layers, and they
# then all choose the same experts. So does the mean of a shared expert's squared ReLU.
_BESIDE_EXPERTS = 1 / 16
_CODE_SPREADS = {  # of evenly drawn codes
    Format.INT4_GROUPS: 4.6,
    Format.INT8_GROUPS: 74.0,
    Format.FP8_GROUPS: 74.0,
    Format.MXFP4: 2.9,
    Format.NVFP4: 2.9,
}


class RandomWeights:
    def __init__(
        self, folder: Path, spec: ModelSpec | None = None, table: Table | None = None
    ) -> None:
        self.folder = folder
        self.spec = spec or read_spec(folder)
        self.quantization = read_quantization(folder)
        self.table = table or list_parameters(self.spec)
        self.notes = ["the weights are random, so the output means nothing"]
        self._has_experts = any(isinstance(each.feed_forward, Moe) for each in self.spec.layers)

    def read(self, piece: Piece, device: torch.device) -> Tensor | QuantizedTensor:
        """A piece's values depend on its name and the kind of device alone."""
        if len(piece.shape) == 1 or piece.name.endswith("bias"):
            return torch.full(
                piece.shape, self._constant(piece), dtype=torch.bfloat16, device=device
            )
        seed = zlib.crc32(f"{piece.name} {piece.rows.start}".encode())
        generator = torch.Generator(device).manual_seed(seed)
        spread = self._gain(piece) / piece.shape[-1] ** 0.5
        if self.quantization and (scheme := self.quantization.scheme_of(piece)):
            return _random_codes(scheme, piece.shape, spread, generator)
        values = torch.empty(piece.shape, dtype=torch.bfloat16, device=device)
        return values.normal_(std=spread, generator=generator)

    def _constant(self, piece: Piece) -> float:
        if piece.name.endswith("bias"):
            return 0
        is_recurrent = piece.name.endswith(f"{self.spec.names.deltanet.norm}.weight")
        return 1 if is_recurrent else 1 - self.spec.norm_offset

    def _gain(self, piece: Piece) -> float:
        """Scores and logits spread by about 2, so that both are peaked, as in a real model."""
        if any(
            piece in self.table[key].pieces for key in ("embedding", "head") if key in self.table
        ):
            return 2.0
        names = self.spec.names
        outputs = [names.output, names.deltanet.output, f"{names.mamba}.out_proj"]
        if names.moe.shared:
            outputs.append(names.moe.shared.down)
        if self._has_experts and piece.name.removesuffix(".weight").endswith(tuple(outputs)):
            return _BESIDE_EXPERTS
        return 1.5 if piece.pairing else 1.0


def _random_codes(
    scheme: Scheme, shape: Shape, spread: float, generator: torch.Generator
) -> QuantizedTensor:
    format, groups = scheme.format, (*shape[:-1], scheme.groups(shape))

    def draw(shape: Shape, least: int, most: int) -> Tensor:
        empty = torch.empty(shape, dtype=torch.uint8, device=generator.device)
        return empty.random_(least, most + 1, generator=generator)

    values, zeros = draw((*shape[:-1], shape[-1] // format.codes_per_byte), 0, 255), None
    scales = torch.full(groups, spread / _CODE_SPREADS[format], device=generator.device)
    if format is Format.NVFP4:
        around_one = draw(groups, 0x34, 0x3A)
        return QuantizedTensor(format, values, around_one, NVFP4_GROUP, row_scales=scales[..., :1])
    if format is Format.FP8_GROUPS:
        values = to_fp8(values - 127.5).view(torch.uint8)
    elif format is Format.MXFP4:
        scales = (scales.log2().round() + 127).byte()
    elif scheme.has_zeros:
        zeros = draw(groups, format.middle - 1, format.middle)
    else:  # the codes' mean is half a step below the middle, which signs even out
        scales *= draw(groups, 0, 1) * 2.0 - 1
    return QuantizedTensor(format, values, scales, scheme.group_size(shape), zeros)
