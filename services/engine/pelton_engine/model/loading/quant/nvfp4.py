"""NVFP4: 4-bit floats, with an FP8 scale for each 16 and a float32 one for the matrix."""

from collections.abc import Mapping
from dataclasses import dataclass

from torch import Tensor

from pelton_engine.model.loading.quant.scheme import FLOATS, Part, Scheme, Shape, as_bytes
from pelton_engine.model.loading.quant.tensor import QuantizedTensor
from pelton_kernels.weights import NVFP4_GROUP, Format

_LARGEST_SCALE = 0x7E  # as a byte. The next is NaN, and the rest are negative


@dataclass(frozen=True)
class Nvfp4(Scheme):
    values_suffix: str = ""
    scale_suffix: str = "_scale_2"
    divides: bool = False  # whether weights are divided by the matrix's scale

    def parts(self, name: str, shape: Shape) -> dict[str, Part]:
        *rows, inputs = shape
        return {
            "values": Part(name + self.values_suffix, (*rows, inputs // 2), ("U8",)),
            "scales": Part(f"{name}_scale", (*rows, self.groups(shape)), ("F8_E4M3",)),
            "matrix_scale": Part(name + self.scale_suffix, (*shape[:-2], 1, 1), FLOATS),
        }

    def decode(self, parts: Mapping[str, Tensor], shape: Shape) -> QuantizedTensor:
        scales, of_matrix = as_bytes(parts["scales"]), parts["matrix_scale"].float()
        row_scales = (1 / of_matrix if self.divides else of_matrix).expand(*shape[:-1], 1)
        if (scales.max() > _LARGEST_SCALE) | ~row_scales.isfinite().all():
            raise ValueError("one of its scales is negative or not finite")
        return QuantizedTensor(
            self.format, parts["values"], scales, NVFP4_GROUP, row_scales=row_scales
        )


MODELOPT_NVFP4 = Nvfp4(Format.NVFP4, NVFP4_GROUP)
COMPRESSED_NVFP4 = Nvfp4(
    Format.NVFP4, NVFP4_GROUP, values_suffix="_packed", scale_suffix="_global_scale", divides=True
)
