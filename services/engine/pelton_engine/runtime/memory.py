"""Sizes and allocates the memory of the cache, within one budget."""

import ctypes
import math
import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from pelton_common.errors import StartupError
from pelton_engine.core.cache.pool import pages_for
from pelton_engine.core.plan import PAGE_TOKENS
from pelton_engine.model.spec import Attention, ModelSpec
from pelton_engine.options import EngineOptions
from pelton_engine.runtime.cache.store import Limits, full_layers
from pelton_kernels.cpu.packing import on_huge_pages

_CPU_POOL_BYTES = 2 * 10**9
_CPU_LEAST_SHARE = 1 / 4  # of that, for full pages: the other groups' minimum may exceed it all


def allocate(shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
    """Nothing is written, so a CPU's memory is taken as it is used."""
    if device.type == "cpu":
        memory = on_huge_pages(math.prod(shape) * dtype.itemsize)
        return torch.frombuffer(memory, dtype=dtype).view(shape)
    return torch.empty(shape, dtype=dtype, device=device)


def allocate_pages(
    layers: Mapping[int, Attention], pages: int, dtype: torch.dtype, device: torch.device
) -> dict[int, Any]:
    """A pool for each layer, in one piece."""
    sizes = [pages * _page_values(heads) for heads in layers.values()]
    pools = allocate([sum(sizes)], dtype, device).split_with_sizes(sizes) if sizes else ()
    return {
        index: pool.view(pages, heads.kv_heads, 2, PAGE_TOKENS, heads.head_size)
        for (index, heads), pool in zip(layers.items(), pools, strict=True)
    }


def pool_budget(options: EngineOptions, device: torch.device, pending: int = 0) -> int:
    """The bytes that the full pages and the other cache groups share.

    Call this once the largest step has run and all is allocated but `pending` bytes.
    """
    free = free_bytes(device) - pending
    if device.type == "cuda":
        return int(free * options.memory_fraction)
    return min(_CPU_POOL_BYTES, free // 4) // options.tensor_parallel


def pool_pages(
    spec: ModelSpec,
    options: EngineOptions,
    limits: Limits,
    pending: int = 0,
    taken: int = 0,
) -> int:
    """The full pages get what the other groups have not `taken` of the budget."""
    dtype, device = limits.kv_dtype, limits.device
    each, free = token_bytes(full_layers(spec, limits), dtype), free_bytes(device) - pending - taken
    if options.kv_cache_tokens is not None:
        pages = pages_for(options.kv_cache_tokens)
    elif each:
        budget = pool_budget(options, device, pending)
        least = int(_CPU_LEAST_SHARE * budget) if device.type == "cpu" else 0
        pages = max(budget - taken, least) // (each * PAGE_TOKENS)
    else:  # every layer has a window: these pages take no memory, and only name prefixes
        in_windows = taken // token_bytes(spec.attentions, dtype)
        pages = pages_for(in_windows * spec.positions // (spec.attention.window or 1))
        pages = max(pages, pages_for(spec.positions))
    if pages < 1 or pages * PAGE_TOKENS * each > free:
        raise StartupError(
            f"a KV cache of {max(pages, 1) * PAGE_TOKENS:,} tokens at {each:,} bytes each "
            f"does not fit in the {free / 1e9:.1f} GB free on the {device.type} device; "
            "free some memory or lower --kv-cache-tokens"
        )
    return pages


def token_bytes(layers: Mapping[int, Attention], dtype: torch.dtype) -> int:
    return sum(map(_page_values, layers.values())) // PAGE_TOKENS * dtype.itemsize


def release_freed_host_memory() -> None:
    """glibc would keep what the loader's temporary copies took, which can be half the weights."""
    with suppress(AttributeError):  # another C library
        ctypes.CDLL(None).malloc_trim(0)


def free_bytes(device: torch.device) -> int:
    return torch.cuda.mem_get_info(device)[0] if device.type == "cuda" else _available_host_bytes()


def _page_values(heads: Attention) -> int:
    return heads.kv_heads * 2 * PAGE_TOKENS * heads.head_size


def _available_host_bytes() -> int:
    """What the system has available, within the container's limit."""
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    for line in _read("/proc/meminfo").splitlines():
        if line.startswith("MemAvailable:"):
            limits.append(int(line.split()[1]) * 1024)
    for path in ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes"):
        if (limit := _read(path).strip()).isdigit():
            limits.append(int(limit))
    return min(limits)


def _read(path: str) -> str:
    try:
        return Path(path).read_text()
    except OSError:
        return ""
