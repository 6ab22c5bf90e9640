"""Makes the copier that a runner's tiers need."""

import json
from collections.abc import Sequence
from pathlib import Path

from pelton_common.checkpoint import read_json
from pelton_engine.core.copies import TierSizes
from pelton_engine.model.weights import ModelWeights
from pelton_engine.options import EngineOptions
from pelton_engine.runtime import device as devices
from pelton_engine.runtime.build import describe_code
from pelton_engine.runtime.cache.kv_cache import KvCache
from pelton_engine.runtime.cache.tiers.copier import Copier
from pelton_engine.runtime.cache.tiers.folder import check_folder
from pelton_engine.runtime.cache.tiers.identity import identify


def open_copier(
    options: EngineOptions,
    sizes: TierSizes,
    cache: KvCache,
    weights: Sequence[ModelWeights],
    numerics: Sequence[str],
) -> Copier | None:
    """`weights` are all that the cache's values depend on, the decoder's first."""
    if not (sizes.host_units or sizes.disk_bytes):
        return None
    if options.kv_disk:
        check_folder(Path(options.kv_disk))
    device, decoder = cache.device, weights[0]
    own_bytes = [size // options.tensor_parallel for size in sizes.unit_bytes]
    config = read_json(decoder.loader.source.folder / "config.json") if options.kv_disk else {}

    def identity() -> bytes:
        code = [describe_code(device.type), devices.is_hopper(device)]
        scales = [each.kv_scales for each in decoder.spec.attentions.values()]
        settings = [
            config,
            scales,
            options.max_context,
            options.speculate,
            own_bytes,
            numerics,
            code,
        ]
        tensors = (tensor for each in weights for tensor in each.tensors())
        return identify(json.dumps(settings, sort_keys=True), tensors, decoder.ranks, device)

    return Copier(sizes, options.kv_disk, cache.units_of, own_bytes, device, identity)
