"""A decoder that embeds or reranks. Its last token's hidden state takes the place of its logits."""

from dataclasses import replace

from pelton_common.retrieval import EMBED, Retrieval
from pelton_engine.model.config.settings import Settings
from pelton_engine.model.spec import ModelSpec

_PREFIX = "model."  # which a checkpoint that was saved without its head lacks


def without_head(spec: ModelSpec, retrieval: Retrieval, config: Settings) -> ModelSpec:
    if retrieval.pooling != "lasttoken":
        raise config.error(
            "a decoder can only pool its last token, or score by its logits; use such a model"
        )
    if max(retrieval.score_tokens, default=0) >= spec.vocab_size:
        raise config.error(f"vocab_size {spec.vocab_size} lacks a token that LogitScore names")
    if retrieval.score_tokens and spec.logit_cap:
        raise config.error("a reranker whose logits are capped is not supported; use another")
    names = spec.names
    spec = replace(spec, has_head=False, mtp=None).with_names(
        embedding=names.embedding.removeprefix(_PREFIX),
        layer=names.layer.removeprefix(_PREFIX),
        final_norm=names.final_norm.removeprefix(_PREFIX),
        respelt=(*names.respelt, (_PREFIX, "")),
    )
    if retrieval.task == EMBED:
        spec = replace(spec, tied_embeddings=True, logit_scale=1.0)
        spec = spec.with_names(unused=(*names.unused, names.head))
    return spec.within(retrieval.max_tokens)
