"""What multimodal checkpoints share: a `text_config`, prefixed names, and towers beside it."""

from collections.abc import Callable

from pelton_engine.model.config.settings import Settings
from pelton_engine.model.spec import ModelSpec

_ROOTS = ("", "model.", "model.language_model.")  # of a tower
_PREFIXES = (("model.language_model.", "model."), ("language_model.", ""))


def text_config(config: Settings) -> Settings:
    """Older checkpoints have its settings at the top."""
    return config.section("text_config") if config.get("text_config") else config


def text_model(
    config: Settings, describe: Callable[[Settings], ModelSpec], towers: tuple[str, ...]
) -> ModelSpec:
    text = text_config(config)
    tied = config.flag("tie_word_embeddings") or text.flag("tie_word_embeddings")
    spec = describe(text.with_values(tie_word_embeddings=tied))
    return spec.with_names(
        respelt=_PREFIXES + spec.names.respelt,
        towers=tuple(f"{root}{tower}." for tower in towers for root in _ROOTS),
    )
