"""The collectives between the ranks: NCCL on GPUs, gloo on CPUs.

The group is not torch's default one, which a program that embeds the engine may be using.
"""

import os
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any

import torch
from torch import Tensor

from pelton_engine.model.loading.source import WeightSource
from pelton_engine.model.ranks import Ranks
from pelton_engine.parallel.shard import Shard

_distributed: Any = torch.distributed  # its backends' classes are not fully typed
_TIMEOUT = timedelta(minutes=10)  # the first collective waits for the slowest rank's weights
_SPARE_BYTES = 2**20  # the traffic that one collective fewer is worth


class Group(Ranks):
    """A collective that fails, as when another rank is gone, raises ConnectionError."""

    def __init__(self, backend: str, rendezvous: int, rank: int, size: int) -> None:
        """`rendezvous` is the descriptor of a file that all ranks have open."""
        self.rank = rank
        self.size = size
        self._device = "cuda" if backend == "nccl" else "cpu"
        store = _distributed.FileStore(f"/proc/self/fd/{rendezvous}", size)
        self._backend = (_nccl if backend == "nccl" else _gloo)(store, rank, size)

    def shard(self, whole: WeightSource) -> WeightSource:
        return Shard(whole, self.rank, self.size)

    def all_reduce(self, tensor: Tensor) -> Tensor:
        """The sum over the ranks: in float32, in order of rank, and rounded once.

        NCCL's own would add in an order that depends on a row's place in its batch.
        """
        if (self.size - 2) * tensor.nbytes <= _SPARE_BYTES:
            return _add_in_order(self.all_gather(tensor))
        # Each rank adds up a share, which takes one more collective and far less traffic.
        values = torch.nn.functional.pad(tensor.flatten(), (0, -tensor.numel() % self.size))
        shares = torch.empty_like(values)
        _run(self._backend.alltoall_base, shares, values, [], [])
        sums = self.all_gather(_add_in_order(shares.chunk(self.size)))
        return torch.cat(sums)[: tensor.numel()].view_as(tensor)

    def broadcast(self, tensor: Tensor) -> Tensor:
        _run(self._backend.broadcast, tensor, 0)
        return tensor

    def all_gather(self, tensor: Tensor) -> list[Tensor]:
        """Every rank's tensor, on every rank."""
        parts = [torch.empty_like(tensor) for _ in range(self.size)]
        _run(self._backend.allgather, [parts], [tensor])
        return parts

    def least(self, count: int) -> int:
        return min(map(int, self.all_gather(torch.tensor([count], device=self._device))))

    def abort(self) -> None:
        """NCCL would wait on the device for a rank that is gone. Any thread may call this."""
        self._backend.abort()


def _add_in_order(parts: Sequence[Tensor]) -> Tensor:
    total = parts[0].float()
    for part in parts[1:]:
        total += part
    return total.to(parts[0].dtype)


def _run(collective: Callable[..., Any], *arguments: object) -> None:
    try:
        collective(*arguments).wait()  # with NCCL it is the stream that waits, not the host
    except RuntimeError as error:
        raise ConnectionError(str(error)) from error


def _gloo(store: object, rank: int, size: int) -> Any:
    gloo = _distributed.ProcessGroupGloo
    options = gloo._Options()
    options._devices = [gloo.create_device(hostname="127.0.0.1")]
    options._timeout = _TIMEOUT
    return gloo(store, rank, size, options)


def _nccl(store: object, rank: int, size: int) -> Any:
    os.environ["NCCL_SOCKET_IFNAME"] = "lo"
    nccl = _distributed.ProcessGroupNCCL
    options = nccl.Options()
    options._timeout = _TIMEOUT
    return nccl(store, rank, size, options)
