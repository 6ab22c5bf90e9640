"""Multi-token prediction: one more attention layer, which Qwen3.5's checkpoints hold as mtp.*."""

from dataclasses import replace

from pelton_engine.model.drafters.spec import DrafterSpec, Mtp, list_layers
from pelton_engine.model.loading.parameters import whole
from pelton_engine.model.spec import ModelSpec

_MOST_DRAFTS = 7  # each is a pass, and the layer is trained for a few


def describe(target: ModelSpec) -> DrafterSpec:
    size = target.hidden_size
    model = replace(target, layers=(target.layers[max(target.attentions)],), tied_embeddings=False)
    later_layers = (f"mtp.layers.{index}." for index in range(1, 10))
    model = model.with_names(
        layer="mtp.layers.{}", final_norm="mtp.norm", unused=("model.", "lm_head.", *later_layers)
    )
    table = list_layers(model) | {
        "embedding_norm": whole("mtp.pre_fc_norm_embedding.weight", (size,)),
        "hidden_norm": whole("mtp.pre_fc_norm_hidden.weight", (size,)),
        "fc": whole("mtp.fc.weight", (size, 2 * size)),
    }
    return DrafterSpec("MTP", Mtp(), model, table, (len(target.layers) - 1,), _MOST_DRAFTS)
