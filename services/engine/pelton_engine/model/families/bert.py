"""BERT: learnt positions and token types, and a LayerNorm after each part."""

import re

from pelton_engine.model.config.settings import Settings
from pelton_engine.model.encoder.spec import EncoderNames, EncoderSpec, Norms, read_activation
from pelton_engine.model.encoder.text_spec import TextEncoderSpec
from pelton_engine.model.names import Names

_NAMES = EncoderNames(
    layer="encoder.layer.{}",
    qkv=("attention.self.query", "attention.self.key", "attention.self.value"),
    output="attention.output.dense",
    attention_norm="attention.output.LayerNorm",
    up=("intermediate.dense",),
    down="output.dense",
    mlp_norm="output.LayerNorm",
)
_OLD_SPELLINGS = (("LayerNorm.gamma", "LayerNorm.weight"), ("LayerNorm.beta", "LayerNorm.bias"))
_UNUSED = ("embeddings.position_ids", "embeddings.token_type_ids", "cls.", "lm_head.")
_HEADS = ("pooler.", "classifier.")
_ARCHITECTURE = re.compile(r"\w+(Model|ForMaskedLM|ForPreTraining|ForSequenceClassification)")


def describe(
    config: Settings,
    scores: bool,
    prefix: str = "bert.",
    scorer: tuple[str, str] = ("pooler.dense", "classifier"),
) -> TextEncoderSpec:
    config.require("position_embedding_type", "absolute")
    config.require("is_decoder", False)
    for architecture in config.get("architectures", []):
        if not _ARCHITECTURE.fullmatch(str(architecture)):
            raise config.error(
                f"{architecture!r} neither embeds nor reranks; use a model that does"
            )
    labels = len(config.section("id2label").values) or config.count("num_labels", 2)
    if scores and labels != 1:
        raise config.error(f"it has {labels} labels, but a reranker has one; use such a model")
    hidden_size, heads = config.count("hidden_size"), config.count("num_attention_heads")
    if hidden_size % heads:
        raise config.error(
            f"hidden_size {hidden_size} is no multiple of num_attention_heads {heads}"
        )
    encoder = EncoderSpec(
        hidden_size=hidden_size,
        layers=config.count("num_hidden_layers"),
        heads=heads,
        head_size=hidden_size // heads,
        mlp_width=config.count("intermediate_size"),
        norm_eps=config.positive("layer_norm_eps", 1e-12),
        names=_NAMES,
        activation=read_activation(config, "hidden_act", "gelu"),
        norms=Norms.AFTER,
    )
    used = {module.partition(".")[0] + "." for module in scorer if scores}
    unused = (*_UNUSED, *(head for head in _HEADS if head not in used))
    return TextEncoderSpec(
        encoder=encoder,
        vocab_size=config.count("vocab_size"),
        stored_positions=config.count("max_position_embeddings", 512),
        token_types=config.count("type_vocab_size", 2),
        names=Names(respelt=((prefix, ""), *_OLD_SPELLINGS), unused=unused),
        scorer=scorer if scores else None,
    )
