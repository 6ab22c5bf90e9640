"""The scales that a tool has calibrated for a KV cache in FP8.

Each is rounded up to a power of two, which costs a float no precision. Dividing k and v by it, and
multiplying q and the output projection, is then exact, so it is done once, to the weights.
"""

import math
import re
from collections.abc import Mapping

from pelton_engine.model.loading.files import Reader, Stored
from pelton_engine.model.spec import ModelSpec

# As ModelOpt, compressed-tensors and AutoFP8 spell them, after a layer's prefix.
_SCALE = re.compile(r"(.+\.\d+)\.\w+\.(?:(?:[kv]_proj\.)?(kv|k|v)_|([kv])_proj\.output_)scale")
_MOST_EXPONENT = 20


def is_kv_scale(name: str) -> bool:
    return name.endswith("_scale") and bool(_SCALE.fullmatch(name))


def with_kv_scales(spec: ModelSpec, stored: Mapping[str, Stored], read: Reader) -> ModelSpec:
    """A layer with a scale for each head takes the largest."""
    found: dict[tuple[str, str], float] = {}
    for name, tensor in stored.items():
        if match := _SCALE.fullmatch(name):
            scale = _power_of_two(read(tensor).max().item())
            found |= {(match[1], kind): scale for kind in match[2] or match[3]}
    layers = list(spec.layers)
    for index, attention in spec.attentions.items():
        owner = spec.names.layer.format(index if attention.kv_of is None else attention.kv_of)
        scales = tuple(found.get((owner, kind), 1.0) for kind in "kv")
        layers[index] = layers[index].with_mixer(kv_scales=scales)
    return spec.with_layers(layers)


def _power_of_two(scale: float) -> float:
    """A scale that was never calibrated holds 0, or whatever was in memory."""
    is_sound = 2.0**-_MOST_EXPONENT <= scale <= 2.0**_MOST_EXPONENT
    return 2.0 ** math.ceil(math.log2(scale)) if is_sound else 1.0
