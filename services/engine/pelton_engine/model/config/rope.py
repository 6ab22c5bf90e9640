"""Reads RoPE from config.json, in the old spelling and the new."""

import math
from collections.abc import Callable
from dataclasses import replace

from pelton_engine.model.config.settings import Settings
from pelton_engine.model.spec import FixedScaling, RampScaling, Rope

_ORIGINAL = "original_max_position_embeddings"
_COMMON = ("rope_type", "type", "rope_theta", "partial_rotary_factor", "factor", _ORIGINAL)


def rope_section(config: Settings) -> Settings:
    """With what the old spelling keeps outside it."""
    rope = config.section("rope_scaling" if config.get("rope_scaling") else "rope_parameters")
    outside = {key: config.get(key) for key in ("rope_theta", "partial_rotary_factor")}
    rope = rope.with_values(**{key: rope.get(key, value) for key, value in outside.items()})
    original = config.get(_ORIGINAL, rope.get(_ORIGINAL, config.get("max_position_embeddings")))
    return rope.with_values(
        rope_type=rope.get("rope_type", rope.get("type")), **{_ORIGINAL: original}
    )


def without_rope_keys(config: Settings, *keys: str) -> Settings:
    """For a family that has dealt with these itself."""
    return config.with_values(
        rope_scaling=rope_section(config).with_values(**dict.fromkeys(keys)).values,
        **dict.fromkeys(keys),
    )


def read_rope(config: Settings, size: int) -> Rope:
    """`size` is how many of a head's values are turned."""
    settings = rope_section(config)
    if settings.get("factor") and not settings.get("rope_type"):
        raise settings.error("rope_type is missing beside the RoPE factor")
    settings.require("rope_type", *_SCALINGS)
    if size % 2:
        raise settings.error(f"RoPE turns pairs, and cannot turn {size} values of a head")
    rope = Rope(settings.positive("rope_theta", 10_000.0), size)
    reach = config.count("max_position_embeddings") / settings.count(_ORIGINAL)
    return _SCALINGS[settings.get("rope_type", "default")](rope, settings, reach)


def read_context(config: Settings) -> int:
    """YaRN is often added to a config whose max_position_embeddings is left as it was."""
    declared, rope = config.count("max_position_embeddings"), rope_section(config)
    if rope.get("rope_type") != "yarn":
        return declared
    return max(declared, int(rope.positive("factor", 1) * rope.count(_ORIGINAL)))


def _ignoring_all_but(rope: Rope, settings: Settings, *known: str) -> Rope:
    given = (key for key in settings.values if settings.get(key) is not None)
    return replace(rope, ignored=tuple(key for key in given if key not in (*_COMMON, *known)))


def _linear(rope: Rope, settings: Settings, _reach: float) -> Rope:
    return replace(
        rope, scalings=(FixedScaling((settings.positive("factor"),) * (rope.size // 2)),)
    )


def _proportional(rope: Rope, settings: Settings, _reach: float) -> Rope:
    """The slowest pairs stand still. The others turn as they would in a head that all turn."""
    rope = _ignoring_all_but(rope, settings)
    turning = int(settings.positive("partial_rotary_factor", 1) * rope.size // 2)
    factor = settings.positive("factor", 1)
    divisors = (factor if pair < turning else math.inf for pair in range(rope.size // 2))
    return replace(rope, scalings=(FixedScaling(tuple(divisors)),))


def _llama3(rope: Rope, settings: Settings, _reach: float) -> Rope:
    factors = map(settings.positive, ("factor", "low_freq_factor", "high_freq_factor"))
    factor, fewest, most = factors
    if fewest >= most:
        raise settings.error("low_freq_factor must be below high_freq_factor")
    return replace(rope, scalings=(RampScaling(factor, fewest, most, settings.count(_ORIGINAL)),))


def _yarn(rope: Rope, settings: Settings, reach: float) -> Rope:
    own = ("attention_factor", "beta_fast", "beta_slow", "mscale", "mscale_all_dim", "truncate")
    rope = _ignoring_all_but(rope, settings, *own, "max_position_embeddings", "finetuned")
    factor, original = settings.positive("factor", reach), settings.count(_ORIGINAL)

    def pair_that_makes(rotations: float) -> float:
        return rope.size / 2 * math.log(original / (2 * math.pi * rotations), rope.theta)

    first = pair_that_makes(settings.positive("beta_fast", 32))
    last = pair_that_makes(settings.positive("beta_slow", 1))
    if settings.flag("truncate", True):
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, rope.size - 1)
    ramp = (min(max((i - first) / (last - first or 1e-3), 0), 1) for i in range(rope.size // 2))
    stretch = FixedScaling(tuple(1 / (1 - slowed + slowed / factor) for slowed in ramp))

    def sharpening(weight: float) -> float:
        return 1 + 0.1 * weight * math.log(max(factor, 1))

    weights = settings.number("mscale", 0), settings.number("mscale_all_dim", 0)
    gain = sharpening(weights[0]) / sharpening(weights[1]) if all(weights) else sharpening(1)
    return replace(rope, scalings=(stretch,), gain=settings.positive("attention_factor", gain))


def _longrope(rope: Rope, settings: Settings, reach: float) -> Rope:
    rope = _ignoring_all_but(rope, settings, "attention_factor", "short_factor", "long_factor")
    original = settings.count(_ORIGINAL)
    stretches = tuple(
        FixedScaling(
            tuple(item.positive(key) for item in settings.each(key, rope.size // 2)), beyond
        )
        for key, beyond in (("short_factor", 0), ("long_factor", original))
    )
    gain = math.sqrt(1 + math.log(max(settings.positive("factor", reach), 1), original))
    return replace(rope, scalings=stretches, gain=settings.positive("attention_factor", gain))


_SCALINGS: dict[str, Callable[[Rope, Settings, float], Rope]] = {
    "default": lambda rope, _settings, _reach: rope,
    "linear": _linear,
    "proportional": _proportional,
    "llama3": _llama3,
    "yarn": _yarn,
    "longrope": _longrope,
}
