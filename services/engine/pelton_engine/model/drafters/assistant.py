"""Gemma 4's assistants: a narrow decoder whose layers have only queries, for the target's KV."""

from dataclasses import replace

from pelton_engine.model import families
from pelton_engine.model.config.settings import Settings
from pelton_engine.model.drafters.spec import Assistant, DrafterSpec, list_layers
from pelton_engine.model.loading.parameters import VOCABULARY, whole
from pelton_engine.model.spec import Attention, ModelSpec

_MOST_DRAFTS = 7  # each is a pass


def describe(config: Settings, target: ModelSpec) -> DrafterSpec:
    outer = config.count("backbone_hidden_size", 1536)
    text = config.section("text_config").with_values(num_kv_shared_layers=0, architectures=None)
    kind = str(config.get("model_type")).replace("assistant", "text")
    model = families.describe(text.with_values(model_type=kind)).within(target.positions)
    owners = [_kv_owner(config, attention, target) for attention in model.attentions.values()]
    model = model.with_layers(
        layer.with_mixer(kv_of=owner, kv_scales=target.attentions[owner].kv_scales)
        for layer, owner in zip(model.layers, owners, strict=True)
    )
    is_tied = config.flag("tie_word_embeddings", True)
    head, other = (
        ("model.embed_tokens", "lm_head") if is_tied else ("lm_head", "model.embed_tokens")
    )
    model = replace(
        model.with_names(unused=(other, "masked_embedding.token_ordering")),
        embedding_scale=target.embedding_scale,
        logit_cap=None,
        tied_embeddings=False,
    )
    size = model.hidden_size
    table = list_layers(model) | {
        "head": whole(f"{head}.weight", (model.vocab_size, size), VOCABULARY),
        "pre_projection": whole("pre_projection.weight", (size, 2 * outer)),
        "post_projection": whole("post_projection.weight", (outer, size)),
    }
    method = Assistant()
    if config.flag("use_ordered_embeddings"):
        method = Assistant(
            config.count("num_centroids", 2048), config.count("centroid_intermediate_top_k", 32)
        )
        table["centroids"] = whole("masked_embedding.centroids.weight", (method.clusters, size))
    reads = (len(target.layers) - 1,)
    return DrafterSpec("an assistant", method, model, table, reads, _MOST_DRAFTS)


def _kv_owner(config: Settings, attention: Attention, target: ModelSpec) -> int:
    """The target's last layer that keeps KV of this kind."""

    def kind(each: Attention) -> tuple[object, ...]:
        return each.window, each.kv_heads, each.head_size, each.rope

    owners = [
        index
        for index, each in target.attentions.items()
        if each.kv_of is None and kind(each) == kind(attention)
    ]
    if not owners:
        raise config.error(
            "the assistant's heads match no layer of the model; use one that was trained for it"
        )
    return owners[-1]
