"""An adapter as a source of weights, so that it is fused, reordered and sharded as its base is."""

import torch
from torch import Tensor

from pelton_engine.lora.files import Factors, StoredAdapter, adaptable
from pelton_engine.model.loading.parameters import COLUMNS, ROWS, Parameter, Piece, Table
from pelton_engine.model.loading.source import WeightSource
from pelton_engine.model.loading.updates import TensorSource

# What follows the key of a matrix. PARTS has a column that numbers each output's stored matrix.
DOWN, UP, PARTS = " down", " up", " parts"


def adapter_source(model: WeightSource, adapter: StoredAdapter | None, rank: int) -> TensorSource:
    """Factors are padded with zeros to `rank`, and so are those that the adapter lacks."""
    table: Table = {}
    tensors: dict[str, Tensor] = {}
    for key, row in adaptable(model.table).items():
        stored = {piece.name: piece for piece in row.pieces}
        for part, (name, piece) in enumerate(stored.items()):
            outputs, inputs = piece.stored_shape
            down, up = (adapter and adapter.factors.get(name)) or _nothing(outputs, inputs)
            tensors[name + DOWN], tensors[name + UP] = _filled(down, rank), _filled(up.T, rank).T
            tensors[name + PARTS + key] = torch.tensor(float(part)).expand(outputs, 1)
        table[key + DOWN] = Parameter(tuple(_down_piece(each, rank) for each in stored.values()))
        ups = (_piece_by_outputs(piece, UP, rank) for piece in row.pieces)
        parts = (_piece_by_outputs(piece._replace(gain=1), PARTS + key, 1) for piece in row.pieces)
        table[key + UP] = row._replace(pieces=tuple(ups))
        table[key + PARTS] = row._replace(pieces=tuple(parts))
    return TensorSource(model.folder, model.spec, table, tensors)


def ranks_by_key(model: WeightSource, adapter: StoredAdapter) -> dict[str, int]:
    """Of the matrices that it changes."""
    found = adapter.factors
    return {
        key: max(ranks)
        for key, row in adaptable(model.table).items()
        if (ranks := [len(found[piece.name].down) for piece in row.pieces if piece.name in found])
    }


def _nothing(outputs: int, inputs: int) -> Factors:
    return Factors(torch.empty(0, inputs), torch.empty(outputs, 0))


def _filled(rows: Tensor, count: int) -> Tensor:
    if not len(rows):
        return torch.zeros(()).expand(count, rows.shape[1])
    return torch.nn.functional.pad(rows, (0, 0, 0, count - len(rows)))


def _down_piece(piece: Piece, rank: int) -> Piece:
    sharding = piece.sharding if piece.sharding and piece.sharding.axis == COLUMNS else None
    return Piece(piece.name + DOWN, (rank, piece.stored_shape[1]), range(rank), sharding)


def _piece_by_outputs(piece: Piece, ending: str, width: int) -> Piece:
    sharding = piece.sharding if piece.sharding and piece.sharding.axis == ROWS else None
    shape = (piece.stored_shape[0], width)
    return piece._replace(name=piece.name + ending, stored_shape=shape, sharding=sharding)
