"""What a disk tier's entry depends on beside its key, which outlives this process."""

from collections.abc import Iterable
from hashlib import sha256

import torch
from torch import Tensor
from xxhash import xxh3_128

from pelton_engine.model.ranks import Ranks

_PIECE_BYTES = 1 << 25  # brought to the host at a time


def identify(settings: str, weights: Iterable[Tensor], ranks: Ranks, device: torch.device) -> bytes:
    """Every byte of the weights counts, as they were loaded, and on every rank."""
    digest = xxh3_128()
    buffer = torch.empty(_PIECE_BYTES, dtype=torch.uint8, pin_memory=device.type == "cuda")
    for tensor in weights:
        for piece in torch.split(_bytes_of(tensor), _PIECE_BYTES):
            on_host = buffer[: len(piece)].copy_(piece) if piece.is_cuda else piece
            digest.update(on_host.numpy().data)
    own = torch.tensor(list(digest.digest()), device=device)
    digests = [each.tolist() for each in ranks.all_gather(own)]
    return sha256(f"{settings} {digests} {ranks.rank}".encode()).digest()


def _bytes_of(tensor: Tensor) -> Tensor:
    if 0 in tensor.stride():  # it is packed, and its strides say nothing
        return tensor.new_empty(0, dtype=torch.uint8).set_(tensor.untyped_storage())
    return tensor.contiguous().view(-1).view(torch.uint8)
