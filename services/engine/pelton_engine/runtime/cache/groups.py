"""Which cache groups a model has beside the full pages."""

from pelton_engine.model.spec import ModelSpec
from pelton_engine.options import EngineOptions
from pelton_engine.runtime import device as devices
from pelton_engine.runtime.cache.state_store import StateStore
from pelton_engine.runtime.cache.store import Limits, Store
from pelton_engine.runtime.cache.window_store import WindowStore, windowed_layers


def read_limits(spec: ModelSpec, options: EngineOptions) -> Limits:
    device, dtype = devices.choose_device(options)
    return Limits(
        slots=options.max_running,
        context=spec.within(options.max_context).positions,
        step_tokens=options.step_tokens or devices.token_budgets(spec, options, device)[0],
        cache_tokens=options.kv_cache_tokens,
        dtype=dtype,
        kv_dtype=devices.choose_kv_dtype(options, dtype),
        device=device,
    )


def open_stores(spec: ModelSpec, limits: Limits) -> list[Store]:
    windows: list[Store] = [WindowStore(spec, limits)] if windowed_layers(spec) else []
    return [*windows, StateStore(spec, limits)] if spec.recurrent_mixers else windows
