"""Reads from config.json which layers have a sliding window."""

from collections.abc import Callable

from pelton_engine.model.config.settings import Settings
from pelton_engine.model.spec import ModelSpec

SLIDING, FULL = "sliding_attention", "full_attention"


def with_windows(
    spec: ModelSpec, config: Settings, slides: Callable[[int], bool] = lambda _index: True
) -> ModelSpec:
    """`slides` says which layers have the window, if `layer_types` does not."""
    if config.is_null("sliding_window"):
        return spec
    window = config.count("sliding_window", 4096)
    return spec.with_layers(
        layer.with_mixer(window=window) if kind == SLIDING else layer
        for layer, kind in zip(spec.layers, layer_types(config, slides), strict=True)
    )


def layer_types(config: Settings, slides: Callable[[int], bool]) -> list[str]:
    count = config.count("num_hidden_layers")
    if config.get("layer_types") is None:
        return [SLIDING if slides(index) else FULL for index in range(count)]
    layers = config.each("layer_types", count)
    for layer in layers:
        layer.require("layer_types", SLIDING, FULL)
    return [layer.get("layer_types", FULL) for layer in layers]
