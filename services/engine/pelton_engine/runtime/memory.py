"""Sizes and allocates the KV pool."""

import ctypes
import math
import os
from contextlib import suppress
from pathlib import Path

import torch
from torch import Tensor

from pelton_common.errors import StartupError
from pelton_engine.core.pages import pages_for
from pelton_engine.core.plan import PAGE_TOKENS
from pelton_engine.model.spec import ModelSpec
from pelton_engine.options import EngineOptions
from pelton_kernels.cpu.packing import on_huge_pages

_CPU_POOL_BYTES = 2 * 10**9


def allocate_pool(
    spec: ModelSpec, pages: int, dtype: torch.dtype, device: torch.device
) -> list[Tensor]:
    """One tensor per layer. Nothing is written, so a CPU's memory is taken as pages are used."""
    shape = (len(spec.layers), pages, *_page_shape(spec))
    if device.type == "cpu":
        memory = on_huge_pages(math.prod(shape) * dtype.itemsize)
        return list(torch.frombuffer(memory, dtype=dtype).view(shape))
    return list(torch.empty(shape, dtype=dtype, device=device))


def pool_pages(
    spec: ModelSpec,
    options: EngineOptions,
    dtype: torch.dtype,
    device: torch.device,
    pending: int = 0,
) -> int:
    """Call this once the largest step has run and all is allocated but `pending` bytes."""
    each, free = token_bytes(spec, dtype), free_bytes(device) - pending
    if device.type == "cuda":
        share = int(free * options.memory_fraction)
    else:
        share = min(_CPU_POOL_BYTES, free // 4) // options.tensor_parallel
    if options.kv_cache_tokens is None:
        pages = share // (each * PAGE_TOKENS)
    else:
        pages = pages_for(options.kv_cache_tokens)
    if pages < 1 or pages * PAGE_TOKENS * each > free:
        raise StartupError(
            f"a KV cache of {max(pages, 1) * PAGE_TOKENS:,} tokens at {each:,} bytes each "
            f"does not fit in the {free / 1e9:.1f} GB free on the {device.type} device; "
            "free some memory or lower --kv-cache-tokens"
        )
    return pages


def token_bytes(spec: ModelSpec, dtype: torch.dtype) -> int:
    return len(spec.layers) * math.prod(_page_shape(spec)) // PAGE_TOKENS * dtype.itemsize


def release_freed_host_memory() -> None:
    """glibc would keep what the loader's temporary copies took, which can be half the weights."""
    with suppress(AttributeError):  # another C library
        ctypes.CDLL(None).malloc_trim(0)


def free_bytes(device: torch.device) -> int:
    return torch.cuda.mem_get_info(device)[0] if device.type == "cuda" else _available_host_bytes()


def _page_shape(spec: ModelSpec) -> tuple[int, ...]:
    return spec.attention.kv_heads, 2, PAGE_TOKENS, spec.attention.head_size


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
