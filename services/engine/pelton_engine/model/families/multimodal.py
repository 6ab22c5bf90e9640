"""What multimodal checkpoints share: a `text_config`, prefixed names, and towers to skip."""

from collections.abc import Callable

from pelton_engine.model.config.settings import Settings
from pelton_engine.model.spec import ModelSpec

_PREFIXES = (("model.language_model.", "model."), ("language_model.", ""))


def text_model(
    config: Settings, describe: Callable[[Settings], ModelSpec], towers: tuple[str, ...]
) -> ModelSpec:
    text = config.section("text_config")
    tied = config.flag("tie_word_embeddings") or text.flag("tie_word_embeddings")
    spec = describe(text.with_values(tie_word_embeddings=tied))
    return spec.with_names(
        respelt=_PREFIXES + spec.names.respelt,
        towers=tuple(f"{root}{tower}." for tower in towers for root in ("", "model.")),
    )
