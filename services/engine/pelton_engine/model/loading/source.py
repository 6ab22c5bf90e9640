"""Where a model's weights come from."""

from pathlib import Path
from typing import Protocol

import torch
from torch import Tensor

from pelton_engine.model.loading.parameters import Piece, Table
from pelton_engine.model.loading.quant.scheme import Quantization
from pelton_engine.model.loading.quant.tensor import QuantizedTensor
from pelton_engine.model.spec import ModelSpec


class WeightSource(Protocol):
    folder: Path
    spec: ModelSpec
    table: Table
    quantization: Quantization | None
    notes: list[str]  # for the start-up lines

    def read(self, piece: Piece, device: torch.device) -> Tensor | QuantizedTensor:
        """In any floating dtype, and on any device: `device` is only where it is going."""
