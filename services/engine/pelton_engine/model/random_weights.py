"""Seeded weights for a folder that has only a config and a tokenizer."""

import zlib
from pathlib import Path

import torch
from torch import Tensor

from pelton_engine.model.checkpoint import refuse_quantized
from pelton_engine.model.families import read_spec
from pelton_engine.model.parameters import Piece, list_parameters
from pelton_engine.model.spec import Mixture

# At full strength, random attention makes a sequence's rows alike within a few layers, and they
# then all choose the same experts.
_ATTENTION_BESIDE_EXPERTS = 1 / 16


class RandomWeights:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.spec = read_spec(folder)
        refuse_quantized(folder, "take that key out for random weights in bf16")
        self.table = list_parameters(self.spec)
        self.notes = ["the weights are random, so the output means nothing"]
        self._has_experts = any(isinstance(each.feed_forward, Mixture) for each in self.spec.layers)

    def read(self, piece: Piece, device: torch.device) -> Tensor:
        """A piece's values depend on its name and the kind of device alone."""
        values = torch.empty(piece.shape, dtype=torch.bfloat16, device=device)
        if values.dim() == 1:
            return values.fill_(0 if piece.name.endswith("bias") else 1 - self.spec.norm_offset)
        seed = zlib.crc32(f"{piece.name} {piece.rows.start}".encode())
        spread = self._gain(piece) / piece.shape[-1] ** 0.5
        return values.normal_(std=spread, generator=torch.Generator(device).manual_seed(seed))

    def _gain(self, piece: Piece) -> float:
        """Scores and logits spread by about 2, so that both are peaked, as in a real model."""
        if piece in (*self.table["embedding"].pieces, *self.table["head"].pieces):
            return 2.0
        if self._has_experts and piece.name.endswith(f"{self.spec.names.output}.weight"):
            return _ATTENTION_BESIDE_EXPERTS
        return 1.5 if piece.pairing else 1.0
