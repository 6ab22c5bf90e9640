"""How large the tiers below the device are."""

from collections.abc import Callable, Sequence

import torch

from pelton_common.errors import StartupError
from pelton_engine.core.copies import TierSizes
from pelton_engine.options import EngineOptions
from pelton_engine.runtime.memory import free_bytes

_GIB = 1 << 30
_DEFAULT_SHARE = 1 / 4  # of the host's memory that is available
_FULL_SHARES = 2  # of the host tier, where each cache group has one
_MOST_UNITS = 1 << 20  # of a kind, so that the ledger stays small


def size_tiers(
    options: EngineOptions,
    unit_bytes: Sequence[int],
    device: torch.device,
    least: Callable[[int], int] = int,
) -> TierSizes:
    """`unit_bytes` are those of one rank. `least` agrees a count with the others."""
    whole = tuple(size * options.tensor_parallel for size in unit_bytes)
    if not options.prefix_cache:
        if options.kv_disk or options.kv_host_gb:
            flag = "--kv-disk" if options.kv_disk else "--kv-host-gb"
            raise StartupError(f"--no-prefix-cache contradicts {flag}; drop one")
        return TierSizes(whole)
    disk_bytes = max(1, int(options.kv_disk_gb * _GIB)) if options.kv_disk else 0
    if not (budget := least(_host_bytes(options, device))):
        return TierSizes(whole, (), disk_bytes)
    shares = [_FULL_SHARES if whole[0] else 0, *(1 for _ in whole[1:])]
    units = [
        min(budget * share // (size * sum(shares)), _MOST_UNITS) if size else _MOST_UNITS
        for share, size in zip(shares, whole, strict=True)
    ]
    if options.kv_host_gb and not all(units):
        raise StartupError(
            f"--kv-host-gb {options.kv_host_gb:g} is too small for this model, whose pages or "
            f"snapshots take up to {max(whole) / 1e6:,.1f} MB each; raise it, or give 0"
        )
    return TierSizes(whole, tuple(units) if all(units) else (), disk_bytes)


def _host_bytes(options: EngineOptions, device: torch.device) -> int:
    available = free_bytes(torch.device("cpu"))
    if options.kv_host_gb is None:
        return int(available * _DEFAULT_SHARE) if device.type == "cuda" else 0
    if options.kv_host_gb * _GIB > available:
        raise StartupError(
            f"--kv-host-gb {options.kv_host_gb:g} is more than the {available / _GIB:.1f} GiB of "
            "host memory that are available; lower it"
        )
    return int(options.kv_host_gb * _GIB)
