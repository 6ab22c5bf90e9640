"""SmolLM3: Llama, with no RoPE in some layers."""

from pelton_engine.model.config.settings import Settings
from pelton_engine.model.config.window import with_windows
from pelton_engine.model.families import llama
from pelton_engine.model.spec import ModelSpec

_TURNS = "no_rope_layers"  # despite its name, 1 means that the layer has RoPE


def describe(config: Settings) -> ModelSpec:
    config = config.with_defaults(rope_theta=2e6, tie_word_embeddings=True, sliding_window=None)
    spec = llama.describe(config)
    count, interval = len(spec.layers), config.count("no_rope_layer_interval", 4)
    listed = config.get(_TURNS, [min((index + 1) % interval, 1) for index in range(count)])
    turns = config.with_values(**{_TURNS: listed}).each(_TURNS, count)
    if config.flag("use_sliding_window"):
        spec = with_windows(spec, config, lambda index: not turns[index].number(_TURNS))
    return spec.with_layers(
        layer if turned.number(_TURNS) else layer.with_mixer(rope=None)
        for layer, turned in zip(spec.layers, turns, strict=True)
    )
