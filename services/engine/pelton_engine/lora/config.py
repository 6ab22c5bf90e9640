"""What adapter_config.json says. Anything but plain LoRA is refused by name."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from pelton_common.checkpoint import ADAPTER_CONFIG
from pelton_engine.model.config.settings import Settings

MERGE_CURE = "merge the adapter into its base with peft's merge_and_unload()"

# peft's switches for its variants are mostly called use_X or X_config.
_VARIANT = re.compile(
    r"use_\w+|\w+_config|modules_to_save|lora_bias|trainable_token_indices|target_parameters"
    r"|layer_replication|alora_invocation_tokens"
)
# These only say how training began, and `init_lora_weights` tells whether that still matters.
_HARMLESS = {"use_rslora", "eva_config", "corda_config", "loftq_config", "lora_ga_config"}
# Any other changes the base's weights, unless peft has converted the adapter since.
_PLAIN_STARTS = (True, False, "gaussian", "eva", "orthogonal")

_ByPattern = list[tuple[re.Pattern[str], float]]


@dataclass(frozen=True, slots=True)
class AdapterConfig:
    ranks: _ByPattern  # the first that matches a module's name counts, and the last matches all
    alphas: _ByPattern
    stabilized: bool  # rsLoRA

    @property
    def largest_rank(self) -> int:
        return max(int(rank) for _, rank in self.ranks)

    def rank(self, module: str) -> int:
        return int(_first_match(self.ranks, module))

    def scale(self, module: str) -> float:
        rank = self.rank(module)
        return _first_match(self.alphas, module) / float(rank**0.5 if self.stabilized else rank)


def read_adapter_config(folder: Path) -> AdapterConfig:
    config = Settings.read(folder / ADAPTER_CONFIG)
    for key, supported in (
        ("peft_type", ("LORA",)),
        ("bias", ("none",)),
        ("init_lora_weights", _PLAIN_STARTS),
    ):
        if (value := config.get(key, supported[0])) not in supported:
            raise config.error(f"{key} {value!r} is not supported; {MERGE_CURE}")
    for key, value in config.values.items():
        if value and _VARIANT.fullmatch(key) and key not in _HARMLESS:
            raise config.error(f"{key} is not supported; {MERGE_CURE}")
    return AdapterConfig(
        _by_pattern(config, "rank_pattern", Settings.count, config.count("r")),
        _by_pattern(config, "alpha_pattern", Settings.number, config.number("lora_alpha")),
        config.flag("use_rslora"),
    )


def _by_pattern(
    config: Settings, key: str, read: Callable[[Settings, str], float], default: float
) -> _ByPattern:
    section = config.section(key)
    try:
        own = [(re.compile(rf"(.*\.)?({end})"), read(section, end)) for end in section.values]
    except re.error as error:
        raise config.error(f"a key of {key} is no regular expression: {error}") from None
    return [*own, (re.compile(".*", re.DOTALL), default)]


def _first_match(values: _ByPattern, module: str) -> float:
    return next(value for pattern, value in values if pattern.fullmatch(module))
