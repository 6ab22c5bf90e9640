"""What the drafters share that are trained for a target, and published apart from it."""

from dataclasses import replace

from pelton_engine.model import families
from pelton_engine.model.config.settings import Settings
from pelton_engine.model.config.window import SLIDING, with_windows
from pelton_engine.model.loading.parameters import VOCABULARY, Table, whole
from pelton_engine.model.spec import EMBEDDING, ModelSpec

_UNUSED = ("d2t", "t2d", "verifier_")  # d2t is read apart, since it holds no weights


def read_layers(config: Settings, target: ModelSpec, model_type: str | None = None) -> ModelSpec:
    """`speculators` nests the layers' settings. The other libraries keep them at the top."""
    layers = config
    if config.get("transformer_layer_config"):
        layers = config.section("transformer_layer_config")
    kind = model_type or layers.get("model_type", "llama")
    layers = layers.with_values(
        model_type=kind, architectures=None, is_causal=None, use_sliding_window=False
    )
    layers.require("model_type", "llama", "qwen3")
    model = families.describe(layers)
    if SLIDING in layers.get("layer_types", ()):
        model = with_windows(model, layers)
    model = replace(model, positions=target.positions, tied_embeddings=False)
    return model.with_names(
        layer="layers.{}", final_norm="norm", respelt=(("midlayer.", "layers.0."),), unused=_UNUSED
    )


def read_inputs(config: Settings, key: str, target: ModelSpec, first: int) -> tuple[int, ...]:
    """The target's layers that `key` lists, where the first layer's result is number `first`."""
    layers = tuple(number - first for number in config.indices(key))
    if not layers or len(set(layers) & set(range(EMBEDDING, len(target.layers)))) < len(layers):
        raise config.error(
            f"{key} is {config.get(key)}, but the model has {len(target.layers)} layers; "
            "use a drafter that was trained for it"
        )
    return layers


def read_head_rows(config: Settings, model: ModelSpec) -> int | None:
    rows = config.count("draft_vocab_size", model.vocab_size)
    return rows if rows != model.vocab_size else None


def with_vocabulary(model: ModelSpec, embedding: bool, head: int | None) -> tuple[ModelSpec, Table]:
    """Its own embedding, and a head of so many rows. Stored copies of the target's go unused."""
    table, unused = {}, model.names.unused
    if embedding:
        shape = (model.vocab_size, model.hidden_size)
        table["embedding"] = whole("embed_tokens.weight", shape, VOCABULARY)
    else:
        unused += ("embed_tokens.",)
    if head:
        table["head"] = whole("lm_head.weight", (head, model.hidden_size), VOCABULARY)
    else:
        unused += ("lm_head.",)
    return model.with_names(unused=unused), table
