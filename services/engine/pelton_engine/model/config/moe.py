"""Reads a mixture of experts from config.json."""

from pelton_engine.model.config.settings import Settings
from pelton_engine.model.spec import Moe

# A published Qwen has the first, and the same model saved again by transformers the last.
_COUNT_KEYS = ("num_experts", "n_routed_experts", "num_local_experts")


def read_moe(config: Settings, width_key: str, renormalizes: bool) -> Moe:
    count_key = next((key for key in _COUNT_KEYS if key in config.values), _COUNT_KEYS[-1])
    count, chosen = config.count(count_key), config.count("num_experts_per_tok")
    if chosen > count:
        raise config.error(f"num_experts_per_tok is {chosen}, but {count_key} is only {count}")
    return Moe(count, chosen, config.count(width_key), renormalizes)
