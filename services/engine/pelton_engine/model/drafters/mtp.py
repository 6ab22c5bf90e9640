"""Multi-token prediction: one more layer with attention, which a checkpoint holds as mtp.*."""

from dataclasses import replace

from pelton_engine.model.drafters.spec import DrafterSpec, Mtp, list_layers
from pelton_engine.model.loading.parameters import whole
from pelton_engine.model.spec import ModelSpec, MtpHead

_MOST_DRAFTS = 7  # each is a pass, and the layer is trained for a few


def describe(target: ModelSpec, head: MtpHead) -> DrafterSpec:
    size, layers = target.hidden_size, tuple(target.layers[index] for index in head.like)
    later_layers = (f"mtp.layers.{index}." for index in range(len(layers), 10))
    unused = ("model.", "backbone.", "lm_head.", *later_layers)
    model = replace(target, layers=layers, tied_embeddings=False)
    model = model.with_names(layer="mtp.layers.{}", final_norm=head.final_norm, unused=unused)
    table = list_layers(model) | {
        "embedding_norm": whole(f"{head.embedding_norm}.weight", (size,)),
        "hidden_norm": whole(f"{head.hidden_norm}.weight", (size,)),
        "fc": whole(f"{head.fc}.weight", (size, 2 * size)),
    }
    return DrafterSpec("MTP", Mtp(), model, table, (len(target.layers) - 1,), _MOST_DRAFTS)
