"""What adapter_config.json says. Anything but plain LoRA is refused by name."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from pelton_common.checkpoint import ADAPTER_CONFIG
from pelton_engine.model.config.settings import Settings

MERGE_CURE = "merge the adapter into its base with peft's merge_and_unload()"

EXPERTS_REFUSAL = (
    "it adapts the routed experts or their router, which pelton cannot do. peft does that if "
    "target_modules is all-linear, or has gate_proj, up_proj and down_proj; train on q_proj, "
    f"k_proj, v_proj and o_proj, or {MERGE_CURE}"
)
IN_EXPERTS = re.compile(r"\b(experts|router|gate|gate_up_proj|down_proj(?!\.weight))\b")

# peft's switches for its variants are mostly called use_X or X_config.
_VARIANT = re.compile(
    r"use_\w+|\w+_config|lora_bias|trainable_token_indices|target_parameters|layer_replication"
    r"|alora_invocation_tokens"
)
# These only say how training began, and `init_lora_weights` tells whether that still matters.
_HARMLESS = {
    "use_rslora",
    *(f"{start}_config" for start in ("astra", "corda", "eva", "loftq", "lora_ga")),
}
# Any other changes the base's weights, unless peft has converted the adapter since.
_PLAIN_STARTS = ("true", "false", "eva", "gaussian", "mica", "nora", "orthogonal")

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
    if (kind := config.get("peft_type", "LORA")) != "LORA":
        raise config.error(f"peft_type {kind!r} is not supported; {MERGE_CURE}")
    if str(start := config.get("init_lora_weights", True)).lower() not in _PLAIN_STARTS:
        raise config.error(f"init_lora_weights {start!r} changes the base's weights; {MERGE_CURE}")
    if IN_EXPERTS.search(str(config.get("target_parameters"))):
        raise config.error(EXPERTS_REFUSAL)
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
