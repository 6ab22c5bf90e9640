"""One file a kind of vision tower: `describe` turns a config.json into a `TowerSpec`."""

from collections.abc import Callable

from pelton_engine.model.config.settings import Settings
from pelton_engine.model.families.towers import gemma4, pixtral, qwen, siglip
from pelton_engine.model.spec import ModelSpec
from pelton_engine.model.vision.spec import TowerSpec

# By `model_type`. Each is also given the text model.
TOWERS: dict[str, Callable[[Settings, ModelSpec], TowerSpec]] = {
    "gemma3": siglip.describe_gemma3,
    "gemma4": gemma4.describe,
    "gemma4_unified": gemma4.describe_unified,
    "idefics3": siglip.describe_smolvlm,
    "mistral3": pixtral.describe,
    "qwen2_5_vl": qwen.describe_2_5,
    "qwen3_5": qwen.describe_3_5,
    "qwen3_5_moe": qwen.describe_3_5,
    "qwen3_vl": qwen.describe_3,
    "qwen3_vl_moe": qwen.describe_3,
    "smolvlm": siglip.describe_smolvlm,
}
