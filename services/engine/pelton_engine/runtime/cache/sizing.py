"""Shares the memory for the cache between its groups and the full pages."""

from collections.abc import Callable, Mapping, Sequence

from pelton_engine.model.spec import Attention, ModelSpec
from pelton_engine.options import EngineOptions
from pelton_engine.runtime import device as devices
from pelton_engine.runtime.cache.kv_cache import CacheSizes
from pelton_engine.runtime.cache.store import GroupStore, Limits
from pelton_engine.runtime.memory import pool_budget, pool_pages


def read_limits(
    spec: ModelSpec, options: EngineOptions, draft_layers: Mapping[int, Attention]
) -> Limits:
    device, dtype = devices.choose_device(options)
    return Limits(
        slots=options.max_running,
        context=spec.within(options.max_context).positions,
        step_tokens=options.step_tokens or devices.token_budgets(spec, options, device)[0],
        cache_tokens=options.kv_cache_tokens,
        dtype=dtype,
        kv_dtype=devices.choose_kv_dtype(options, dtype),
        device=device,
        draft_layers=draft_layers,
    )


def size_cache(
    spec: ModelSpec,
    options: EngineOptions,
    groups: Sequence[GroupStore],
    limits: Limits,
    least: Callable[[int], int] = int,
    pending: int = 0,
) -> CacheSizes:
    """`least` agrees a count with the other ranks. `pending` bytes are still to be allocated."""
    budget = pool_budget(options, limits.device, pending)
    units = {store: least(store.units_within(budget)) for store in groups}
    taken = sum(store.bytes_for(count) for store, count in units.items())
    pages = pool_pages(spec, options, limits, pending, taken)
    return CacheSizes(least(pages), units)
