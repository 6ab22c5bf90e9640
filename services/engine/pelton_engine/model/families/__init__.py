"""One file a family: `describe` turns its config.json into a `ModelSpec`."""

import re
from collections.abc import Callable
from pathlib import Path

from pelton_common.retrieval import RERANK, Retrieval, read_retrieval
from pelton_engine.model.config.headless import without_head
from pelton_engine.model.config.settings import Settings
from pelton_engine.model.encoder.text_spec import TextEncoderSpec
from pelton_engine.model.families import (
    bert,
    gemma3,
    gemma4,
    gpt_oss,
    granite,
    granite4,
    granite_moe,
    llama,
    ministral3,
    mistral,
    mixtral,
    nemotron_h,
    phi3,
    qwen2,
    qwen2_5_vl,
    qwen3,
    qwen3_5,
    qwen3_5_moe,
    qwen3_moe,
    qwen3_next,
    qwen3_vl,
    roberta,
    smollm3,
    smolvlm,
)
from pelton_engine.model.families.towers import TOWERS
from pelton_engine.model.spec import ModelSpec
from pelton_engine.model.vision.spec import TowerSpec

# By `model_type`.
FAMILIES: dict[str, Callable[[Settings], ModelSpec]] = {
    "gemma3": gemma3.describe_multimodal,
    "gemma3_text": gemma3.describe,
    "gemma4": gemma4.describe_multimodal,
    "gemma4_text": gemma4.describe,
    "gemma4_unified": gemma4.describe_unified_multimodal,
    "gemma4_unified_text": gemma4.describe_unified,
    "gpt_oss": gpt_oss.describe,
    "granite": granite.describe,
    "granitemoe": granite_moe.describe,
    "granitemoehybrid": granite4.describe,
    "idefics3": smolvlm.describe,
    "llama": llama.describe,
    "ministral3": ministral3.describe,
    "mistral": mistral.describe,
    "mistral3": ministral3.describe_multimodal,
    "mixtral": mixtral.describe,
    "nemotron_h": nemotron_h.describe,
    "phi3": phi3.describe,
    "qwen2": qwen2.describe,
    "qwen2_5_vl": qwen2_5_vl.describe,
    "qwen3": qwen3.describe,
    "qwen3_5": qwen3_5.describe_multimodal,
    "qwen3_5_moe": qwen3_5_moe.describe_multimodal,
    "qwen3_5_moe_text": qwen3_5_moe.describe,
    "qwen3_5_text": qwen3_5.describe,
    "qwen3_moe": qwen3_moe.describe,
    "qwen3_next": qwen3_next.describe,
    "qwen3_vl": qwen3_vl.describe,
    "qwen3_vl_moe": qwen3_vl.describe_moe,
    "smollm3": smollm3.describe,
    "smolvlm": smolvlm.describe,
}
# These only embed, or with a head that scores, rerank.
ENCODERS: dict[str, Callable[[Settings, bool], TextEncoderSpec]] = {
    "bert": bert.describe,
    "roberta": roberta.describe,
    "xlm-roberta": roberta.describe,
}
_GENERATING = re.compile(r"(\w+?)(ForCausalLM|ForConditionalGeneration)")


def read_spec(folder: Path) -> ModelSpec:
    config, retrieval = Settings.read(folder / "config.json"), read_retrieval(folder)
    return _describe_pooling(config, retrieval) if retrieval else describe(config)


def read_pooling_spec(folder: Path, retrieval: Retrieval) -> ModelSpec | TextEncoderSpec:
    config = Settings.read(folder / "config.json")
    describe_encoder = ENCODERS.get(str(config.get("model_type")))
    if describe_encoder and not retrieval.score_tokens:
        return describe_encoder(config, retrieval.task == RERANK)
    return _describe_pooling(config, retrieval)


def _describe_pooling(config: Settings, retrieval: Retrieval) -> ModelSpec:
    if (model_type := str(config.get("model_type"))) not in FAMILIES:
        raise config.error(
            f"model_type {model_type!r} cannot {retrieval.task} here; use a model with "
            f"{', '.join(ENCODERS)}, or a decoder such as qwen3"
        )
    return without_head(FAMILIES[model_type](config), retrieval, config)


def read_tower(folder: Path, model: ModelSpec) -> TowerSpec | None:
    """None if the model has none."""
    config = Settings.read(folder / "config.json")
    describe_tower = TOWERS.get(_model_type(config))
    return describe_tower(config, model) if describe_tower and config.get("vision_config") else None


def describe(config: Settings) -> ModelSpec:
    """Refuses any setting that would change the maths unnoticed."""
    return FAMILIES[_model_type(config)](config)


def _model_type(config: Settings) -> str:
    """A config with no known `model_type` goes by the name of its architecture."""
    model_type, declared = str(config.get("model_type")), config.get("architectures")
    architecture = declared[0] if declared and isinstance(declared, list) else declared
    generating = _GENERATING.fullmatch(str(architecture))
    if model_type in FAMILIES and (generating or not architecture):
        return model_type
    for known in FAMILIES:
        if generating and generating[1].lower() == known.replace("_", ""):
            return known
    raise config.error(
        f"architecture {architecture or model_type!r} is not supported; use a model that generates "
        f"text, with a model_type of {', '.join(FAMILIES)}"
    )
