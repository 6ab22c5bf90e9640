"""Reads what recurrent layers have in common from config.json."""

from collections.abc import Sequence

from pelton_engine.model.config.settings import Settings

RECURRENT, ATTENDING = "linear_attention", "full_attention"
_OLDER_NAMES = {"mamba": RECURRENT, "attention": ATTENDING}
_TAPS = range(2, 17)  # a state's history lies within the page before it
_INFINITY = {"__float__": "Infinity"}  # as transformers writes it
_AS_GOOD_AS_INFINITY = 1e30


def read_taps(config: Settings, key: str) -> int:
    if (taps := config.count(key, 4)) not in _TAPS:
        raise config.error(f"{key} must be from {_TAPS[0]} to {_TAPS[-1]}")
    return taps


def read_heads(config: Settings, heads_key: str, groups_key: str) -> tuple[int, int]:
    heads, groups = config.count(heads_key), config.count(groups_key)
    if heads % groups:
        raise config.error(f"{heads_key} {heads} is no multiple of {groups_key} {groups}")
    return heads, groups


def read_layer_types(config: Settings, key: str, count: int, *others: str) -> list[str]:
    """In today's names. `others` are the types that neither attend nor recur."""
    layers = config.each(key, count)
    for layer in layers:
        if layer.is_null(key):
            raise config.error(f"{key} holds a null")
        layer.require(key, RECURRENT, ATTENDING, *others, *_OLDER_NAMES)
    return [_OLDER_NAMES.get(layer.get(key), layer.get(key)) for layer in layers]


def require_attention(config: Settings, layer_types: Sequence[str]) -> None:
    if ATTENDING not in layer_types:
        raise config.error(f"no layer is {ATTENDING}; use a model with at least one")


def require_unbounded_steps(config: Settings) -> None:
    """transformers clamps Mamba's dt in a prompt but not in a decode, so no result is right."""
    for key in ("time_step_limit", "mamba_dt_limit"):
        match config.get(key, [0, _INFINITY]):
            case [0, int() | float() as most] if most >= _AS_GOOD_AS_INFINITY:
                pass
            case limits if limits != [0, _INFINITY]:
                raise config.error(f"{key} {limits!r} is not supported; use a model with no limit")
