"""The norm that some families put between a part and the stream."""

from pelton_engine.model.layers.stream import PostNorm
from pelton_engine.model.weights import ModelWeights


def load_post_norm(weights: ModelWeights, index: int, part: str) -> PostNorm | None:
    """The last part of a layer also applies the layer's factor on the stream."""
    layer = weights.spec.layers[index]
    if (key := f"{index}.{part}_post_norm") not in weights:
        return None
    scales = layer.scales_stream and part == ("ple" if layer.ple_width else "feed_forward")
    scale = weights.floats(f"{index}.stream_scale") if scales else None
    return PostNorm(weights.norm(key, weights.spec.norm_eps), scale)
